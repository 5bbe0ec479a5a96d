"""Lark for a tool's arguments, with a file for each way in which models write them."""
