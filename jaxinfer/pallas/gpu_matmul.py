"""The quantized matmul for NVIDIA cards.

A program computes weights [rows, K] times activations [K, tokens], 128 columns a step. The weights are the tensor
cores' first operand, which comes from registers, so they are unpacked where they are used; and the tokens lie along
the instruction's narrow side, so 8 of them cost the same as one. One launch covers every weight that shares an input,
whichever bank holds this layer, together with the bias, the gate and the residual.
"""

from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas import gpu_rows, unpack
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tile, Tuning
from jaxinfer.pallas.triton import Ref, dot, iota, launch, load, store
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.blocks import FLOAT_TYPES
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS, steps_for


class _Inputs(NamedTuple):
    x: dict[str, Ref]  # by operand type: [padded T, padded K], scaled and `in_dot_order`
    unscale: Ref  # float32 [padded T]
    weights: tuple[StackedWeight, ...]
    slots: tuple[Ref | None, ...]  # int32 [banks, L] for each weight; None where the slot is the layer
    residual: Ref | None
    counter: Ref  # `unpack.COUNTER`
    layer: Ref  # int32 [1]
    count: Ref  # int32 [1]


class _Plan(NamedTuple):
    tile: Tile
    splits: int  # parts of K that are summed apart and then added in order
    spread: bool  # each part has its own program, and the caller adds them
    gated: bool
    interpret: bool


def _operand_type(bank: QuantArray) -> str:
    return np.dtype(FLOAT_TYPES.get(bank.format, np.float16)).name


def _bank_product(
    bank: QuantArray, refs: _Inputs, plan: _Plan, slot: jax.Array, row: jax.Array, token: jax.Array, split: jax.Array
) -> jax.Array:
    """float32 [rows, tokens], from `row` and `token` on."""
    tile, steps = plan.tile, steps_for(bank.columns) // plan.splits
    block, rows = lax.div(row, TILE_ROWS), pl.ds(lax.rem(row, TILE_ROWS), tile.rows)
    zeros = jnp.zeros((tile.rows, tile.tokens), jnp.float32)

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        entries = zip(bank.planes, unpack.scale_rows(bank.format, step), strict=True)
        planes = [plane[slot, block, at, rows, :] for plane, at in entries]
        weights = unpack.weights(bank.format, planes, refs.counter[:, unpack.scale_numbers(bank.format, step)])
        inputs = refs.x[_operand_type(bank)][pl.ds(token, tile.tokens), pl.ds(step * STEP, STEP)]
        return total + dot(weights, inputs.T, interpret=plan.interpret)

    def part(index: jax.Array) -> jax.Array:
        return lax.fori_loop(index * steps, (index + 1) * steps, add_step, zeros)

    if plan.spread or plan.splits == 1:
        return part(split)
    return lax.fori_loop(0, plan.splits, lambda index, total: total + part(index), zeros)


def _kernel(plan: _Plan, program: tuple[jax.Array, ...], refs: _Inputs, outputs: list[Ref]) -> None:
    tile = plan.tile
    shape = tile.rows, tile.tokens
    token, count = program[0] * tile.tokens, jnp.minimum(refs.count[0], outputs[0].shape[1])
    layer = jnp.clip(refs.layer[0], 0, refs.weights[0].layers - 1)

    def product(index: int, row: jax.Array) -> jax.Array:
        weight, table = refs.weights[index], refs.slots[index]
        slots = [layer if table is None else table[bank, layer] for bank in range(len(weight.banks))]
        branches = [
            partial(_bank_product, bank, refs, plan, slot, row, token, program[2])
            for bank, slot in zip(weight.banks, slots, strict=True)
        ]
        chosen = sum(bank * (slot >= 0).astype(jnp.int32) for bank, slot in enumerate(slots))
        # The factor is a power of two, so it makes no difference whether this product fuses with the next sum.
        result = lax.switch(chosen, branches) * refs.unscale[token + iota(shape, 1)]
        if weight.bias is None or plan.spread:
            return result
        rows = row + iota(shape, 0)
        return result + load(weight.bias, (layer, rows), rows < weight.rows)

    def write(index: int, row: jax.Array) -> None:
        result = product(index, row)
        if plan.gated:
            result = result * product(1, row) / (1 + jnp.exp(-result))
        rows, tokens = row + iota(shape, 0), token + iota(shape, 1)
        inside = (rows < refs.weights[index].rows) & (tokens < count)
        if refs.residual is not None:
            result += load(refs.residual, (tokens, rows), inside)
        store(outputs[index], (program[2], tokens, rows), result, inside)

    edges = _edges(refs.weights[: len(outputs)], tile)
    for index in range(len(outputs)):
        is_mine = (program[1] >= edges[index]) & (program[1] < edges[index + 1]) & (token < count)
        pl.when(is_mine)(partial(write, index, (program[1] - edges[index]) * tile.rows))


def _edges(weights: tuple[StackedWeight, ...], tile: Tile) -> list[int]:
    """The first program of each weight, and their number."""
    return [0, *accumulate(-(-weight.rows // tile.rows) for weight in weights)]


def _slot_table(weight: StackedWeight) -> jax.Array | None:
    return None if weight.slots == (tuple(range(weight.layers)),) else jnp.asarray(weight.slots, jnp.int32)


def linear(
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: bool,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, ...]:
    """`ops.linear.linear`."""
    tokens, columns = x.shape
    banks = [bank for weight in weights for bank in weight.banks]
    tile = tuning.tile(tokens, {bank.format for bank in banks})
    written = weights[:1] if gated else weights
    splits = 1 if gated else tuning.splits(sum(weight.rows for weight in weights), steps_for(columns))
    plan = _Plan(tile, splits, splits > 1 and tokens <= DECODE_TOKENS, gated, tuning.interpret)
    token_tiles, parts = -(-tokens // tile.tokens), splits if plan.spread else 1
    layers, counts = layer.reshape(1), count.reshape(1)
    types = {_operand_type(bank) for bank in banks}
    operands, unscale = gpu_rows.operands(x, norm, layers, counts, token_tiles * tile.tokens, types, tuning)
    tables = tuple(map(_slot_table, weights))
    results = launch(
        "_".join(["matmul", *dict.fromkeys(bank.format.name.lower() for bank in banks)]),
        partial(_kernel, plan),
        # Token tiles vary fastest, so that programs which run together find the same weights in the L2 cache.
        (token_tiles, _edges(written, tile)[-1], parts),
        _Inputs(operands, unscale, weights, tables, None if plan.spread else residual, unpack.COUNTER, layers, counts),
        [jax.ShapeDtypeStruct((parts, tokens, weight.rows), jnp.float32) for weight in written],
        interpret=tuning.interpret,
        warps=tile.warps,
        stages=tile.stages,
    )
    if not plan.spread:
        return tuple(result[0] for result in results)

    def finished(result: jax.Array, weight: StackedWeight) -> jax.Array:
        extras = None if weight.bias is None else weight.bias[layer], residual
        return reduce(jnp.add, [*result, *(extra for extra in extras if extra is not None)])

    return tuple(map(finished, results, weights))
