"""The quantized matmul in Mosaic GPU, for cards from sm_75 on.

A program has one 128-row tile of `GpuTiles` and up to 16 tokens, and a warp 32 of the rows. For each of four rows, a
thread loads one quarter of a step straight into its registers, a step ahead, and unpacks it there for the tensor cores.
No shared memory is used. One launch covers every weight that shares an input, whichever bank holds the layer.
"""

from functools import partial, reduce
from itertools import accumulate, chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas.mosaic import rows as mosaic_rows
from jaxinfer.pallas.mosaic.warps import Ref, Warps, half_bits, zip_halves
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.pallas.weight_step import WeightStep, grid_tables
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.formats import BF16, F16, Format
from jaxinfer.quant.gpu_layout import TILE_ROWS, plane_entries, steps_for

_ROWS = np.arange(0, 32, 8)  # a thread's, after its first
_PAIRS = 16  # words in a quarter of a step


class _Inputs(NamedTuple):
    x: Ref  # from `mosaic_rows.operands`
    unscale: Ref
    banks: tuple[tuple[QuantArray, ...], ...]  # by weight
    indices: tuple[Ref, ...]  # int32 [banks, L] for each weight
    grids: dict[str, Ref]  # from `grid_tables`
    layer: Ref  # int32 [1]
    count: Ref  # int32 [1]


class _Plan(NamedTuple):
    tokens: int  # in a tile
    splits: int  # parts of K that are summed apart and then added in order
    spread: bool  # each part has its own program, and the caller adds them


