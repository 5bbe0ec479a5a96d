"""The decoder driven slot by slot, so that each part of a step runs where its weights or pages are."""

from collections import deque
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.quant.array import QuantArray
from jaxinfer.runtime.offload.bus import Bus
from jaxinfer.runtime.offload.pages import ABSENT, TieredPages
from jaxinfer.runtime.offload.weights import SplitModel

# Up to this many tokens, the host's arithmetic costs less than moving its weights or pages would.
HOST_TOKENS = 16
Partial = tuple[jax.Array, jax.Array]  # attention over some pages: the result [T, H, D] and its log softmax sum [T, H]

embed = jax.jit(Decoder.embed)
project = jax.jit(Block.project)
attend = jax.jit(Block.attend, donate_argnames="pool")
finish = jax.jit(Block.finish)
end_pass = jax.jit(Decoder.end_pass)
angles_at = jax.jit(Decoder.angles)


@partial(jax.jit, static_argnames="backend")
def look_up(tokens: jax.Array, table: QuantArray, count: jax.Array, backend: Backend) -> jax.Array:
    return backend.kernels.embed(tokens, table, count)


@partial(jax.jit, donate_argnames="pool")
def run_resident(model: Decoder, x: jax.Array, pool: PagePool, batch: RaggedBatch) -> tuple[jax.Array, PagePool]:
    passes, pool = model.run_passes(x, pool, batch)
    return passes[-1], pool


@partial(jax.jit, static_argnames=("window", "backend"))
def attend_to_older(
    q: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array, window: int | None, backend: Backend
) -> Partial:
    return partial_attention(q, None, pool, batch, slot, window, backend)[:2]


@partial(jax.jit, donate_argnames="own")
def merge(own: Partial, other: Partial) -> Partial:
    """`own` includes each query's own position, so its sum is never empty."""
    log_total = jnp.logaddexp(own[1], other[1])
    first, second = (out * jnp.exp(log - log_total)[..., None] for out, log in (own, other))
    return first + second, log_total


def positions(batch: RaggedBatch, tokens: int) -> np.ndarray:
    shift = np.repeat(batch.past - batch.starts[:-1], np.diff(batch.starts))
    return np.arange(tokens, dtype=np.int32) + np.pad(shift, (0, tokens - len(shift)))


def forward(
    model: SplitModel,
    pages: TieredPages,
    bus: Bus,
    tokens: np.ndarray,
    pool: PagePool,
    batch: RaggedBatch,
    located: RaggedBatch,
) -> tuple[jax.Array, PagePool]:
    """`Decoder.forward` on NumPy arrays. The tables in `batch` hold page ids, and in `located` the device's frames."""
    count, resident = np.int32(batch.starts[-1]), model.resident
    on_device = bus.to_device(located)
    if model.embedding is None:
        x = embed(resident, bus.to_device(tokens), count)
    else:
        x = bus.to_device(look_up(tokens, model.embedding, count, bus.host_backend))
    host_table = pages.host_table(batch)
    if not model.layers and (host_table == ABSENT).all():
        return run_resident(resident, x, pool, on_device)
    step = _Step(model, pages, bus, pool, on_device, batch.replace(pages=host_table), len(tokens))
    for index in range(resident.config.num_loops):
        x = end_pass(resident, step.run_pass(x, index), np.int32(index), step.count)
    return x, step.pool


class _Step:
    """Calls are only queued, so the device and the host work at once wherever the data allows."""

    def __init__(
        self,
        model: SplitModel,
        pages: TieredPages,
        bus: Bus,
        pool: PagePool,
        on_device: RaggedBatch,
        on_host: RaggedBatch,
        tokens: int,
    ) -> None:
        self.model, self.pages, self.bus, self.pool, self.batch = model, pages, bus, pool, on_device
        self.config = model.resident.config
        self.count = np.int32(on_host.starts[-1])
        self.angles = angles_at(model.resident, bus.to_device(positions(on_host, tokens)))
        self.streams_layers = self.count > HOST_TOKENS
        if model.layers and not self.streams_layers:
            self.host_angles = bus.to_host(self.angles)
        self.layers_in_flight: deque[jax.Array] = deque()
        self.blocks_in_flight: deque[jax.Array] = deque()
        self.blocks: list[tuple[np.ndarray, RaggedBatch]] = []
        self.in_place: tuple[PagePool, RaggedBatch] | None = None
        spilled = (on_host.pages != ABSENT).any(1)
        if np.diff(on_host.starts)[spilled].max(initial=0) > HOST_TOKENS:
            no_tails = on_device.replace(tails=bus.to_device(np.zeros_like(on_host.tails)))
            for frames, table in pages.blocks(np.asarray(on_host.pages)):
                self.blocks.append((frames, no_tails.replace(pages=bus.to_device(table))))
        elif spilled.any():
            parts = pages.host, on_host.replace(tails=np.zeros_like(on_host.tails))
            self.in_place = jax.device_put(parts, bus.host, may_alias=True)

    def run_pass(self, x: jax.Array, index: int) -> jax.Array:
        first_slot, hosted = index * self.config.layers, self.model.layers
        if self.streams_layers:
            for slot, layer in enumerate(hosted, first_slot):
                _wait_for_room(self.layers_in_flight)
                x = self._layer_on_device(self.bus.to_device(layer.for_device), 0, x, slot)
                self.layers_in_flight.append(x)
        elif hosted:
            x = self.bus.to_host(x)
            for slot, layer in enumerate(hosted, first_slot):
                x = self._layer_on_host(layer.for_host, x, slot)
            x = self.bus.to_device(x)
        for number in range(len(hosted), self.config.layers):
            x = self._layer_on_device(self.model.resident.block, number - len(hosted), x, first_slot + number)
        return x

    def _layer_on_device(self, block: Block, layer: int, x: jax.Array, slot: int) -> jax.Array:
        q, k, v = project(block, x, self.angles, np.int32(layer), self.count)
        return finish(block, x, self._attention(q, k, v, slot), np.int32(layer), self.count)

    def _layer_on_host(self, block: Block, x: jax.Array, slot: int) -> jax.Array:
        q, k, v = self.bus.to_device(project(block, x, self.host_angles, np.int32(0), self.count))
        return finish(block, x, self.bus.to_host(self._attention(q, k, v, slot)), np.int32(0), self.count)

    def _attention(self, q: jax.Array, k: jax.Array, v: jax.Array, slot: int) -> jax.Array:
        bus, window = self.bus, self.config.sliding_window
        out, log_total, self.pool = attend(self.model.resident.block, q, k, v, self.pool, self.batch, np.int32(slot))
        result = out, log_total
        if self.in_place is not None:
            older = attend_to_older(bus.to_host(q), *self.in_place, np.int32(slot), window, bus.host_backend)
            self.pages.reader = older[1]
            result = merge(result, bus.to_device(older))
        for frames, batch in self.blocks:
            block = self.pages.gather(frames, slot)
            _wait_for_room(self.blocks_in_flight)
            older = attend_to_older(q, bus.to_device(block), batch, np.int32(0), window, bus.backend)
            self.blocks_in_flight.append(older[1])
            result = merge(result, older)
        return result[0]


def _wait_for_room(in_flight: deque[jax.Array]) -> None:
    """The plan has room for two streamed pieces: one that is being used and one that is arriving."""
    while len(in_flight) > 1:
        in_flight.popleft().block_until_ready()
