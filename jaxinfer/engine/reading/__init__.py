"""The tasks that sample nothing: scoring, classifying, embedding and reranking. None imports JAX."""
