"""Products with packed weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.errors import InputError
from jaxinfer.formulas import Adapted
from jaxinfer.formulas import Gate as Gate
from jaxinfer.quant.array import Norm, StackedWeight


def linear(
    x: Any,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array | int,
    count: jax.Array | int,
    backend: Backend,
    *,
    norm: Norm | None = None,
    residual: jax.Array | None = None,
    gated: Gate | bool = Gate.NONE,
    feeds: StackedWeight | None = None,
    adapted: Adapted | None = None,
) -> tuple[Any, ...]:
    """Projects the first `count` rows of float32 x [T, K] by each weight, bias included, to float32 [T, N].

    `norm` is applied to x first. `gated` turns two results into the one `activation(first) * second`, and
    `residual` [T, N] is added to the only result. If that result only `feeds` another weight, it may come in a form of
    the back end's own, which is good for nothing but being that product's x. With `adapted`, each token's
    adapter adds to the products before the gate, and x must be float32.
    """
    kernels = backend.kernels
    for weight in weights:
        if len(x.shape) != 2 or x.shape[1] != weight.columns:
            raise InputError(f"x has shape {x.shape}, but the weight takes rows of {weight.columns} values")
        if backend.name != "xla" and weight.banks[0].layout != kernels.layout:
            raise InputError(
                f"the weight is packed in the {weight.banks[0].layout!r} layout, which backend={backend.name!r} "
                "does not read; load it with that back end, or use backend='xla'"
            )
    numbers = jnp.int32(layer), jnp.int32(count)
    return kernels.linear(x, weights, *numbers, norm, residual, Gate(gated), feeds=feeds, adapted=adapted)


def check_index(name: str, index: jax.Array | int, owner: str, size: int) -> None:
    """XLA would clamp an index that is out of range. A traced one cannot be checked."""
    if not isinstance(index, jax.core.Tracer) and not (np.ndim(index) == 0 and np.asarray(index).item() in range(size)):
        raise InputError(f"{name}={index} is outside the {owner}'s {size} {name}s")


def _check_layer(weight: StackedWeight, layer: jax.Array | int) -> None:
    if not isinstance(weight, StackedWeight):
        raise InputError(f"weight is a {type(weight).__name__}; it must come from `ops.pack` or from a model")
    check_index("layer", layer, "weight", weight.layers)


def matmul(
    x: jax.Array, weight: StackedWeight, layer: jax.Array | int = 0, *, backend: str | Backend = "auto"
) -> jax.Array:
    """x [..., K] times the transpose of one layer's [N, K] matrix, plus its bias if it has one: float32 [..., N]."""
    _check_layer(weight, layer)
    x = jnp.asarray(x, jnp.float32)
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"x has shape {x.shape}; it needs at least one row of {weight.columns} values")
    rows = x.reshape(-1, x.shape[-1])
    (product,) = linear(rows, (weight,), layer, len(rows), choose_backend(backend))
    return product.reshape(*x.shape[:-1], weight.rows)


def dequantize(weight: StackedWeight, layer: int = 0) -> jax.Array:
    """One layer's matrix as float32 [N, K], exactly."""
    _check_layer(weight, layer)
    bank, index_in_bank = next(
        (b, indices[layer]) for b, indices in zip(weight.banks, weight.indices, strict=True) if indices[layer] >= 0
    )
    return bank.dequantize_tiles(index_in_bank, slice(None))[: bank.rows]
