"""Measures speed, start-up time and memory, row by row."""
