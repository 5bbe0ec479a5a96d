"""Compiling for an NVIDIA card that is not there, and reading the result."""
