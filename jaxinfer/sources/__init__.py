"""Finding model files and reading their headers. Never imports JAX."""
