"""The KV cache: its pages, their codec, and the ragged batch that addresses them."""

from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()  # before a module of this package imports flax
