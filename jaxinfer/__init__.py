"""Quantized LLM inference as a JAX package."""
