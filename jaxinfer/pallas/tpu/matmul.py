"""The quantized matmul for TPUs.

A program multiplies a block of tokens by a chunk of the columns of a few tiles of `quant.tpu_layout`, while the
pipeline fetches the next chunk from the layer's place in the stack. It unpacks 256 columns at a time, straight into the
matrix unit's second operand. Those steps are added up in order, so the sizes of blocks and chunks change no bit.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas.tpu.calls import OPERAND_ROWS, Block, Ref, Tuning, dot, launch, round_up
from jaxinfer.quant.array import QuantArray, StackedWeight
from jaxinfer.quant.formats import F32, Format
from jaxinfer.quant.tpu_layout import LANES, STEP, scale_words, unpack_step

_TOKENS = 256  # enough to hide the unpacking behind the matrix unit
_TILES = 4  # one for each matrix unit of a v4 or v5
_CHUNK_BYTES = 2 << 20  # of codes and activations: far more time than a point of the grid costs by itself
_SCALE_BYTES = 1 << 20  # a tile's scales are fetched whole


class _Plan(NamedTuple):
    format: Format
    steps: int  # in the whole matrix
    tuning: Tuning


def _kernel(plan: _Plan, point: tuple[jax.Array, ...], _: Ref, inputs: tuple, out: Ref, __: tuple) -> None:
    (x, codes, scales), words = inputs, scale_words(plan.format)
    chunk = codes[0].shape[2]
    first = point[2] * chunk

    @pl.when(first == 0)
    def _clear() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)

    @pl.loop(0, jnp.minimum(chunk, plan.steps - first))
    def _add(step: jax.Array) -> None:
        planes = [plane[0, :, step] for plane in codes]
        planes += [plane[0, :, pl.ds((first + step) * words, words)] for plane in scales]
        tiles = unpack_step(plan.format, planes)
        weights = jnp.concatenate([tiles[tile] for tile in range(len(tiles))], 1).astype(x.dtype)
        out[...] += dot(x[:, pl.ds(pl.multiple_of(step * STEP, STEP), STEP)], weights, plan.tuning)


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`, or of one, that cover `total`."""
    return pl.cdiv(total, pl.cdiv(total, max(most, 1)))


def _bank_matmul(
    tuning: Tuning, bank: QuantArray, index_in_bank: jax.Array, x: jax.Array, count: jax.Array
) -> jax.Array:
    codes, scales = (bank.planes[:-1], bank.planes[-1:]) if bank.format.quantized else (bank.planes, ())
    operand = jnp.dtype(jnp.float32 if bank.format == F32 else jnp.bfloat16)
    steps, tokens = codes[0].shape[2], round_up(_even_part(len(x), _TOKENS), OPERAND_ROWS)
    scale_bytes = sum(4 * math.prod(plane.shape[2:]) for plane in scales)
    tiles = _even_part(bank.tiles, min(_TILES, _SCALE_BYTES // max(scale_bytes, 1), bank.tiles // tuning.cores))
    step_bytes = tokens * STEP * operand.itemsize + sum(4 * tiles * math.prod(plane.shape[3:]) for plane in codes)
    chunk = _even_part(steps, _CHUNK_BYTES // step_bytes)
    padded = jnp.pad(x.astype(operand), ((0, -len(x) % tokens), (0, round_up(steps, chunk) * STEP - bank.columns)))
    inputs = (
        Block(padded, (tokens, chunk * STEP), lambda _, n, t, k: (t, k)),
        [Block(p, (1, tiles, chunk, *p.shape[3:]), lambda index, n, t, k: (index[0], n, k, 0, 0)) for p in codes],
        [Block(p, (1, tiles, *p.shape[2:]), lambda index, n, t, k: (index[0], n, 0, 0)) for p in scales],
    )
    result = jax.ShapeDtypeStruct((len(padded), round_up(bank.tiles, tiles) * LANES), jnp.float32)
    live = pl.cdiv(jnp.clip(count, 1, len(x)), tokens) if len(x) > tokens else 1
    return launch(
        f"matmul_{bank.format.name.lower()}",
        partial(_kernel, _Plan(bank.format, steps, tuning)),
        (pl.cdiv(bank.tiles, tiles), live, pl.cdiv(steps, chunk)),
        jnp.clip(index_in_bank, 0, codes[0].shape[0] - 1).reshape(1),
        inputs,
        Block(result, (tokens, tiles * LANES), lambda _, n, t, k: (t, n)),
        tuning,
    )[: len(x), : bank.rows]


@partial(jax.jit, static_argnames="tuning")  # roles of one shape are traced and lowered once
def matmul(x: jax.Array, weight: StackedWeight, layer: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    """`reference.matmul.matmul`. A TPU takes the branch to a layer's bank without asking the host."""
    indices = jnp.asarray(weight.indices, jnp.int32)[:, layer]
    return lax.switch(
        indices.argmax(), [partial(_bank_matmul, tuning, bank) for bank in weight.banks], indices.max(), x, count
    )
