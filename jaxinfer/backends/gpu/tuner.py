"""Times the matmul on the card that is present, and keeps the fastest tiles that give the table's bits."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.backends import device_records
from jaxinfer.backends.gpu import unchecked
from jaxinfer.backends.kernel_cases import random_weight
from jaxinfer.backends.timing import best_seconds
from jaxinfer.errors import UnsupportedError
from jaxinfer.pallas.tiles import Tile, Tuning
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.formats import Q4_K, Q6_K, Q8_0, Format

_WORTH_IT = 0.97  # a tile must beat the best so far by more than the noise


def weight_stack(format: Format, layers: int, rows: int, columns: int, tuning: Tuning) -> StackedWeight:
    """Copies of one random matrix. Enough of them do not fit the L2 cache."""
    (bank,) = random_weight(format, unchecked(tuning), 1, rows, columns).banks
    return StackedWeight((jax.tree.map(lambda plane: jnp.repeat(plane, layers, 0), bank),), (tuple(range(layers)),))


def through_layers(weight: StackedWeight, tokens: int, tuning: Tuning) -> Callable[[], jax.Array]:
    """A program that adds up the products of random tokens with every layer, in a scan as a model's step does."""

    def run(x: jax.Array, weight: StackedWeight) -> jax.Array:
        def add_layer(layer: jax.Array, total: jax.Array) -> jax.Array:
            return unchecked(tuning).linear(x, (weight,), layer, jnp.int32(tokens), None, total, False)[0]

        return lax.fori_loop(0, weight.layers, add_layer, jnp.zeros((tokens, weight.rows), jnp.float32))

    x = np.random.default_rng(1).standard_normal((tokens, weight.columns), np.float32)
    return partial(jax.jit(run), jnp.asarray(x), weight)


def candidates(tile: Tile) -> list[Tile]:
    """Other depths of prefetch, and half or twice the warps. The rows stay, since they decide what can be fused."""
    others = [tile._replace(stages=tile.stages + more) for more in (-1, 1, 2)]
    others += [tile._replace(warps=tile.warps * n // 2) for n in (1, 4)]
    return [other for other in others if 1 <= other.warps <= 16 and other.stages >= 2]


def _fastest(name: str, tokens: int, weights: Iterable[StackedWeight], tuning: Tuning) -> Tile:
    def trial(tile: Tile) -> tuple[float, list[np.ndarray]]:
        calls = [through_layers(weight, tokens, replace(tuning, **{name: tile})) for weight in weights]  # type: ignore[arg-type]
        return sum(map(best_seconds, calls)), [np.asarray(call()) for call in calls]

    best = getattr(tuning, name)
    least, wanted = trial(best)
    for tile in candidates(best):
        try:
            seconds, results = trial(tile)
        except jax.errors.JaxRuntimeError:  # it needs more shared memory than the card has
            continue
        if seconds < _WORTH_IT * least and all(map(np.array_equal, results, wanted)):
            best, least = tile, seconds
    return best


def tune(tuning: Tuning, layers: int, rows: int, columns: int, chunk: int) -> Tuning:
    """Tunes on matrices of this size. Later runs on the same card use the result."""
    if tuning.lowering == "mosaic":
        raise UnsupportedError("the Mosaic GPU kernels have one size of tile, so there is nothing to tune")
    weights = [weight_stack(format, layers, rows, columns, tuning) for format in (Q4_K, Q6_K, Q8_0)]
    decode, prefill = _fastest("decode", 1, weights, tuning), _fastest("prefill", chunk, weights, tuning)
    if tuning.device is not None:
        device_records.write({"decode": decode, "prefill": prefill}, "tiles", tuning.device)
    return replace(tuning, decode=decode, prefill=prefill)
