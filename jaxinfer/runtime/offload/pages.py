"""One pool of page ids over two memories. The scheduler owns the ids; this decides where each page's bytes are."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxinfer.backends.storage import host_zeros
from jaxinfer.cache.pool import PagePool, State, Unit, abstract_state
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.errors import CapacityError
from jaxinfer.planner.footprint import STREAM_PAGES
from jaxinfer.runtime.offload.bus import Bus
from jaxinfer.runtime.programs import READ, WRITE, Programs

ABSENT = -1
Page = list[np.ndarray]  # its part of each plane, [C, H, ...]


class TieredPages:
    """A page is in one frame of the device's pool, in one frame of the host's, or nowhere if it was never written."""

    def __init__(self, programs: Programs, bus: Bus) -> None:
        config, sizes = programs.config, programs.sizes
        self.programs, self.sizes, self.bus = programs, sizes, bus
        self.window = max(geometry.window or config.context for geometry in config.pools)  # the widest
        # The host only reads its pages, so it has no use for tails; the kernels expect one.
        shapes = abstract_state(config, sizes.format, max(1, sizes.host_pages), 1, 1 if sizes.window else None)
        self.host = jax.tree.map(host_zeros, shapes.replace(rows=()))
        # By page id. The extra entry is the one that a table's ABSENT finds.
        self.device_frame = np.full(sizes.pages + 1, ABSENT, np.int32)
        self.host_frame = np.full(sizes.pages + 1, ABSENT, np.int32)
        self._free_on_device = list(range(sizes.device_pages))[::-1]
        self._free_on_host = list(range(sizes.host_pages))[::-1]
        self._last_use = np.zeros(sizes.pages, np.int64)
        self._clock = 0
        self.reader: jax.Array | None = None  # the latest result that is computed from the host's frames in place

    def place(self, state: State, table: np.ndarray, past: np.ndarray, ends: np.ndarray) -> State:
        """Gives the device the newest pages of each sequence, for a step that takes it from `past` [S] to `ends` [S].

        Which pages those are depends on the sequence's own length alone.
        """
        format, columns = self.sizes.format, np.arange(table.shape[1])
        pages_for = np.vectorize(format.pages_for)
        last = np.where(ends > past, pages_for(ends), 0)[:, None]
        if self.sizes.pages_stay_on_host:
            first = np.where(past < PAGE_TOKENS, 0, format.sink_pages + past // PAGE_TOKENS)[:, None]
        else:
            first = last - self.sizes.device_pages
        resident = (columns >= first) & (columns < last)
        written = columns < np.where(past > 0, pages_for(past), 0)[:, None]
        return self.fetch(state, np.unique(table[resident]), blank=table[resident & ~written])

    def fetch(self, state: State, pages: np.ndarray, blank: np.ndarray) -> State:
        """Brings distinct `pages` to the device. What those in `blank` held before is not worth moving."""
        if len(pages) > self.sizes.device_pages:
            raise CapacityError(f"one step needs {len(pages)} pages on the device, which has {self.sizes.device_pages}")
        self._clock += 1
        self._last_use[pages] = self._clock
        missing = pages[self.device_frame[pages] == ABSENT]
        others = np.flatnonzero((self.device_frame[:-1] != ABSENT) & (self._last_use < self._clock))
        victims = others[np.argsort(-self._last_use[others], kind="stable")].tolist()
        while self.sizes.pages_stay_on_host and victims:
            self._evict(state, victims.pop())
        for page, is_blank in zip(missing, np.isin(missing, blank), strict=True):
            # The page leaves the host first: when both pools are full, its frame is the one that the victim gets.
            contents = None if is_blank or self.host_frame[page] == ABSENT else self.read(state, page)
            if self.host_frame[page] != ABSENT:
                self._free_on_host.append(self.host_frame[page])
                self.host_frame[page] = ABSENT
            if not self._free_on_device:
                self._evict(state, victims.pop())
            self.device_frame[page] = self._free_on_device.pop()
            if contents is not None:
                state = self.write(state, page, contents)
        return state

    def read(self, state: State, page: int) -> Page:
        """A copy of a page, from wherever it is."""
        if self.device_frame[page] != ABSENT:
            contents = self.programs[READ[Unit.PAGE],](state, self.device_frame[page])
            return [np.asarray(part) for part in self.bus.to_host(contents)]
        return [np.array(plane[self.host_frame[page]]) for plane in self.host.planes()]

    def write(self, state: State, page: int, contents: Page) -> State:
        """Sets a page wherever it is. One that is nowhere yet goes to the host while that has room."""
        if self.device_frame[page] == self.host_frame[page] == ABSENT:
            frames, free = (self.host_frame, self._free_on_host)
            if not free:
                frames, free = self.device_frame, self._free_on_device
            frames[page] = free.pop()
        if self.device_frame[page] != ABSENT:
            return self.programs[WRITE[Unit.PAGE],](state, self.device_frame[page], self.bus.to_device(contents))
        jax.block_until_ready(self.reader)
        for plane, part in zip(self.host.planes(), contents, strict=True):
            plane[self.host_frame[page]] = part
        return state

    def host_table(self, batch: RaggedBatch) -> np.ndarray:
        """The host's frames [S, M] that this step's queries can see."""
        sink_pages, past = self.sizes.format.sink_pages, np.asarray(batch.past)[:, None]
        page = np.maximum(np.arange(batch.pages.shape[1]) - sink_pages, 0)  # the sinks belong to the first page
        seen = (np.diff(batch.starts) > 0)[:, None] & (page < past // PAGE_TOKENS)
        seen &= page >= (past - self.window + 1) // PAGE_TOKENS
        return np.where(seen, self.host_frame[batch.pages], ABSENT)

    def blocks(self, table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Cuts a host table into blocks of one size: each one's frames, and a table that points into the block."""
        size = min(STREAM_PAGES, self.sizes.host_pages)
        frames, first_seen = np.unique(table[table != ABSENT], return_index=True)
        frames = frames[np.argsort(first_seen)]  # in the order of positions, so that sums do not depend on frames
        for start in range(0, len(frames), size):
            members = frames[start : start + size]
            index = np.full(self.sizes.host_pages + 1, ABSENT, np.int32)
            index[members] = np.arange(len(members))
            yield np.pad(members, (0, size - len(members)), mode="edge"), index[table]

    def gather(self, frames: np.ndarray, pool_number: int, slot: int) -> PagePool:
        """One slot of some host frames, as a pool with that one slot."""
        pool = self.host.pools[pool_number]
        planes = {name: plane[frames, slot][:, None] for name, plane in pool.page_planes().items()}
        return jax.tree.map(lambda plane: plane[:1, :1], pool).replace(**planes)

    def _evict(self, state: State, page: int) -> None:
        contents = self.read(state, page)
        self._free_on_device.append(int(self.device_frame[page]))
        self.device_frame[page], self.host_frame[page] = ABSENT, self._free_on_host.pop()
        self.write(state, page, contents)
