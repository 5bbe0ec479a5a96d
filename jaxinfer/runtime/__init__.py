"""Everything that calls `jax.jit` for the engine."""
