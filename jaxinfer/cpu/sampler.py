"""The C++ sampler as JAX calls. `src/sampler_ffi.cpp` is the other side."""

from collections.abc import Sequence
from functools import cache

import jax
import numpy as np

from jaxinfer.cpu import library


@cache
def register() -> None:
    for name in ("jaxinfer_draw", "jaxinfer_logprobs"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library.require(), name)), platform="cpu")


def draw(logits: jax.Array, active: jax.Array, *settings: jax.Array, threads: int) -> Sequence[jax.Array]:
    """Tokens, failures and mirostat thresholds, each [R]. `settings` are the batch's arrays, then the state's."""
    register()
    results = [jax.ShapeDtypeStruct(active.shape, dtype) for dtype in (np.int32, np.bool_, np.float32)]
    call = jax.ffi.ffi_call("jaxinfer_draw", results, vmap_method="sequential")
    return call(logits, active, *settings, threads=np.int32(threads))


def logprobs(logits: jax.Array, active: jax.Array, tokens: jax.Array, top: int, *, threads: int) -> Sequence[jax.Array]:
    """Each token's logprob [R], and the `top` likeliest tokens and their logprobs [R, top]."""
    register()
    rows = len(logits)
    shapes = ((rows,), np.float32), ((rows, top), np.int32), ((rows, top), np.float32)
    call = jax.ffi.ffi_call("jaxinfer_logprobs", [jax.ShapeDtypeStruct(*s) for s in shapes], vmap_method="sequential")
    return call(logits, active, tokens, threads=np.int32(threads))
