"""Tokenizers, chat templates and output text. Never imports JAX."""

from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata

__all__ = ["gguf_metadata"]
