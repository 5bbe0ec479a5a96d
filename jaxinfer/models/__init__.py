"""The decoder and the model families."""

from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()  # before a module of this package imports flax
