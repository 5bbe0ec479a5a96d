"""The quantized matmul.

A program computes weights [rows, K] times activations [K, tokens], 128 columns a step. The weights are the tensor
cores' first operand, which comes from registers, so they are unpacked where they are used; and the tokens lie along
the instruction's narrow side, so 8 of them cost the same as one. One launch covers every weight that shares an input,
whichever bank holds this layer, together with the bias, the gate and the residual.

Where a matrix has too few rows to fill the card, its sums are split at fixed columns. In decode each part then has its
own program, and the last to finish adds them all in order. In prefill one program adds the same parts in that order.
"""

from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas.tiles import DECODE_TOKENS, MOST_SPLIT_TILES, Tile, Tuning
from jaxinfer.pallas.triton import operands, unpack
from jaxinfer.pallas.triton.calls import Ref, add_scaled, dot, iota, is_last_to_arrive, launch, load, reload, store
from jaxinfer.pallas.triton.operands import Operand, operand_type
from jaxinfer.pallas.unpack import scale_numbers, scale_rows
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS, steps_for

Sums = list[jax.Array]  # float32 [rows, tokens] for each weight that a program multiplies: one, or the gate's two


class _Inputs(NamedTuple):
    x: Operand  # without its arrivals
    weights: tuple[StackedWeight, ...]
    slots: tuple[Ref | None, ...]  # int32 [banks, L] for each weight; None where the slot is the layer
    residual: Ref | None
    counter: Ref  # `unpack.COUNTER`
    layer: Ref  # int32 [1]
    count: Ref  # int32 [1]


class _Outputs(NamedTuple):
    results: list[Any]  # float32 [T, N] or an `Operand`, for each weight or for the gate's pair
    parts: Ref | None  # float32 [splits, 1 or 2 weights, T, the rows of all tiles], where sums are spread over programs
    arrivals: Ref | None


class _Plan(NamedTuple):
    tile: Tile
    part_steps: int  # in each part of a split sum
    groups: tuple[tuple[int, ...], ...]  # the weights behind each result
    tuning: Tuning


