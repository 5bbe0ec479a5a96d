"""The chosen experts' feed-forward networks, in four launches: the sort, gate and up, down, and the weighted sum.

A tile is some of one expert's rows times some of its choices. Gate and up gather their tokens and write in sorted
order, which down reads; down writes each choice's output to that choice's own row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.pallas.tiles import Tile, Tuning, gated_expert_tile
from jaxinfer.pallas.triton import operands
from jaxinfer.pallas.triton.calls import Ref, add_product, iota, launch, load, power_of_two, store
from jaxinfer.pallas.triton.experts.sort import Sorted, sort_and_scale
from jaxinfer.pallas.triton.operands import Operand
from jaxinfer.pallas.triton.product import Inputs, Plan, Product, Split, Tokens, banks_of, kernel_name
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS

_MOST_COLUMNS = 512  # of a program of the weighted sum


def _tokens(tile: Tile, choices: Ref, first: jax.Array, end: jax.Array, used: int, is_down: bool, axis: int) -> Tokens:
    lanes = iota((tile.tokens, tile.tokens), axis)
    places, is_live = first + lanes, first + lanes < end
    own = load(choices, (places,), is_live)
    if is_down:  # even a masked store needs rows of its own
        return Tokens(places, jnp.where(is_live, own, choices.shape[0] + lanes), places, is_live)
    return Tokens(lax.div(own, used), places, places, is_live)


class _Place(NamedTuple):
    """`product.Place`, for a tile of `Sorted`."""

    tile: Tile
    rows: int  # of an expert
    row: jax.Array
    expert: jax.Array
    by_axis: list[Tokens]  # loaded once, outside the loop over columns

    def tokens(self, axis: int) -> Tokens:
        return self.by_axis[axis]

    def words(self, plane: Ref, matrix: jax.Array, entry: jax.Array) -> jax.Array:
        first, shape = self.expert * self.rows + self.row, (self.tile.rows, plane.shape[-1])
        if self.rows % self.tile.rows == 0:
            return plane[matrix, lax.div(first, TILE_ROWS), entry, pl.ds(lax.rem(first, TILE_ROWS), shape[0]), :]
        # The expert may begin inside one of the layout's tiles, and end inside this program's.
        rows = first + iota(shape, 0)
        index = matrix, lax.div(rows, TILE_ROWS), entry, lax.rem(rows, TILE_ROWS), iota(shape, 1)
        return load(plane, index, self.row + iota(shape, 0) < self.rows)

    def bias(self, bias: Ref, layer: jax.Array, rows: jax.Array, is_row: jax.Array) -> jax.Array:
        return load(bias, (layer, self.expert * self.rows + rows), is_row)


def _multiply(
    x: Operand, weights: tuple[StackedWeight, ...], layer: jax.Array, order: Sorted, used: int, plan: Plan, result: Any
) -> Any:
    """Every tile's product. `result` is the shape of float32 [T * used, an expert's rows], or of an `Operand`."""
    (choices, rows), tile = result.shape, plan.tile
    row_tiles, token_tiles = -(-rows // tile.rows), len(order.tiles)
    programs = plan.programs(x, row_tiles * token_tiles)

    def kernel(ids: tuple[jax.Array, ...], inputs: tuple[Inputs, Ref, Ref], outputs: Any) -> None:
        (row_tile, token_tile, part), (refs, choices, tiles), (output, split) = ids, inputs, outputs
        expert, first, end = (tiles[token_tile, field] for field in range(3))

        @pl.when(first < end)
        def _() -> None:
            tokens = [_tokens(tile, choices, first, end, used, len(weights) == 1, axis) for axis in (0, 1)]
            place = _Place(tile, rows, row_tile * tile.rows, expert, tokens)
            product = Product(plan, refs, range(len(weights)), place)
            product.run(output, split, row_tile, token_tile * row_tiles + row_tile, part)

        if isinstance(output, Operand):
            output.reset_arrivals(ids)

    parts = jax.ShapeDtypeStruct((programs, choices, row_tiles * tile.rows), jnp.float32)
    return launch(
        kernel_name("matmul_experts", weights),
        kernel,
        # An expert's programs run together, so its weights and its tokens both stay in the L2 cache.
        (row_tiles, token_tiles, programs),
        (Inputs.of(x, weights, layer), order.choices, order.tiles),
        (result, Split(parts, x.arrivals) if programs > 1 else None),
        interpret=plan.tuning.interpret,
        warps=tile.warps,
        stages=tile.stages,
    )[0]


def _weighted_sum(terms: jax.Array, routing: Routing, count: jax.Array, experts: int, tuning: Tuning) -> jax.Array:
    """float32 `terms` [T * used, D] times their shares, added in the order of the choices."""
    (tokens, used), width = routing.chosen.shape, terms.shape[1]
    size = min(power_of_two(width), _MOST_COLUMNS)

    def kernel(program: tuple[jax.Array, ...], inputs: Any, output: Ref) -> None:
        (token, block), (terms, (chosen, shares), count) = program, inputs
        columns, total = block * size + iota((size,), 0), jnp.zeros(size, jnp.float32)
        for turn in map(jnp.int32, range(used)):
            expert = load(chosen, (token, turn), token < count[0])
            is_live = (token < count[0]) & (expert >= 0) & (expert < experts)
            term = load(terms, (token * used + turn, columns), is_live & (columns < width))
            total = add_product(total, term, load(shares, (token, turn), is_live), interpret=tuning.interpret)
        store(output, (token, columns), total, columns < width)

    grid, output = (tokens, -(-width // size)), jax.ShapeDtypeStruct((tokens, width), jnp.float32)
    return launch("add_experts", kernel, grid, (terms, routing, count.reshape(1)), output, interpret=tuning.interpret)


def experts(
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    layer: jax.Array,
    count: jax.Array,
    gate: Gate,
    *,
    tuning: Tuning,
) -> jax.Array:
    """`reference.experts.experts`."""
    (tokens, used), choices, count = routing.chosen.shape, routing.chosen.size, jnp.int32(count)
    tile = tuning.expert_tile(tokens, choices / weights.experts, {bank.format for bank in banks_of(weights)})
    first, down = (weights.gate, weights.up), weights.down
    inputs, order = sort_and_scale(x, routing.chosen, count, weights.experts, tile.tokens, banks_of(first), tuning)

    first_tile = gated_expert_tile(tile, weights.ffn_width, {bank.format for bank in banks_of(first)})
    plan = Plan.of(inputs, tokens, used * 2 * weights.ffn_width, first_tile, gate, tuning)
    if tile.rows == STEP:
        shape: Any = Operand.abstract(choices, weights.ffn_width, down.banks)
        hidden = _multiply(inputs, first, layer, order, used, plan, shape)
    else:
        shape = jax.ShapeDtypeStruct((choices, weights.ffn_width), jnp.float32)
        rows = _multiply(inputs, first, layer, order, used, plan, shape)
        hidden = operands.from_rows(rows, None, layer, order.live, down.banks, tuning)

    plan = Plan.of(hidden, tokens, used * weights.width, tile, Gate.NONE, tuning)
    shape = jax.ShapeDtypeStruct((choices, weights.width), jnp.float32)
    terms = _multiply(hidden, (down,), layer, order, used, plan, shape)
    return _weighted_sum(terms, routing, count, weights.experts, tuning)