def _read_step(
    warps: Warps, bank: QuantArray, index_in_bank: jax.Array, tile: jax.Array, step: jax.Array
) -> list[jax.Array]:
    """A thread's share of each plane: [4 rows, n]."""
    row, planes = warps.warp * 32 + warps.octet, []
    if not bank.format.quantized:  # `in_dot_order`, so a quarter comes in runs of four columns
        run = bank.planes[0].dtype.itemsize
        starts = (_ROWS[:, None] * 32 + np.arange(0, 32, 4)) * run
        pieces = warps.load(bank.planes[0], (index_in_bank, tile, step), (row * 32 + warps.quarter) * run, starts, run)
        return [warps.move(lambda pieces: pieces.reshape(len(_ROWS), -1), pieces)]
    for plane, entry in zip(bank.planes, plane_entries(bank.format, step), strict=True):
        words = plane.shape[-1]
        offset = row * words + (warps.quarter * words >> 2)
        planes.append(warps.load(plane, (index_in_bank, tile, entry), offset, _ROWS * words, max(words // 4, 1)))
    return planes


def _float_words(warps: Warps, format: Format, pieces: jax.Array) -> jax.Array:
    """sm_75 multiplies no wider type than f16 on its tensor cores."""
    if format == F16:
        return pieces
    if format == BF16:
        low, high = (lax.bitcast_convert_type(bits, jnp.float32) for bits in (pieces << 16, pieces & -0x10000))
    else:
        low, high = warps.pick(pieces, np.s_[:, ::2]), warps.pick(pieces, np.s_[:, 1::2])
    return half_bits(low) | half_bits(high) << 16


def _weights(
    warps: Warps, format: Format, planes: list[jax.Array], grids: dict[str, Ref], step: jax.Array
) -> jax.Array:
    """Words [4 rows, 16]."""
    if not format.quantized:
        return _float_words(warps, format, planes[0])

    def numbers(first: jax.Array, count: int) -> jax.Array:
        return warps.constants(np.arange(count // 4)) + (first + warps.quarter * (count // 4))

    def doubled(factors: jax.Array) -> jax.Array:
        return warps.as_halves(warps.repeat(zip_halves(half_bits(factors), half_bits(factors))[0], 4 * _PAIRS))

    parts = WeightStep(warps, format, planes, grids, step, numbers)
    scales, offsets = parts.scales_and_offsets()
    values = warps.as_halves(parts.level_pairs()) * doubled(scales)
    return warps.as_words(values if offsets is None else values + doubled(offsets))


def _bank_product(
    warps: Warps, plan: _Plan, refs: _Inputs, bank: QuantArray, index_in_bank: jax.Array, program: tuple[jax.Array, ...]
) -> jax.Array:
    """float32 [tokens / 8, 4 rows, 2 tokens]."""
    (token_tile, tile, split), steps, octets = program, refs.x.shape[1] // plan.splits, plan.tokens // 8
    read, zeros = partial(_read_step, warps, bank, index_in_bank, tile), warps.zeros(octets, len(_ROWS), 2)
    starts = np.arange(octets)[:, None] * refs.x.shape[1] * mosaic_rows.STEP_WORDS + np.arange(0, 512, 128)

    def add_step(step: jax.Array, total: jax.Array, planes: list[jax.Array]) -> jax.Array:
        offset = token_tile * (octets * refs.x.shape[1]) + step
        pieces = warps.load(refs.x, (), offset * mosaic_rows.STEP_WORDS + (warps.thread & 31) * 4, starts, 4)
        inputs = warps.move(lambda pieces: pieces.reshape(octets, _PAIRS), pieces)
        return warps.multiply(total, _weights(warps, bank.format, planes, refs.grids, step), inputs)

    def part(index: jax.Array) -> jax.Array:
        first, end = index * steps, (index + 1) * steps
        if not bank.format.quantized:  # two steps of these would not fit the registers
            return lax.fori_loop(first, end, lambda step, total: add_step(step, total, read(step)), zeros)

        def with_prefetch(step: jax.Array, carry: tuple[jax.Array, list[jax.Array]]) -> tuple:
            following = read(jnp.minimum(step + 1, end - 1))
            return add_step(step, *carry), following

        return lax.fori_loop(first, end, with_prefetch, (zeros, read(first)))[0]

    if plan.spread or plan.splits == 1:
        return part(split)
    return lax.fori_loop(0, plan.splits, lambda index, total: total + part(index), zeros)


def _kernel(plan: _Plan, warps: Warps, program: tuple[jax.Array, ...], refs: _Inputs, outputs: list[Ref]) -> None:
    token = program[0] * plan.tokens
    tokens = np.arange(0, plan.tokens, 8)[:, None, None] + np.zeros((len(_ROWS), 1), int) + np.arange(2)
    layer = jnp.clip(refs.layer[0], 0, refs.indices[0].shape[1] - 1)

    def write(output: Ref, bank: QuantArray, index_in_bank: jax.Array, tile: jax.Array) -> None:
        sums = _bank_product(warps, plan, refs, bank, index_in_bank, (program[0], tile, program[2]))
        first = token + 2 * warps.quarter
        factors = warps.load(refs.unscale, (), first, tokens[:, :, 0], 2)
        row = tile * TILE_ROWS + warps.warp * 32 + warps.octet
        warps.store(output, (program[2], first), row, tokens * output.shape[2] + _ROWS[:, None], sums * factors)

    edges = [0, *accumulate(banks[0].tiles for banks in refs.banks)]
    for index, (banks, table, output) in enumerate(zip(refs.banks, refs.indices, outputs, strict=True)):
        is_mine = (program[1] >= edges[index]) & (program[1] < edges[index + 1]) & (token < refs.count[0])
        for number, bank in enumerate(banks):
            index_in_bank = table[number, layer]
            pl.when(is_mine & (index_in_bank >= 0))(
                partial(write, output, bank, index_in_bank, program[1] - edges[index])
            )


def products(
    launch: mosaic_rows.Launch,
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    tuning: Tuning,
) -> list[jax.Array]:
    """Float32 x [T, K], normed if asked, times each weight: float32 [T, N]. No bias is added."""
    tokens, tiles = len(x), [weight.banks[0].tiles for weight in weights]
    splits = tuning.mosaic_splits(sum(tiles), steps_for(x.shape[1]))
    plan = _Plan(8 if tokens <= 8 else 16, splits, splits > 1 and tokens <= DECODE_TOKENS)
    token_tiles, parts = -(-tokens // plan.tokens), splits if plan.spread else 1
    layers, counts = layer.reshape(1), count.reshape(1)
    operands = mosaic_rows.operands(launch, x, norm, layers, counts, token_tiles * plan.tokens)
    banks = tuple(weight.banks for weight in weights)
    indices = tuple(jnp.asarray(weight.indices, jnp.int32) for weight in weights)
    results = launch(
        "_".join(["matmul", *dict.fromkeys(bank.format.name.lower() for some in banks for bank in some)]),
        partial(_kernel, plan),
        # Token tiles vary fastest, so that programs which run together find the same weights in the L2 cache.
        (token_tiles, sum(tiles), parts),
        _Inputs(*operands, banks, indices, grid_tables(chain(*banks)), layers, counts),
        [jax.ShapeDtypeStruct((parts, token_tiles * plan.tokens, n * TILE_ROWS), jnp.float32) for n in tiles],
    )
    return [reduce(jnp.add, result[:, :tokens, : weight.rows]) for result, weight in zip(results, weights, strict=True)]