class _Program:
    """One tile of one result. The grid's axes are the tile of tokens, the tile of rows, and the part of the sum."""

    def __init__(self, plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, result: int, row: jax.Array) -> None:
        self.plan, self.ids, self.refs, self.result, self.row = plan, ids, refs, result, row
        self.weights = [refs.weights[index] for index in plan.groups[result]]
        self.layer = jnp.clip(refs.layer[0], 0, self.weights[0].layers - 1)
        self.count = jnp.minimum(refs.count[0], refs.x.shape[0])

    def _tokens(self, axis: int) -> jax.Array:
        tokens = self.plan.tile.tokens
        return self.ids[0] * tokens + iota((tokens, tokens), axis)

    def _step_products(self, banks: list[QuantArray], slots: list[jax.Array], step: jax.Array) -> Sums:
        refs, tuning, tokens = self.refs, self.plan.tuning, self._tokens(0)
        block, rows = lax.div(self.row, TILE_ROWS), pl.ds(lax.rem(self.row, TILE_ROWS), self.plan.tile.rows)
        # Padding repeats the last live token, which takes fewer registers than a mask.
        index = jnp.minimum(tokens, self.count - 1), step * STEP + iota((1, STEP), 1)
        inputs = {name: refs.x.values[name][index].T for name in map(operand_type, banks)}
        products = []
        for bank, slot in zip(banks, slots, strict=True):
            entries = zip(bank.planes, scale_rows(bank.format, step), strict=True)
            planes = [plane[slot, block, at, rows, :] for plane, at in entries]
            numbers = refs.counter[:, scale_numbers(bank.format, step)]
            weights = unpack.weights(bank.format, planes, numbers, interpret=tuning.interpret)
            half_sums = tuning.half_sums and bank.format.quantized
            products.append(dot(weights, inputs[operand_type(bank)], interpret=tuning.interpret, half_sums=half_sums))
        return products

    def _part(self, banks: list[QuantArray], slots: list[jax.Array], number: jax.Array | int) -> Sums:
        steps, size, tokens = self.refs.x.factors.shape[0], self.plan.part_steps, self._tokens(1)
        first, end = (0, steps) if size == steps else (number * size, jnp.minimum((number + 1) * size, steps))

        def factors_at(step: jax.Array | int) -> jax.Array:
            return self.refs.x.factors[jnp.minimum(step, steps - 1), jnp.minimum(tokens, self.count - 1)]

        def add_step(step: jax.Array, carry: tuple[Sums, Any]) -> tuple[Sums, Any]:
            sums, factors = carry
            factors, following = (factors_at(step), None) if factors is None else (factors, factors_at(step + 1))
            add = partial(add_scaled, power_of_two=factors, interpret=self.plan.tuning.interpret)
            return list(map(add, sums, self._step_products(banks, slots, step))), following

        # Triton prefetches only what the tensor cores read, and a decode step is too short to hide this load.
        factors = factors_at(first) if self.refs.x.shape[0] <= DECODE_TOKENS else None
        return lax.fori_loop(first, end, add_step, (self._zeros(), factors))[0]

    def _zeros(self) -> Sums:
        return [jnp.zeros((self.plan.tile.rows, self.plan.tile.tokens), jnp.float32)] * len(self.weights)

    def _sums_from(self, banks: list[QuantArray], slots: list[jax.Array], spread: bool) -> Sums:
        splits = -(-self.refs.x.factors.shape[0] // self.plan.part_steps)
        if spread or splits == 1:
            return self._part(banks, slots, self.ids[2])
        return lax.fori_loop(0, splits, lambda i, sums: _add(sums, self._part(banks, slots, i)), self._zeros())

    def sums(self, spread: bool) -> Sums:
        """There is a loop for each combination of banks that some layer has."""
        tables = [self.refs.slots[index] for index in self.plan.groups[self.result]]
        slots = [
            [self.layer if table is None else table[bank, self.layer] for bank in range(len(weight.banks))]
            for weight, table in zip(self.weights, tables, strict=True)
        ]
        branches, chosen = [], jnp.int32(0)
        for number, numbers in enumerate(sorted(set(zip(*map(_bank_of_each_layer, self.weights), strict=True)))):
            banks = [weight.banks[bank] for weight, bank in zip(self.weights, numbers, strict=True)]
            own_slots = [choices[bank] for choices, bank in zip(slots, numbers, strict=True)]
            branches.append(partial(self._sums_from, banks, own_slots, spread))
            chosen = jnp.where(reduce(jnp.minimum, own_slots) >= 0, number, chosen)
        return lax.switch(chosen, branches)

    def finish(self, sums: Sums, output: Any) -> None:
        rows, tokens = self.row + iota(sums[0].shape, 0), self._tokens(1)
        is_row = rows < self.weights[0].rows
        result, *up = (
            total if weight.bias is None else total + load(weight.bias, (self.layer, rows), is_row)
            for total, weight in zip(sums, self.weights, strict=True)
        )
        if up:
            result = result * up[0] / (1 + jnp.exp(-result))
        if self.refs.residual is not None:
            result += load(self.refs.residual, (tokens, rows), is_row & (tokens < self.count))
        if isinstance(output, Operand):
            output.write(result.T, self._tokens(0), self.ids[1], self._tokens(0) < self.count)
        else:
            store(output, (tokens, rows), result, is_row & (tokens < self.count))

    def run(self, outputs: _Outputs, token_tiles: int) -> None:
        parts, result = outputs.parts, outputs.results[self.result]
        sums = self.sums(spread=parts is not None)
        if parts is None:
            return self.finish(sums, result)
        tokens, splits = self._tokens(1), parts.shape[0]
        place, is_live = (tokens, self.ids[1] * self.plan.tile.rows + iota(sums[0].shape, 0)), tokens < self.count
        for which, total in enumerate(sums):
            store(parts, (self.ids[2], which, *place), total, is_live)
        tile = self.ids[1] * token_tiles + self.ids[0]

        @pl.when(is_last_to_arrive(outputs.arrivals, tile, splits, interpret=self.plan.tuning.interpret))
        def _() -> None:
            each = ([reload(parts, (i, which, *place), is_live) for which in range(len(sums))] for i in range(splits))
            self.finish(reduce(_add, each), result)


def _add(first: Sums, second: Sums) -> Sums:
    return [a + b for a, b in zip(first, second, strict=True)]


def _bank_of_each_layer(weight: StackedWeight) -> list[int]:
    return [slots.index(max(slots)) for slots in zip(*weight.slots, strict=True)]


def _first_tiles(plan: _Plan, weights: tuple[StackedWeight, ...]) -> list[int]:
    """The first tile of each result, and then their number."""
    return [0, *accumulate(-(-weights[group[0]].rows // plan.tile.rows) for group in plan.groups)]


def _kernel(plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, outputs: _Outputs) -> None:
    edges, tokens = _first_tiles(plan, refs.weights), refs.x.shape[0]
    for index, result in enumerate(outputs.results):
        program = _Program(plan, ids, refs, index, (ids[1] - edges[index]) * plan.tile.rows)
        is_mine = (ids[1] >= edges[index]) & (ids[1] < edges[index + 1]) & (ids[0] * plan.tile.tokens < program.count)
        pl.when(is_mine)(partial(program.run, outputs, -(-tokens // plan.tile.tokens)))
        if isinstance(result, Operand):
            result.reset_arrivals(ids)


def _slot_table(weight: StackedWeight) -> jax.Array | None:
    return None if weight.slots == (tuple(range(weight.layers)),) else jnp.asarray(weight.slots, jnp.int32)


def linear(
    x: jax.Array | Operand,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: bool,
    feeds: StackedWeight | None = None,
    *,
    tuning: Tuning,
) -> tuple[Any, ...]:
    """`ops.linear.linear`."""
    banks = [bank for weight in weights for bank in weight.banks]
    x = x if isinstance(x, Operand) else operands.from_rows(x, norm, layer, count, banks, tuning)
    tokens, steps = x.shape[0], steps_for(x.shape[1])
    tile = tuning.tile(tokens, {bank.format for bank in banks}, gated)
    groups = ((0, 1),) if gated else tuple((index,) for index in range(len(weights)))
    plan = _Plan(tile, tuning.part_steps(sum(weight.rows for weight in weights), steps), groups, tuning)
    token_tiles, row_tiles = -(-tokens // tile.tokens), _first_tiles(plan, weights)[-1]
    spread = tokens <= DECODE_TOKENS and token_tiles * row_tiles <= MOST_SPLIT_TILES
    splits = -(-steps // plan.part_steps) if spread else 1

    outputs = _Outputs(
        [jax.ShapeDtypeStruct((tokens, weights[group[0]].rows), jnp.float32) for group in groups], None, None
    )
    if feeds is not None and tile.rows == STEP:
        outputs = outputs._replace(results=[Operand.abstract(tokens, feeds.columns, feeds.banks)])
    if splits > 1:
        parts = jax.ShapeDtypeStruct((splits, len(groups[0]), tokens, row_tiles * tile.rows), jnp.float32)
        outputs = outputs._replace(parts=parts, arrivals=x.arrivals)
    tables, scalars = tuple(map(_slot_table, weights)), (layer.reshape(1), count.reshape(1))
    outputs = launch(
        "_".join(["matmul", *dict.fromkeys(bank.format.name.lower() for bank in banks)]),
        partial(_kernel, plan),
        # Token tiles vary fastest, so that programs which run together find the same weights in the L2 cache.
        (token_tiles, row_tiles, splits),
        _Inputs(x.replace(arrivals=None), weights, tables, residual, unpack.COUNTER, *scalars),
        outputs,
        interpret=tuning.interpret,
        warps=tile.warps,
        stages=tile.stages,
    )
    return tuple(outputs.results)
