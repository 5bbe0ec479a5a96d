"""One program of a quantized matmul: a tile of weights [rows, K] times activations [K, tokens], 128 columns a step.

The weights are the tensor cores' first operand, which comes from registers, so they are unpacked where they are used;
and the tokens lie along the instruction's narrow side, so 8 of them cost the same as one. The program finds whichever
bank holds this layer, and ends with the bias, the gate and the residual.

Where a matrix has too few rows to fill the card, its sums are split at fixed columns. In decode each part, and each of
a gate's two weights, has its own program, and the last to finish adds them in order. In prefill one program does it
all, in the same order.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.formulas import Gate
from jaxinfer.pallas.tiles import DECODE_TOKENS, MOST_SPLIT_TILES, Tile, Tuning
from jaxinfer.pallas.triton import unpack
from jaxinfer.pallas.triton.calls import Ref, add_scaled, dot, iota, is_last_to_arrive, load, reload, store
from jaxinfer.pallas.triton.elementwise import gated
from jaxinfer.pallas.triton.operands import Operand, operand_type
from jaxinfer.pallas.weight_step import grid_tables
from jaxinfer.quant.array import QuantArray, StackedWeight
from jaxinfer.quant.gpu_layout import STEP, plane_entries


def banks_of(weights: Iterable[StackedWeight]) -> list[QuantArray]:
    return [bank for weight in weights for bank in weight.banks]


def kernel_name(prefix: str, weights: Iterable[StackedWeight]) -> str:
    return "_".join([prefix, *dict.fromkeys(bank.format.name.lower() for bank in banks_of(weights))])


def _index_table(weight: StackedWeight) -> jax.Array | None:
    return None if weight.indices == (tuple(range(weight.layers)),) else jnp.asarray(weight.indices, jnp.int32)


class Inputs(NamedTuple):
    x: Operand  # without its arrivals
    weights: tuple[StackedWeight, ...]
    tables: tuple[Ref | None, ...]  # each weight's `indices`, int32 [banks, L]; None for one bank in the layers' order
    residual: Ref | None
    counter: Ref  # `unpack.COUNTER`
    grids: dict[str, Ref]  # from `grid_tables`
    layer: Ref  # int32 [1]

    @classmethod
    def of(
        cls, x: Operand, weights: tuple[StackedWeight, ...], layer: jax.Array, residual: jax.Array | None = None
    ) -> "Inputs":
        tables, grids = tuple(map(_index_table, weights)), grid_tables(banks_of(weights))
        return cls(x.replace(arrivals=None), weights, tables, residual, unpack.COUNTER, grids, layer.reshape(1))


class Split(NamedTuple):
    """The scratch of a launch in which a tile has several programs."""

    parts: Ref  # float32 [splits of each weight in turn, T, the rows of all tiles]
    arrivals: Ref


class Plan(NamedTuple):
    tile: Tile
    part_steps: int  # in each part of a split sum
    gate: Gate
    is_decode: bool
    tuning: Tuning

    @classmethod
    def of(cls, x: Operand, tokens: int, rows: int, tile: Tile, gate: Gate, tuning: Tuning) -> "Plan":
        """For a step of `tokens`, each of which meets this many rows of weights."""
        return cls(tile, tuning.part_steps(rows, len(x.factors)), gate, tokens <= DECODE_TOKENS, tuning)

    def programs(self, x: Operand, tiles: int) -> int:
        """For each of a launch's tiles."""
        is_spread = self.is_decode and tiles <= MOST_SPLIT_TILES
        return (2 if self.gate else 1) * -(-len(x.factors) // self.part_steps) if is_spread else 1


class Tokens(NamedTuple):
    """A tile's tokens along one axis, as rows of three arrays."""

    sources: jax.Array  # of the operand
    targets: jax.Array  # of the result
    places: jax.Array  # of `Split.parts`
    is_live: jax.Array


class Place(Protocol):
    """Where a program's tile lies."""

    @property
    def row(self) -> jax.Array:
        """The first of its rows, which is a column of the result."""

    def tokens(self, axis: int) -> Tokens: ...

    def words(self, plane: Ref, matrix: jax.Array, entry: jax.Array) -> jax.Array:
        """Its rows of one step of a plane, [rows, words]."""

    def bias(self, bias: Ref, layer: jax.Array, rows: jax.Array, is_row: jax.Array) -> jax.Array: ...


class Product:
    """One tile of the product with the weights that `group` numbers: one, or a gate's two."""

    def __init__(self, plan: Plan, refs: Inputs, group: Sequence[int], place: Place) -> None:
        self.plan, self.refs, self.group, self.place = plan, refs, group, place
        self.weights = [refs.weights[index] for index in group]
        self.layer = jnp.clip(refs.layer[0], 0, self.weights[0].layers - 1)
        self.steps = refs.x.factors.shape[0]
        self.splits = -(-self.steps // plan.part_steps)

    # These are worked out where they are used. Held from the program's start, they would spill some kernels.
    @property
    def down(self) -> Tokens:
        return self.place.tokens(0)

    @property
    def across(self) -> Tokens:
        return self.place.tokens(1)

    def _zeros(self) -> jax.Array:
        return jnp.zeros((self.plan.tile.rows, self.plan.tile.tokens), jnp.float32)

    def _step_product(self, bank: QuantArray, matrix: jax.Array, step: jax.Array) -> jax.Array:
        refs, interpret = self.refs, self.plan.tuning.interpret
        entries = zip(bank.planes, plane_entries(bank.format, step), strict=True)
        planes = [self.place.words(plane, matrix, at) for plane, at in entries]
        pieces = unpack.weights(bank.format, planes, refs.grids, step, refs.counter, interpret=interpret)
        width, products = STEP // len(pieces), []
        for number, weights in enumerate(pieces):
            index = self.down.sources, step * STEP + number * width + iota((1, width), 1)
            inputs = load(refs.x.values[operand_type(bank)], index, self.down.is_live)
            # GeForce cards sum in f16 at twice the rate. Its error is about that of rounding quantized weights to f16.
            products.append(dot(weights, inputs.T, interpret=interpret, half_sums=bank.format.quantized))
        return reduce(jnp.add, products)

    def _part(self, bank: QuantArray, matrix: jax.Array, number: jax.Array) -> jax.Array:
        """One part of the sums, as float32 [rows, tokens]."""
        steps, size, tokens = self.steps, self.plan.part_steps, self.across
        first, end = (0, steps) if size == steps else (number * size, jnp.minimum((number + 1) * size, steps))

        def factors_at(step: jax.Array | int) -> jax.Array:
            return load(self.refs.x.factors, (jnp.minimum(step, steps - 1), tokens.sources), tokens.is_live)

        def add_step(step: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            total, factors = carry
            factors, following = (factors_at(step), None) if factors is None else (factors, factors_at(step + 1))
            product = self._step_product(bank, matrix, step)
            return add_scaled(total, product, factors, interpret=self.plan.tuning.interpret), following

        # Triton prefetches only what the tensor cores read, and a decode step is too short to hide this load.
        factors = factors_at(first) if self.plan.is_decode else None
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
        rows, tokens = self.place.row + iota(sums[0].shape, 0), self.across
        is_row = rows < output.shape[1]
        result, *up = (
            total if weight.bias is None else total + self.place.bias(weight.bias, self.layer, rows, is_row)
            for total, weight in zip(sums, self.weights, strict=True)
        )
        if up:
            result = gated(self.plan.gate, result, *up, interpret=self.plan.tuning.interpret)
        if self.refs.residual is not None:
            result += load(self.refs.residual, (tokens.targets, rows), is_row & tokens.is_live)
        if isinstance(output, Operand):
            output.write(result.T, self.down.targets, lax.div(self.place.row, STEP), self.down.is_live)
        else:
            store(output, (tokens.targets, rows), result, is_row & tokens.is_live)

    def run(self, output: Any, split: Split | None, row_tile: jax.Array, tile: jax.Array, part: jax.Array) -> None:
        """Writes to float32 [T, N] or an `Operand`. The numbers are this program's among those that share `split`."""
        if split is None:
            return self._finish([self._from_own_bank(index, self._all_parts) for index in self.group], output)
        own_part, programs = partial(self._part, number=lax.rem(part, self.splits)), split.parts.shape[0]
        own = lax.switch(lax.div(part, self.splits), [partial(self._from_own_bank, i, own_part) for i in self.group])
        index, is_live = (self.across.places, row_tile * self.plan.tile.rows + iota(own.shape, 0)), self.across.is_live
        store(split.parts, (part, *index), own, is_live)

        @pl.when(is_last_to_arrive(split.arrivals, tile, programs, interpret=self.plan.tuning.interpret))
        def _() -> None:
            every = [reload(split.parts, (number, *index), is_live) for number in range(programs)]
            sums = [reduce(jnp.add, every[i : i + self.splits]) for i in range(0, programs, self.splits)]
            self._finish(sums, output)
