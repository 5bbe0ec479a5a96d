"""The Mosaic GPU kernels with one program to a row, so that no sum's order can depend on the batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxinfer.pallas import row_scaling
from jaxinfer.pallas.mosaic.warps import THREADS, Ref, Warps, to_words
from jaxinfer.pallas.softmax import exact_exp2
from jaxinfer.quant.array import Norm
from jaxinfer.quant.gpu_layout import steps_for

Launch = Callable[..., Any]  # `mosaic.launch` or `warps_interpreter.launch`
STEP_WORDS = 512  # 128 columns of 8 tokens
_TURN = 4 * THREADS  # columns, when each thread has four


def _columns(length: int) -> np.ndarray:
    """A thread's columns [turns, 4], less four times its number."""
    return np.arange(0, length, _TURN)[:, None] + np.arange(4)


def _read_row(warps: Warps, x: Ref, norm: Norm | None, layer: Ref, row: jax.Array, live: Any) -> jax.Array:
    """One row, normed if asked, as float32 [turns, 4] with zeros after its end."""
    length = x.shape[1]
    run = 1 if length % 4 else 4
    starts = _columns(length)[:, ::run]

    def read(ref: Ref, row: jax.Array) -> jax.Array:
        inside = (warps.constants(starts) + 4 * warps.thread < length) & live if length % _TURN else live
        pieces = warps.load(ref, (row,), 4 * warps.thread, starts, run, inside)
        return warps.move(lambda pieces: pieces.reshape(-1, 4), pieces)

    if norm is None:
        return read(x, row)
    weight = read(norm.weight, jnp.clip(layer[0], 0, norm.weight.shape[0] - 1))
    return row_scaling.normed(read(x, row), weight, length, norm.eps)


def operands(
    launch: Launch, x: jax.Array, norm: Norm | None, layer: jax.Array, count: jax.Array, tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Float32 x [T, K], scaled, as words [tokens / 8, steps, 512], and the factors [tokens] that undo the scaling.

    A step is [4 loads, 8 tokens, 4 quarters, 4 words], so a warp reads 512 consecutive bytes at a time, and each thread
    gets one quarter of a token's columns in `pair_order`.
    """
    steps = steps_for(x.shape[1])

    def kernel(warps: Warps, program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], outputs: tuple[Ref, Ref]) -> None:
        (row,), (x, norm, layer, count), thread = program, inputs, warps.thread
        values = _read_row(warps, x, norm, layer, row, row < jnp.minimum(count[0], x.shape[0]))
        exponent = row_scaling.excess_exponent(values)
        words = to_words(warps, values * exact_exp2(-exponent))
        offset = (thread >> 1 & 3) * 128 + (row & 7) * 16 + (thread >> 3 & 3) * 4 + (thread & 1) * 2
        first_steps = np.arange(0, steps, 4)[:, None].repeat(2, 1)
        inside = warps.constants(first_steps) + warps.warp < steps if steps % 4 else True
        places = first_steps * STEP_WORDS + np.arange(2)
        warps.store(outputs[0], (row >> 3,), warps.warp * STEP_WORDS + offset, places, words, inside)
        warps.store(outputs[1], (), row, 0, warps.zeros() + exact_exp2(exponent), thread == 0)

    words = jax.ShapeDtypeStruct((tokens // 8, steps, STEP_WORDS), jnp.int32)
    factors = jax.ShapeDtypeStruct((tokens,), jnp.float32)
    return launch("scale_rows", kernel, (tokens,), (x, norm, layer, count), (words, factors))


def rms_norm(launch: Launch, x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array) -> jax.Array:
    """Normalizes the last axis of float32 x [T, ...]."""
    rows, columns = x.reshape(-1, x.shape[-1]), _columns(x.shape[-1])

    def kernel(warps: Warps, program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], output: Ref) -> None:
        (row,), (source, norm, layer, count) = program, inputs

        @pl.when(row < count[0] * (len(rows) // len(x)))
        def _() -> None:
            values, first = _read_row(warps, source, norm, layer, row, True), 4 * warps.thread
            warps.store(output, (row,), first, columns, values, warps.constants(columns) + first < x.shape[-1])

    inputs = rows, norm, layer.reshape(1), count.reshape(1)
    return launch("rms_norm", kernel, (len(rows),), inputs, jax.ShapeDtypeStruct(rows.shape, x.dtype)).reshape(x.shape)
