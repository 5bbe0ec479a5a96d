"""The decoder driven layer by layer, so that each part runs where its weights or pages are."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.reference.rowwise import turned
from jaxinfer.cache.pool import PagePool, State
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import Routing
from jaxinfer.layer_spec import Part, RowGeometry
from jaxinfer.models.block import Block, run_layer
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.executor import (
    Angles,
    Attending,
    Executor,
    KeysAndValues,
    Rotation,
    Weights,
    read_tails,
    write_tails,
)
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.planner.footprint import HOST_TOKENS
from jaxinfer.quant.array import StackedWeight
from jaxinfer.runtime.offload.bus import Bus, wait_for_room
from jaxinfer.runtime.offload.pages import ABSENT, TieredPages
from jaxinfer.runtime.offload.weights import SplitModel

Partial = tuple[jax.Array, jax.Array]  # attention over some pages: the result [T, H, D] and its log softmax sum [T, H]

embed = jax.jit(Decoder.embed)
layer_inputs = jax.jit(Decoder.layer_inputs)
end_pass = jax.jit(Decoder.end_pass)
angles_at = jax.jit(Rotation.angles, static_argnums=(0, 2))


@partial(jax.jit, static_argnums=0)
def run_at_positions(change: Callable[..., jax.Array], x: jax.Array, batch: RaggedBatch) -> jax.Array:
    return change(x, batch)


@partial(jax.jit, static_argnums=(0, 1))
def run_stage(method: Callable[..., Any], part: Part, weights: Weights, *inputs: Any) -> Any:
    return method(part, weights, *inputs)


@partial(jax.jit, static_argnums=(0, 1), donate_argnames="rows")
def run_recurrence(method: Callable[..., Any], part: Part, weights: Weights, rows: jax.Array, *inputs: Any) -> Any:
    return method(part, weights, rows, *inputs)


@partial(jax.jit, donate_argnames="state")
def run_resident(
    model: Decoder, x: jax.Array, state: State, batch: RaggedBatch, layer_rows: jax.Array | None
) -> tuple[jax.Array, State]:
    passes, state = model.run_passes(x, state, batch, layer_rows)
    return passes[-1], state


@partial(jax.jit, static_argnames=("how", "backend"), donate_argnames=("q", "pool"))
def attend(
    q: jax.Array,
    new: KeysAndValues,
    angles: Angles | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: jax.Array,
    how: Attending,
    backend: Backend,
) -> tuple[jax.Array, Partial, PagePool]:
    """Attention over the device's pages. It returns the queries as RoPE turned them, for the host's pages."""
    if angles is not None:
        q, new = turned(backend.kernels.rope, q, new, angles, batch.count)
    out, log_total, pool = partial_attention(q, new, pool, batch, slot, how.geometry.window, backend, scale=how.scale)
    return q, (out, log_total), pool


@partial(jax.jit, static_argnames=("how", "backend"))
def attend_to_older(
    q: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array, how: Attending, backend: Backend
) -> Partial:
    return partial_attention(q, None, pool, batch, slot, how.geometry.window, backend, scale=how.scale)[:2]


@partial(jax.jit, donate_argnames="own")
def merge(own: Partial, other: Partial) -> Partial:
    """`own` includes each query's own position, so its sum is never empty."""
    log_total = jnp.logaddexp(own[1], other[1])
    first, second = (out * jnp.exp(log - log_total)[..., None] for out, log in (own, other))
    return first + second, log_total


def forward(
    model: SplitModel,
    pages: TieredPages,
    bus: Bus,
    tokens: np.ndarray,
    layer_rows: np.ndarray | None,
    state: State,
    batch: RaggedBatch,
    located: RaggedBatch,
) -> tuple[jax.Array, State]:
    """`Decoder.forward` on NumPy arrays. The tables in `batch` hold page ids, and in `located` the device's frames."""
    count, resident = np.int32(int(batch.starts[-1])), model.resident
    on_device, layer_rows = bus.to_device((located, layer_rows))
    if model.embedding is None:
        x = embed(resident, bus.to_device(tokens), count)
    else:
        x = bus.to_device(embed(model.embedding, tokens, count))
    host_table = pages.host_table(batch)
    if not model.layers and model.suits_compiled_step(int(count)) and (host_table == ABSENT).all():
        return run_resident(resident, x, state, on_device, layer_rows)
    run = _TieredExecutor(
        model, pages, bus, state, on_device, batch.through(None).replace(pages=host_table), len(tokens)
    )
    if batch.adapters is not None:
        run.chosen[:count] = np.repeat(batch.adapters, np.diff(batch.starts))
    if layer_rows is not None:
        run.layer_inputs = layer_inputs(resident, x, layer_rows, count)
    for loop in range(resident.config.num_loops):
        run.start_pass(loop)
        for layer in range(resident.config.layers):
            x = run.layer(layer, x)
        x = end_pass(resident, bus.bring(x, bus.device), np.int32(loop), count)
    return x, run.state


