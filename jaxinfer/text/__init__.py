"""Tokenizers, chat templates and output text. Never imports JAX."""
