"""Activations in the form that the matmul reads, and the kernels with one program to a row that make or norm them."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas import row_scaling
from jaxinfer.pallas.softmax import exact_exp2
from jaxinfer.pallas.tiles import MOST_SPLIT_TILES, Tuning
from jaxinfer.pallas.triton.calls import Ref, iota, launch, load, power_of_two, store
from jaxinfer.quant.array import Norm, QuantArray
from jaxinfer.quant.blocks import FLOAT_TYPES
from jaxinfer.quant.gpu_layout import STEP, in_dot_order, steps_for

# A block's largest value is scaled to between 2 and 4, so no f16 sum of 128 products with weights below 128 overflows.
_PEAK_EXPONENT = 1


class Operand(struct.PyTreeNode):
    """Rows [T, K] in blocks of 128 columns. Rows past the live tokens hold anything.

    Each block is scaled by a power of two, so that values beyond f16's range, at either end, keep their precision. A
    block depends on nothing outside it, so the kernel that computes its values can write it.
    """

    values: dict[str, Any]  # by `operand_type`: [T, padded K], `in_dot_order`
    factors: Any  # float32 [K / 128, T], which undo the scaling
    arrivals: Any  # int32 zeros, on which the matmul counts the programs that have finished a part of a sum
    shape: tuple[int, int] = struct.field(pytree_node=False)

    @classmethod
    def abstract(cls, tokens: int, columns: int, banks: Iterable[QuantArray]) -> "Operand":
        """For products with these weights."""
        steps, types = steps_for(columns), sorted(set(map(operand_type, banks)))
        values = {name: jax.ShapeDtypeStruct((tokens, steps * STEP), jnp.dtype(name)) for name in types}
        factors = jax.ShapeDtypeStruct((steps, tokens), jnp.float32)
        return cls(values, factors, jax.ShapeDtypeStruct((MOST_SPLIT_TILES,), jnp.int32), (tokens, columns))

    def write(self, blocks: jax.Array, tokens: jax.Array, steps: jax.Array, wanted: jax.Array) -> None:
        """Inside a kernel: stores float32 `blocks` [n, 128]. The other arguments broadcast to [n, 1]."""
        magnitudes = lax.bitcast_convert_type(blocks, jnp.int32) & 0x7FFFFFFF
        exponents = jnp.maximum((magnitudes.max(1, keepdims=True) >> 23) - 127 - _PEAK_EXPONENT, -100)
        scaled = in_dot_order(blocks * exact_exp2(-exponents))
        for values in self.values.values():
            store(values, (tokens, steps * STEP + iota(blocks.shape, 1)), scaled, wanted)
        store(self.factors, (steps, tokens), exact_exp2(exponents), wanted)

    def reset_arrivals(self, program: tuple[jax.Array, ...]) -> None:
        """Inside a kernel, in every program."""

        @pl.when(sum(program) == 0)
        def _() -> None:
            self.arrivals[...] = jnp.zeros(self.arrivals.shape, jnp.int32)


def operand_type(bank: QuantArray) -> str:
    return np.dtype(FLOAT_TYPES.get(bank.format, np.float16)).name


def _columns(length: int) -> jax.Array:
    shape = power_of_two(steps_for(length)), STEP
    return iota(shape, 0) * STEP + iota(shape, 1)


def row_warps(length: int) -> int:
    return min(max(power_of_two(length) // 512, 1), 16)


def _read_row(x: Ref, norm: Norm | None, layer: Ref, row: jax.Array, is_live: jax.Array) -> jax.Array:
    """One row, normed if asked, as float32 [steps, 128] with zeros after its end."""
    length = x.shape[1]
    columns = _columns(length)
    values = load(x, (row, columns), (columns < length) & is_live)
    if norm is None:
        return values
    weight = load(norm.weight, (jnp.clip(layer[0], 0, norm.weight.shape[0] - 1), columns), columns < length)
    return row_scaling.normed(values, weight, length, norm.eps)


def scale_row(x: Ref, norm: Norm | None, layer: Ref, row: jax.Array, is_live: jax.Array, operand: Operand) -> None:
    """Inside a kernel: one row of float32 x [T, K], normed if asked, to the same row of the operand."""
    blocks = _read_row(x, norm, layer, row, is_live)
    steps = iota(blocks.shape, 0)
    operand.write(blocks, row, steps, (steps < steps_for(x.shape[1])) & is_live)


def from_rows(
    x: jax.Array, norm: Norm | None, layer: jax.Array, count: jax.Array, banks: Iterable[QuantArray], tuning: Tuning
) -> Operand:
    """The first `count` rows of float32 x [T, K], normed if asked."""

    def kernel(program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], operand: Operand) -> None:
        (row,), (x, norm, layer, count) = program, inputs
        scale_row(x, norm, layer, row, row < count[0], operand)
        operand.reset_arrivals(program)

    inputs, output = (x, norm, layer.reshape(1), count.reshape(1)), Operand.abstract(len(x), x.shape[1], banks)
    warps = row_warps(x.shape[1])
    return launch("scale_rows", kernel, (len(x),), inputs, output, interpret=tuning.interpret, warps=warps)


def rms_norm(x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    """Normalizes the last axis of float32 x [T, ...]."""
    rows = x.reshape(-1, x.shape[-1])

    def kernel(program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], output: Ref) -> None:
        (row,), (source, norm, layer, count) = program, inputs
        is_live, columns = row < count[0] * (len(rows) // len(x)), _columns(x.shape[-1])
        store(output, (row, columns), _read_row(source, norm, layer, row, is_live), (columns < x.shape[-1]) & is_live)

    inputs, output = (rows, norm, layer.reshape(1), count.reshape(1)), jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    warps = row_warps(x.shape[-1])
    normed = launch("rms_norm", kernel, (len(rows),), inputs, output, interpret=tuning.interpret, warps=warps)
    return normed.reshape(x.shape)
