"""Packed weights: their formats and layouts."""

from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()  # before a module of this package imports flax
