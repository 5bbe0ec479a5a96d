"""Packed weights and cache pages as pytrees."""
