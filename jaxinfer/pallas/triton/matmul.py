"""The quantized matmul. One launch covers every weight that shares an input, and `product` computes each tile."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.formulas import Gate
from jaxinfer.pallas.tiles import Tile, Tuning
from jaxinfer.pallas.triton import operands
from jaxinfer.pallas.triton.calls import Ref, iota, launch, load
from jaxinfer.pallas.triton.operands import Operand
from jaxinfer.pallas.triton.product import Inputs, Plan, Product, Split, Tokens, banks_of, kernel_name
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS


class _Place(NamedTuple):
    """`product.Place`, for consecutive tokens."""

    tile: Tile
    row: jax.Array
    first_token: jax.Array
    end_token: jax.Array

    def tokens(self, axis: int) -> Tokens:
        tokens = self.first_token + iota((self.tile.tokens, self.tile.tokens), axis)
        return Tokens(tokens, tokens, tokens, tokens < self.end_token)

    def words(self, plane: Ref, matrix: jax.Array, entry: jax.Array) -> jax.Array:
        rows = pl.ds(lax.rem(self.row, TILE_ROWS), self.tile.rows)
        return plane[matrix, lax.div(self.row, TILE_ROWS), entry, rows, :]

    def bias(self, bias: Ref, layer: jax.Array, rows: jax.Array, is_row: jax.Array) -> jax.Array:
        return load(bias, (layer, rows), is_row)


def _groups(gate: Gate, weights: tuple[StackedWeight, ...]) -> list[tuple[int, ...]]:
    """The weights behind each result."""
    return [(0, 1)] if gate else [(index,) for index in range(len(weights))]


def _first_tiles(plan: Plan, weights: tuple[StackedWeight, ...]) -> list[int]:
    """The first tile of each result, and then their number."""
    return [0, *accumulate(-(-weights[group[0]].rows // plan.tile.rows) for group in _groups(plan.gate, weights))]


def _kernel(plan: Plan, ids: tuple[jax.Array, ...], inputs: tuple[Inputs, Ref], outputs: Any) -> None:
    (token_tile, row_tile, part), (refs, count), (results, split) = ids, inputs, outputs
    edges, tokens = _first_tiles(plan, refs.weights), refs.x.shape[0]
    first, end = token_tile * plan.tile.tokens, jnp.minimum(count[0], tokens)
    tile = row_tile * -(-tokens // plan.tile.tokens) + token_tile
    for index, (group, result) in enumerate(zip(_groups(plan.gate, refs.weights), results, strict=True)):
        product = Product(plan, refs, group, _Place(plan.tile, (row_tile - edges[index]) * plan.tile.rows, first, end))
        is_mine = (row_tile >= edges[index]) & (row_tile < edges[index + 1]) & (first < end)
        pl.when(is_mine)(partial(product.run, result, split, row_tile, tile, part))
        if isinstance(result, Operand):
            result.reset_arrivals(ids)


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
    banks = banks_of(weights)
    x = x if isinstance(x, Operand) else operands.from_rows(x, norm, layer, count, banks, tuning)
    tokens = x.shape[0]
    tile = tuning.tile(tokens, {bank.format for bank in banks})
    rows = sum(weight.rows for weight in weights)
    tile = tuning.gated_tile(tile, rows, x.factors.shape[0]) if gated else tile
    plan = Plan.of(x, tokens, rows, tile, gated, tuning)
    token_tiles, row_tiles = -(-tokens // tile.tokens), _first_tiles(plan, weights)[-1]
    programs = plan.programs(x, token_tiles * row_tiles)

    results: list[Any] = [
        jax.ShapeDtypeStruct((tokens, weights[group[0]].rows), jnp.float32) for group in _groups(gated, weights)
    ]
    if feeds is not None and tile.rows == STEP:
        results = [Operand.abstract(tokens, feeds.columns, feeds.banks)]
    parts = jax.ShapeDtypeStruct((programs, tokens, row_tiles * tile.rows), jnp.float32)
    results, _ = launch(
        kernel_name("matmul", weights),
        partial(_kernel, plan),
        # Token tiles vary fastest, so that programs which run together find the same weights in the L2 cache.
        (token_tiles, row_tiles, programs),
        (Inputs.of(x, weights, layer, residual), count.reshape(1)),
        (results, Split(parts, x.arrivals) if programs > 1 else None),
        interpret=tuning.interpret,
        warps=tile.warps,
        stages=tile.stages,
    )
    return tuple(results)
