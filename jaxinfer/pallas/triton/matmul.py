"""The quantized matmul.

A program computes weights [rows, K] times activations [K, tokens], 128 columns a step. The weights are the tensor
cores' first operand, which comes from registers, so they are unpacked where they are used; and the tokens lie along
the instruction's narrow side, so 8 of them cost the same as one. One launch covers every weight that shares an input,
whichever bank holds this layer, together with the bias, the gate and the residual.

Where a matrix has too few rows to fill the card, its sums are split at fixed columns. In decode each part, and each of
a gate's two weights, has its own program, and the last to finish adds them in order. In prefill one program does it
all, in the same order.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.formulas import Gate
from jaxinfer.pallas.tiles import DECODE_TOKENS, MOST_SPLIT_TILES, Tile, Tuning
from jaxinfer.pallas.triton import operands, unpack
from jaxinfer.pallas.triton.calls import Ref, add_scaled, dot, iota, is_last_to_arrive, launch, load, reload, store
from jaxinfer.pallas.triton.elementwise import gelu_logit, times_sigmoid
from jaxinfer.pallas.triton.operands import Operand, operand_type
from jaxinfer.pallas.weight_step import grid_tables
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS, plane_entries, steps_for


class _Inputs(NamedTuple):
    x: Operand  # without its arrivals
    weights: tuple[StackedWeight, ...]
    tables: tuple[Ref | None, ...]  # each weight's `indices`, int32 [banks, L]; None for one bank in the layers' order
    residual: Ref | None
    counter: Ref  # `unpack.COUNTER`
    grids: dict[str, Ref]  # from `grid_tables`
    layer: Ref  # int32 [1]
    count: Ref  # int32 [1]


class _Outputs(NamedTuple):
    results: list[Any]  # float32 [T, N] or an `Operand`, for each weight or for the gate's pair
    parts: Ref | None  # float32 [splits of each weight in turn, T, the rows of all tiles], if they have a program each
    arrivals: Ref | None


class _Plan(NamedTuple):
    tile: Tile
    part_steps: int  # in each part of a split sum
    groups: tuple[tuple[int, ...], ...]  # the weights behind each result
    gate: Gate
    tuning: Tuning


class _Program:
    """One tile of one result. The grid's axes are the tile of tokens, the tile of rows, and the part of the sums."""

    def __init__(self, plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, result: int, row: jax.Array) -> None:
        self.plan, self.ids, self.refs, self.result, self.row = plan, ids, refs, result, row
        self.weights = [refs.weights[index] for index in plan.groups[result]]
        self.layer = jnp.clip(refs.layer[0], 0, self.weights[0].layers - 1)
        self.count = jnp.minimum(refs.count[0], refs.x.shape[0])
        self.steps = refs.x.factors.shape[0]
        self.splits = -(-self.steps // plan.part_steps)

    def _tokens(self, axis: int) -> jax.Array:
        tokens = self.plan.tile.tokens
        return self.ids[0] * tokens + iota((tokens, tokens), axis)

    def _zeros(self) -> jax.Array:
        return jnp.zeros((self.plan.tile.rows, self.plan.tile.tokens), jnp.float32)

    def _step_product(self, bank: QuantArray, matrix: jax.Array, step: jax.Array) -> jax.Array:
        refs, interpret = self.refs, self.plan.tuning.interpret
        block, rows = lax.div(self.row, TILE_ROWS), pl.ds(lax.rem(self.row, TILE_ROWS), self.plan.tile.rows)
        entries = zip(bank.planes, plane_entries(bank.format, step), strict=True)
        planes = [plane[matrix, block, at, rows, :] for plane, at in entries]
        pieces = unpack.weights(bank.format, planes, refs.grids, step, refs.counter, interpret=interpret)
        width, products = STEP // len(pieces), []
        for number, weights in enumerate(pieces):
            index = self._tokens(0), step * STEP + number * width + iota((1, width), 1)
            inputs = load(refs.x.values[operand_type(bank)], index, self._tokens(0) < self.count)
            # GeForce cards sum in f16 at twice the rate. Its error is about that of rounding quantized weights to f16.
            products.append(dot(weights, inputs.T, interpret=interpret, half_sums=bank.format.quantized))
        return reduce(jnp.add, products)

    def _part(self, bank: QuantArray, matrix: jax.Array, number: jax.Array) -> jax.Array:
        """One part of the sums, as float32 [rows, tokens]."""
        steps, size, tokens = self.steps, self.plan.part_steps, self._tokens(1)
        first, end = (0, steps) if size == steps else (number * size, jnp.minimum((number + 1) * size, steps))

        def factors_at(step: jax.Array | int) -> jax.Array:
            return load(self.refs.x.factors, (jnp.minimum(step, steps - 1), tokens), tokens < self.count)

        def add_step(step: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            total, factors = carry
            factors, following = (factors_at(step), None) if factors is None else (factors, factors_at(step + 1))
            product = self._step_product(bank, matrix, step)
            return add_scaled(total, product, factors, interpret=self.plan.tuning.interpret), following

        # Triton prefetches only what the tensor cores read, and a decode step is too short to hide this load.
        factors = factors_at(first) if self.refs.x.shape[0] <= DECODE_TOKENS else None
        return lax.fori_loop(first, end, add_step, (self._zeros(), factors))[0]

    def _all_parts(self, bank: QuantArray, matrix: jax.Array) -> jax.Array:
        if self.splits == 1:
            return self._part(bank, matrix, jnp.int32(0))
        return lax.fori_loop(0, self.splits, lambda i, total: total + self._part(bank, matrix, i), self._zeros())

    def _from_own_bank(self, index: int, multiply: Callable[[QuantArray, jax.Array], jax.Array]) -> jax.Array:
        """Multiplies by this layer's matrix of one weight. There is a loop for each bank."""
        banks, table = self.refs.weights[index].banks, self.refs.tables[index]
        matrices = [self.layer if table is None else table[bank, self.layer] for bank in range(len(banks))]
        chosen = sum(bank * (matrix >= 0).astype(jnp.int32) for bank, matrix in enumerate(matrices))
        return lax.switch(chosen, [partial(multiply, *pair) for pair in zip(banks, matrices, strict=True)])

    def _finish(self, sums: list[jax.Array], output: Any) -> None:
        rows, tokens = self.row + iota(sums[0].shape, 0), self._tokens(1)
        is_row = rows < self.weights[0].rows
        result, *up = (
            total if weight.bias is None else total + load(weight.bias, (self.layer, rows), is_row)
            for total, weight in zip(sums, self.weights, strict=True)
        )
        if up:
            is_gelu, interpret = self.plan.gate == Gate.GELU, self.plan.tuning.interpret
            result = times_sigmoid(result * up[0], gelu_logit(result, interpret=interpret) if is_gelu else result)
        if self.refs.residual is not None:
            result += load(self.refs.residual, (tokens, rows), is_row & (tokens < self.count))
        if isinstance(output, Operand):
            output.write(result.T, self._tokens(0), self.ids[1], self._tokens(0) < self.count)
        else:
            store(output, (tokens, rows), result, is_row & (tokens < self.count))

    def run(self, outputs: _Outputs, token_tiles: int) -> None:
        parts, result, group = outputs.parts, outputs.results[self.result], self.plan.groups[self.result]
        if parts is None:
            return self._finish([self._from_own_bank(index, self._all_parts) for index in group], result)
        own_part = partial(self._part, number=lax.rem(self.ids[2], self.splits))
        own = lax.switch(lax.div(self.ids[2], self.splits), [partial(self._from_own_bank, i, own_part) for i in group])
        tokens, tile = self._tokens(1), self.ids[1] * token_tiles + self.ids[0]
        place, is_live = (tokens, self.ids[1] * self.plan.tile.rows + iota(own.shape, 0)), tokens < self.count
        store(parts, (self.ids[2], *place), own, is_live)

        @pl.when(is_last_to_arrive(outputs.arrivals, tile, parts.shape[0], interpret=self.plan.tuning.interpret))
        def _() -> None:
            every = [reload(parts, (number, *place), is_live) for number in range(parts.shape[0])]
            self._finish(
                [reduce(jnp.add, every[i : i + self.splits]) for i in range(0, len(every), self.splits)], result
            )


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


def _index_table(weight: StackedWeight) -> jax.Array | None:
    return None if weight.indices == (tuple(range(weight.layers)),) else jnp.asarray(weight.indices, jnp.int32)


def linear(
    x: jax.Array | Operand,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: Gate,
    feeds: StackedWeight | None = None,
    *,
    tuning: Tuning,
) -> tuple[Any, ...]:
    """`ops.linear.linear`."""
    banks = [bank for weight in weights for bank in weight.banks]
    x = x if isinstance(x, Operand) else operands.from_rows(x, norm, layer, count, banks, tuning)
    tokens, steps = x.shape[0], steps_for(x.shape[1])
    tile = tuning.tile(tokens, {bank.format for bank in banks})
    groups = ((0, 1),) if gated else tuple((index,) for index in range(len(weights)))
    plan = _Plan(tile, tuning.part_steps(sum(weight.rows for weight in weights), steps), groups, gated, tuning)
    token_tiles, row_tiles = -(-tokens // tile.tokens), _first_tiles(plan, weights)[-1]
    spread = tokens <= DECODE_TOKENS and token_tiles * row_tiles <= MOST_SPLIT_TILES
    programs = len(groups[0]) * -(-steps // plan.part_steps) if spread else 1  # for each tile

    outputs = _Outputs(
        [jax.ShapeDtypeStruct((tokens, weights[group[0]].rows), jnp.float32) for group in groups], None, None
    )
    if feeds is not None and tile.rows == STEP:
        outputs = outputs._replace(results=[Operand.abstract(tokens, feeds.columns, feeds.banks)])
    if programs > 1:
        parts = jax.ShapeDtypeStruct((programs, tokens, row_tiles * tile.rows), jnp.float32)
        outputs = outputs._replace(parts=parts, arrivals=x.arrivals)
    tables, scalars = tuple(map(_index_table, weights)), (layer.reshape(1), count.reshape(1))
    outputs = launch(
        "_".join(["matmul", *dict.fromkeys(bank.format.name.lower() for bank in banks)]),
        partial(_kernel, plan),
        # Token tiles vary fastest, so that programs which run together find the same weights in the L2 cache.
        (token_tiles, row_tiles, programs),
        _Inputs(x.replace(arrivals=None), weights, tables, residual, unpack.COUNTER, grid_tables(banks), *scalars),
        outputs,
        interpret=tuning.interpret,
        warps=tile.warps,
        stages=tile.stages,
    )
    return tuple(outputs.results)
