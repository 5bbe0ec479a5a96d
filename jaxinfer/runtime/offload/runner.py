"""The runner for plans that keep the embedding, pages, experts or layers on the host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.storage import default_device
from jaxinfer.cache.pool import Unit
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.loaders.layer_table import open_layer_table
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.lora.served import NO_ADAPTERS, ServedAdapters
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.runtime.compile_cache import persistent_cache
from jaxinfer.runtime.offload.bus import Bus
from jaxinfer.runtime.offload.forward import forward
from jaxinfer.runtime.offload.pages import Page, TieredPages
from jaxinfer.runtime.offload.weights import host_tensors, load_split
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Span


class OffloadRunner(Runner):
    """A step that needs nothing from the host but its experts' results runs the same programs as in `Runner`."""

    def __init__(
        self,
        checkpoint: StreamingCheckpoint,
        backend: Backend,
        plan: Plan,
        progress: bool | None = None,
        device: Any = None,
        adapters: ServedAdapters = NO_ADAPTERS,
    ) -> None:
        sizes = plan.sizes
        self.bus = Bus(device or default_device(backend), backend)
        self.split = load_split(
            checkpoint, host_tensors(checkpoint.tensors, sizes), self.bus, progress, sizes.host_experts, adapters
        )
        resident = self.split.resident
        super().__init__(Programs(resident, sizes, self.bus.device), resident, open_layer_table(checkpoint))
        self.pages = TieredPages(self.programs, self.bus)
        self._shapes_seen: set[tuple[int, bool]] = set()
        self._unsettled = False

    def run_forward(self, tokens: np.ndarray, batch: RaggedBatch) -> jax.Array:
        batch = jax.tree.map(np.asarray, batch)
        end = int((batch.past + np.diff(batch.starts)).max())
        if self._is_one_program(end, int(batch.starts[-1])):
            return super().run_forward(tokens, batch)
        length = len(tokens)
        if batch.starts[-1] == 1:  # padding would cross the bus at every slot
            tokens, batch = tokens[:1], jax.tree.map(lambda field: field[:1], batch).replace(starts=batch.starts[:2])
        shape = len(tokens), self._outgrows_device(end)
        with nullcontext() if shape in self._shapes_seen else persistent_cache():
            self._shapes_seen.add(shape)
            on_device, rows = self.locate(batch, 1), self.layer_rows(tokens, batch)
            hidden, self.state = forward(self.split, self.pages, self.bus, tokens, rows, self.state, batch, on_device)
            return hidden if len(hidden) == length else jnp.pad(hidden, ((0, length - len(hidden)), (0, 0)))

    def locate(self, batch: RaggedBatch, steps: int) -> RaggedBatch:
        table, past = np.asarray(batch.pages), np.asarray(batch.past)
        with self._moving_pages():
            self.state = self.pages.place(self.state, table, past, past + np.diff(batch.starts) * steps)
        return batch.replace(pages=self.pages.device_frame[table])

    def can_decode(self, spans: list[Span], steps: int) -> bool:
        return self._is_one_program(max(span.past for span in spans) + steps, len(spans))

    def read(self, unit: Unit, place: int) -> Page:
        return self.pages.read(self.state, place) if unit is Unit.PAGE else super().read(unit, place)

    def write(self, unit: Unit, place: int, contents: Page) -> None:
        if unit is not Unit.PAGE:  # it is always on the device
            return super().write(unit, place, contents)
        with self._moving_pages():
            self.state = self.pages.write(self.state, place, contents)

    def recover(self) -> bool:
        if super().recover() and not self._unsettled:
            return True
        self.pages, self._unsettled = TieredPages(self.programs, self.bus), False
        return False

    def close(self) -> None:
        if self.split.experts:
            self.split.experts.shelf.close()
        del self.split, self.pages  # first, so that the collection at the end of `Runner.close` frees them too
        super().close()

    def _is_one_program(self, end: int, tokens: int) -> bool:
        needs_python = self.sizes.always_uses_host or self._outgrows_device(end)
        return not needs_python and self.split.suits_compiled_step(tokens)

    def _outgrows_device(self, end: int) -> bool:
        return self.sizes.format.pages_for(end) > self.sizes.device_pages

    @contextmanager
    def _moving_pages(self) -> Iterator[None]:
        """An exception in here may leave a page between two frames, so `recover` then starts afresh."""
        self._unsettled = True
        yield
        self._unsettled = False