class _TieredExecutor(Executor):
    """Calls are only queued, so the device and the host work at once wherever the data allows."""

    read_tails, write_tails = (staticmethod(jax.jit(move, donate_argnums=0)) for move in (read_tails, write_tails))

    def __init__(
        self,
        model: SplitModel,
        pages: TieredPages,
        bus: Bus,
        state: State,
        on_device: RaggedBatch,
        on_host: RaggedBatch,
        tokens: int,
    ) -> None:
        self.model, self.pages, self.bus = model, pages, bus
        self.count = np.int32(int(on_host.starts[-1]))
        super().__init__(model.resident.config, bus.backend, tokens, state, on_device)
        self.chosen = np.zeros(tokens, np.int32)  # each token's adapter, where either side can read it
        self.layers_in_flight: deque[jax.Array] = deque()
        self.blocks_in_flight: deque[jax.Array] = deque()
        self.blocks: list[tuple[np.ndarray, RaggedBatch]] = []
        self.in_place: tuple[tuple[PagePool, ...], RaggedBatch] | None = None
        spilled = (on_host.pages != ABSENT).any(1)
        if np.diff(on_host.starts)[spilled].max(initial=0) > HOST_TOKENS:
            no_tails = on_device.through(None).replace(tails=bus.to_device(np.zeros_like(on_host.tails)))
            for frames, table in pages.blocks(np.asarray(on_host.pages)):
                self.blocks.append((frames, no_tails.replace(pages=bus.to_device(table))))
        elif spilled.any():
            parts = pages.host.pools, on_host.replace(tails=np.zeros_like(on_host.tails))
            self.in_place = jax.device_put(parts, bus.host, may_alias=True)

    def layer(self, number: int, x: jax.Array) -> jax.Array:
        """A long step streams the layer's host weights to the device, and a short one computes them where they lie."""
        bind = partial(Block.bind, layer=number, count=self.count, chosen=self.chosen)
        parts, hosted = bind(self.model.resident.block), self.model.layers.get(number)
        streams = self.count > HOST_TOKENS
        if hosted and streams:
            wait_for_room(self.layers_in_flight)
            parts |= bind(self.bus.to_device(hosted.for_device))
        elif hosted:
            parts |= bind(hosted.for_host)
        x = run_layer([parts[position] for position in sorted(parts)], x, self)
        if hosted and streams:
            self.layers_in_flight.append(x)
        return x

    def prepare_attention(self, how: Attending) -> None:
        if how.rope not in self.angles:
            self.angles[how.rope] = angles_at(how.rope, self.batch, self.tokens)

    def compute(self, stage: Any, weights: Weights, *inputs: Any) -> Any:
        (device,) = jax.tree.leaves(weights.roles)[0].devices()
        return run_stage(stage.__func__, stage.__self__, weights, *(self.bus.bring(x, device) for x in inputs))

    def mix_on_host(self, shelf: int, layer: jax.Array, x: jax.Array, routing: Routing) -> jax.Array:
        assert self.model.experts is not None
        return self.model.experts.mix(int(layer), x, routing, self.count)

    def at_positions(self, change: Callable[[jax.Array, RaggedBatch], jax.Array], x: jax.Array) -> jax.Array:
        return run_at_positions(change, self.bus.bring(x, self.bus.device), self.batch)

    def recur(self, stage: Any, weights: Weights, geometry: RowGeometry, slot: jax.Array, *inputs: Any) -> Any:
        """The rows stay on the device. Of a host layer, the few vectors that this needs go there."""
        bus = self.bus
        vectors = {role: weight for role, weight in weights.roles.items() if not isinstance(weight, StackedWeight)}
        vectors, inputs = jax.tree.map(lambda array: bus.bring(array, bus.device), (vectors, inputs))
        compiled = partial(run_recurrence, stage.__func__, stage.__self__)
        weights = weights.replace(roles=vectors, backend=bus.backend, adapters={})
        return super().recur(compiled, weights, geometry, slot, *inputs)

    def attend(self, how: Attending, q: jax.Array, new: KeysAndValues, slot: jax.Array, feeds: Any) -> Partial:
        bus, number = self.bus, self.pool_number(how.geometry)
        slot, pool = self._first_slots[how.geometry] + slot, self.state.pools[number]
        q, k, v = (bus.bring(heads, bus.device) for heads in (q, *new))
        batch = self.batch.through(how.geometry.window)
        q, result, pool = attend(q, (k, v), self.angles[how.rope], pool, batch, slot, how, bus.backend)
        self.state = self.state.with_pool(number, pool)
        if number in self.state.window_pools:  # none of their pages is on the host
            return result
        if self.in_place is not None:
            pools, batch = self.in_place
            older = attend_to_older(bus.to_host(q), pools[number], batch, slot, how, bus.host_backend)
            self.pages.reader = older[1]
            result = merge(result, bus.to_device(older))
        for frames, batch in self.blocks:
            block = self.pages.gather(frames, number, int(slot))
            wait_for_room(self.blocks_in_flight)
            older = attend_to_older(q, bus.to_device(block), batch, np.int32(0), how, bus.backend)
            self.blocks_in_flight.append(older[1])
            result = merge(result, older)
        return result
