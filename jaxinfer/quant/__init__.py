"""Packed weights: their formats and layouts."""
