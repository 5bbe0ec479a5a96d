"""A model's layers: their stacked weights, the one place where a layer is composed, and the scan over them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import lax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import ModelConfig
from jaxinfer.formulas import LowRank
from jaxinfer.layer_spec import LayerSpec, Part
from jaxinfer.models.executor import Carried, Executor, Stack, Weights

Place = tuple[int, int]  # a stack's number, and an index into it


class BoundPart(struct.PyTreeNode):
    """A part with what it needs in one layer."""

    part: Part = struct.field(pytree_node=False)
    weights: Weights
    slot: jax.Array  # among its geometry's slots in one pass


def run_layer(parts: Sequence[BoundPart], x: jax.Array, run: Executor) -> jax.Array:
    """The stream [T, D] after a layer's parts."""
    for bound in parts:
        x = bound.part(x, bound.weights, bound.slot, run)
    return x


class Pattern(NamedTuple):
    """`period` layers from `first` on, which come `repeats` times in a row."""

    first: int
    period: int
    repeats: int


def patterns(layers: tuple[LayerSpec, ...]) -> Iterator[Pattern]:
    """Covers the layers from the front, each time with the repetition that reaches furthest."""
    first = 0
    while first < len(layers):
        best = Pattern(first, 1, 1)
        for period in range(1, (len(layers) - first) // 2 + 1):
            end = first + period
            while layers[end : end + period] == layers[first : first + period]:
                end += period
            if end - first > max(period, best.period * best.repeats):
                best = Pattern(first, period, (end - first) // period)
        yield best
        first += best.period * best.repeats


class Block(struct.PyTreeNode):
    """The weights of the layers. Parts that have the same tensors share a stack, and `block.ffn_up` finds a role."""

    stacks: tuple[Stack, ...]
    # [layer][part]. None: this block does not hold that part, as when some layers are kept on the host.
    places: tuple[tuple[Place | None, ...], ...] = struct.field(pytree_node=False)
    config: ModelConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    shares: int = struct.field(pytree_node=False)  # above 1, the weights are one device's share, under `shard_map`
    adapters: tuple[dict[str, LowRank], ...] = ()  # if it has any: for each stack, by role

    def __getattr__(self, role: str) -> Any:
        found = [stack[role] for stack in vars(self).get("stacks", ()) if role in stack]
        if len(found) != 1:
            raise AttributeError(f"{len(found)} of the stacks in `block.stacks` have a weight named {role!r}")
        return found[0]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *{role for stack in self.stacks for role in stack}]

    def bind(self, layer: int, count: Any, chosen: Any = None, differentiable: bool = False) -> dict[int, BoundPart]:
        """The parts of a layer that this block holds, by their position in it, for a step of `count` tokens.

        A block with adapters needs each token's `chosen` one.
        """
        parts, slots, bound = tuple(self.config.layer_specs[layer]), self.config.slots[layer], {}
        for position, place in enumerate(self.places[layer]):
            if place is not None:
                numbers: Any = np.array([place[1], slots[position]], np.int32)
                index, slot = numbers
                stack, adapters = self.stacks[place[0]], self.adapters[place[0]] if self.adapters else {}
                weights = Weights(
                    roles=stack,
                    index=index,
                    count=count,
                    backend=self.backend,
                    shares=self.shares,
                    adapters=adapters,
                    chosen=chosen if adapters else None,
                    differentiable=differentiable,
                )
                bound[position] = BoundPart(parts[position], weights, slot)
        return bound

    def run_pass(self, x: jax.Array, run: Executor, count: jax.Array, layers: int | None = None) -> jax.Array:
        """Every layer once, or the first `layers`.

        A pattern is unrolled and its repeats are scanned, so that each part's sizes are static.
        """
        run.tap(0, x)
        chosen = run.token_adapters() if self.adapters else None
        bind = partial(self.bind, count=count, chosen=chosen, differentiable=run.differentiable)
        for pattern in patterns(self.config.layer_specs[:layers]):
            body = partial(_run_repeat, pattern, run, bind)
            if pattern.repeats == 1:  # outside any loop, so that it can lend its keys to later layers
                x, carried = body(np.int32(0), (x, run.carried))
            else:
                x, carried = lax.fori_loop(np.int32(0), np.int32(pattern.repeats), body, (x, run.carried))
            run.state, run.taps = carried
        return x


def _run_repeat(
    pattern: Pattern, run: Executor, bind: Callable[[int], Any], repeat: Any, carry: tuple[jax.Array, Carried]
) -> tuple[jax.Array, Carried]:
    x, run = carry[0], run.carrying(carry[1])
    period = pattern.period if pattern.repeats > 1 else 0
    for layer in range(pattern.first, pattern.first + pattern.period):
        first, second = (bind(number).values() for number in (layer, layer + period))
        parts = [_in_repeat(repeat, *pair) for pair in zip(first, second, strict=True)]
        x = run.rematerialized(partial(run_layer, parts), x) if run.differentiable else run_layer(parts, x, run)
        x = run.end_layer(layer + repeat * period, x)
    return x, run.carried


def _in_repeat(repeat: jax.Array, first: BoundPart, second: BoundPart) -> BoundPart:
    """A part in any repeat, given it in the first two. If all layers are alike, XLA reduces this to the counter."""
    index = first.weights.index + repeat * (second.weights.index - first.weights.index)
    slot = first.slot + repeat * (second.slot - first.slot)
    return first.replace(weights=first.weights.replace(index=index), slot=slot)
