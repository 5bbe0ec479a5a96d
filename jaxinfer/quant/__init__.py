"""Packed weights and cache pages as pytrees."""

from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()  # before a module of this package imports flax
