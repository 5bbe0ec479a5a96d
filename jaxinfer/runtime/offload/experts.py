"""Experts that the plan keeps in RAM. They are there once, in the layout of the CPU's kernels."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.storage import MAX_READERS
from jaxinfer.cpu import host_experts
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.loaders.assemble import load_weight
from jaxinfer.loaders.checkpoint import Checkpoint
from jaxinfer.models.parts.experts import EXPERT_ROLES, Experts
from jaxinfer.planner.footprint import experts_per_piece, is_worth_streaming, streams_experts
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.relayout import relaid
from jaxinfer.runtime.offload.bus import Bus, wait_for_room

_visit_host = jax.jit(host_experts.mix, static_argnums=0)


@partial(jax.jit, static_argnames=("gate", "backend"))
def _mix(x: jax.Array, routing: Routing, weights: ExpertWeights, count: int, gate: Gate, backend: Backend) -> jax.Array:
    return backend.kernels.experts(x, routing, weights, jnp.int32(0), count, gate)


@partial(jax.jit, static_argnames=("gate", "backend"), donate_argnames="total")
def add_piece(
    total: jax.Array,
    x: jax.Array,
    routing: Routing,
    piece: ExpertWeights,
    first: int,
    count: int,
    gate: Gate,
    backend: Backend,
) -> jax.Array:
    """Adds the output of some experts that have just arrived on the device, of which `first` is the first's number."""
    if backend.kernels.layout == "gpu":
        piece = ExpertWeights(*(weight.replace(banks=(relaid(weight.banks[0]),)) for weight in piece))
    return total + _mix(x, routing._replace(chosen=routing.chosen - first), piece, count, gate, backend)


def _some_experts(weight: StackedWeight, first: int, count: int, experts: int) -> StackedWeight:
    """A view, not a copy."""
    (bank,), each = weight.banks, weight.rows // experts
    start, end = first * each, (first + count) * each
    planes = tuple(np.asarray(plane)[:, start // bank.tile_rows : end // bank.tile_rows] for plane in bank.planes)
    bias = None if weight.bias is None else np.asarray(weight.bias)[:, start:end]
    return weight.replace(banks=(bank.replace(planes=planes, rows=end - start),), bias=bias)


class HostExperts:
    """Those of a model's first layers."""

    def __init__(self, part: Experts, bus: Bus) -> None:
        self.part, self.bus = part, bus
        self.shelf = host_experts.Shelf()
        self.layers: list[ExpertWeights] = []
        self._is_callable = bus.host_backend.name == "cpu" and bus.device.platform in host_experts.PLATFORMS
        # Without the CPU's kernels the experts lie in a layout that a card cannot turn into its own.
        is_readable = bus.backend.kernels.layout != "gpu" or bus.host_backend.kernels.layout == "cpu"
        self._can_stream = streams_experts(bus.backend) and is_readable
        self._in_flight: deque[jax.Array] = deque()

    def load(self, checkpoint: Checkpoint, layers: int, progress: bool | None) -> None:
        backend = self.bus.host_backend

        def load_layer(layer: int) -> ExpertWeights:
            stems = (f"blk.{layer}.{role}" for role in EXPERT_ROLES)
            return ExpertWeights(*(load_weight(checkpoint, stem, backend, self.bus.host) for stem in stems))

        hidden = None if progress is None else not progress
        with ThreadPoolExecutor(MAX_READERS) as readers:
            loaded = readers.map(load_layer, range(layers))
            self.layers = list(tqdm(loaded, "Loading experts", layers, leave=False, disable=hidden))
        if self._is_callable:
            self.shelf.fill(self.layers, self.part.gate, backend.threads)

    def streams(self, tokens: int) -> bool:
        return self._can_stream and is_worth_streaming(self.part, tokens)

    def suits_compiled_step(self, tokens: int) -> bool:
        return self._is_callable and not self.streams(tokens)

    def mix(self, layer: int, x: jax.Array, routing: Routing, count: np.int32) -> jax.Array:
        """For a step that Python drives. The arrays may be on either side."""
        bus, gate = self.bus, self.part.gate
        on_host = not self.streams(int(count)) and not self._is_callable
        x, routing = jax.tree.map(lambda array: bus.bring(array, bus.host if on_host else bus.device), (x, routing))
        if on_host:
            return _mix(x, routing, self.layers[layer], count, gate, bus.host_backend)
        if self.suits_compiled_step(int(count)):
            return _visit_host(self.shelf.number, np.int32(layer), x, routing, count)
        total = jnp.zeros_like(x)
        for first, piece in self._pieces(self.layers[layer]):
            wait_for_room(self._in_flight)
            total = add_piece(total, x, routing, bus.to_device(piece), np.int32(first), count, gate, bus.backend)
            self._in_flight.append(total[0, 0])  # `total` itself is donated
        return total

    def _pieces(self, weights: ExpertWeights) -> Iterator[tuple[int, ExpertWeights]]:
        experts = weights.experts
        size = experts_per_piece(experts, sum(leaf.nbytes for leaf in jax.tree.leaves(weights)))
        for first in range(0, experts, size):
            yield first, ExpertWeights(*(_some_experts(weight, first, size, experts) for weight in weights))
