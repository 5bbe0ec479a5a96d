"""Requests to plans of integers. Never imports JAX."""
