"""Kernels with one program to a row, so that no sum's order can depend on the batch."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxinfer.pallas import row_scaling
from jaxinfer.pallas.softmax import exact_exp2
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton import Ref, iota, launch, load, power_of_two, store
from jaxinfer.quant.array import Norm
from jaxinfer.quant.gpu_layout import STEP, in_dot_order, steps_for


def _columns(width: int) -> jax.Array:
    shape = power_of_two(steps_for(width)), STEP
    return iota(shape, 0) * STEP + iota(shape, 1)


def _warps(width: int) -> int:
    return min(max(power_of_two(width) // 512, 1), 16)


def _read_row(x: Ref, norm: Norm | None, layer: Ref, row: jax.Array, live: jax.Array) -> jax.Array:
    """One row, normed if asked, as float32 [steps, 128] with zeros after its end."""
    width = x.shape[1]
    columns = _columns(width)
    values = load(x, (row, columns), (columns < width) & live)
    if norm is None:
        return values
    weight = load(norm.weight, (jnp.clip(layer[0], 0, norm.weight.shape[0] - 1), columns), columns < width)
    return row_scaling.normed(values, weight, width, norm.eps)


def operands(
    x: jax.Array, norm: Norm | None, layer: jax.Array, count: jax.Array, tokens: int, types: set[str], tuning: Tuning
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Float32 x [T, K] as a matmul's operand of each type, [tokens, padded K], and the factors [tokens] that undo it.

    Each row is scaled by a power of two, so that values beyond f16's range, at either end, keep their precision.
    """
    padded = steps_for(x.shape[1]) * STEP

    def kernel(program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], outputs: tuple[dict[str, Ref], Ref]) -> None:
        (row,), (x, norm, layer, count) = program, inputs
        values = _read_row(x, norm, layer, row, row < jnp.minimum(count[0], x.shape[0]))
        exponent = row_scaling.excess_exponent(values)
        scaled, columns = in_dot_order(values * exact_exp2(-exponent)), _columns(padded)
        for operand in outputs[0].values():
            store(operand, (row, columns), scaled, columns < padded)
        outputs[1][row] = exact_exp2(exponent)

    shapes = {name: jax.ShapeDtypeStruct((tokens, padded), jnp.dtype(name)) for name in types}
    return launch(
        "scale_rows",
        kernel,
        (tokens,),
        (x, norm, layer, count),
        (shapes, jax.ShapeDtypeStruct((tokens,), jnp.float32)),
        interpret=tuning.interpret,
        warps=_warps(padded),
    )


def rms_norm(x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    """Normalizes the last axis of float32 x [T, ...]."""
    rows = x.reshape(-1, x.shape[-1])

    def kernel(program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], output: Ref) -> None:
        (row,), (source, norm, layer, count) = program, inputs

        @pl.when(row < count[0] * (len(rows) // len(x)))
        def _() -> None:
            columns = _columns(x.shape[-1])
            store(output, (row, columns), _read_row(source, norm, layer, row, row >= 0), columns < x.shape[-1])

    inputs = rows, norm, layer.reshape(1), count.reshape(1)
    warps = _warps(x.shape[-1])
    normed = launch("rms_norm", kernel, (len(rows),), inputs, rows, interpret=tuning.interpret, warps=warps)
    return normed.reshape(x.shape)
