"""Which tokens a choice may draw next. Nothing here imports JAX."""
