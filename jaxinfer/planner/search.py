"""The search for the best sizes that fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, CacheFormat
from jaxinfer.planner.budget import GIB, MIB
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.memory_plan import Plan, Sizes
from jaxinfer.planner.options import Machine, Options
from jaxinfer.scheduling.room import Room

AUTO_FORMATS = ("f16", "q8", "q4")
AUTO_CONTEXT = 32_768  # what a smaller step makes room for, when no context was asked for
F16_BATCH, QUANTIZED_BATCH = 32, 16  # each sequence in a quantized cache takes an f16 page too
CHUNK, MIN_CHUNK = 512, 128
# Experts in RAM cross the bus once a step, so a step gives each this many tokens, up to a limit.
TOKENS_PER_EXPERT, MAX_CHUNK = 128, 2048
MIN_LOGIT_ROWS = 8
MIN_IDLE_PAGES = 256
MIN_SNAPSHOTS = 4  # one conversation's: at its question, its latest tool result, its answer and before a draft
SNAPSHOTS_PER_ROW = 2  # more, where memory is left over: each conversation's question and answer
WARM_SNAPSHOT_BYTES = 128 * MIB  # of RAM, that snapshots may take however few sequences run


class Planner:
    def __init__(self, footprint: Footprint, options: Options, machine: Machine) -> None:
        self.footprint, self.options, self.machine = footprint, options, machine
        self.config = config = footprint.config
        self.target = options.context or min(AUTO_CONTEXT, config.context)
        # Spilling from an accelerator is slow, so there a more accurate format has to hold all that may be asked of it.
        self.tokens_for_precision = self.target if machine.on_cpu else options.context or config.context
        self.host_layers = 0 if options.device_layers is None else config.layers - options.device_layers
        self.pages_stay_on_host = options.kv_placement == "host"
        # A CPU's budget is RAM already, so it is passed only for a context that was asked for.
        has_host = machine.host_bytes > 0 and (not machine.on_cpu or options.context is not None)
        self.may_spill = options.kv_placement == "auto" and has_host

    def plan(self) -> Plan | None:
        for sizes in map(self._fill, self._candidates()):
            context = min(self.options.context or self.config.context, sizes.tokens_in(sizes.pages))
            if context >= (self.options.context or 1) and self._host_room(sizes) >= 0:
                return self._described(sizes, context)
        return None

    def _described(self, sizes: Sizes, context: int) -> Plan:
        return Plan(
            kv_cache=sizes.format.name,
            kv_placement=self.options.kv_placement,
            max_context=context,
            device_context=0 if self.pages_stay_on_host else min(context, sizes.tokens_in(sizes.device_pages)),
            max_batch=sizes.rows,
            device_layers=self.config.layers - self.host_layers,
            kv_bytes_per_token=self.footprint.page_bytes(sizes.format) // PAGE_TOKENS,
            memory=self.machine.device_bytes,
            device=self.footprint.device(sizes),
            host=self.footprint.host(sizes),
            sizes=replace(sizes, table_pages=sizes.format.pages_for(context), idle_pages=self._idle_cap(sizes)),
            devices=self.machine.devices,
            replicas=self.machine.replicas,
            state_bytes=self.footprint.snapshot_bytes(sizes),
            snapshots=sizes.snapshots,
            left_in_file=self.footprint.left_in_file,
            host_expert_layers=sizes.host_experts,
            lora_bytes=self.footprint.adapters,
        )

    def _candidates(self) -> Iterator[Sizes]:
        """Cache formats, places for the embedding and shapes of step, the best first. Pools are still to be sized."""
        names = AUTO_FORMATS if self.options.kv_cache == "auto" else (self.options.kv_cache,)
        formats = [CACHE_FORMATS[name] for name in names]
        places = (False, True) if self.footprint.can_move_embedding else (False,)
        for host_experts, format, host_embedding in product(self._expert_choices(), formats, places):
            shapes = self._shapes(format, host_embedding, host_experts)
            if format == formats[-1]:
                yield from (sizes for sizes in shapes if self._holds(sizes, self.target))
                continue
            # Every series of shapes ends in the same one, so max_batch has no say in the format. But with experts in
            # RAM a smaller step is far slower, which no precision is worth.
            tried = islice(shapes, 1 if host_experts > self.host_layers else None)
            yield from (sizes for sizes in tried if self._holds(sizes, self.tokens_for_precision))
        # The target does not fit. The step may take half of what the weights leave, and pages get the rest.
        for host_experts, host_embedding in product(reversed(self._expert_choices()), reversed(places)):
            shapes = map(self._within_ram, self._shapes(formats[-1], host_embedding, host_experts))
            rooms = {sizes: self._device_room(sizes) for sizes in shapes}
            half = max(rooms.values()) / 2
            yield from (sizes for sizes, room in rooms.items() if room >= max(half, self._working_pages(sizes)))

    def _expert_choices(self) -> list[int]:
        """The numbers of layers with experts in RAM to start from: as few as may be, or all."""
        if not self.footprint.mixture:
            return [0]
        if self.options.expert_placement == "host":
            return [self.config.layers]
        may_move = self.options.expert_placement == "auto" and not self.machine.on_cpu and self.machine.devices == 1
        return [self.host_layers, self.config.layers] if may_move else [self.host_layers]

    def _shapes(self, format: CacheFormat, host_embedding: bool, host_experts: int) -> Iterator[Sizes]:
        """From the fastest step to the smallest."""
        rows = self.options.max_batch or (QUANTIZED_BATCH if format.quantized or host_experts else F16_BATCH)
        chunk, mixture, draft = CHUNK, self.footprint.mixture, self.footprint.draft
        if mixture and host_experts and self.footprint.streams_experts:
            wanted = 2 ** math.ceil(math.log2(TOKENS_PER_EXPERT * mixture.experts / mixture.used))
            chunk = min(max(wanted, CHUNK), MAX_CHUNK)
        tokens_per_row = chunk // 8  # the step shrinks once the batch is down to 8, and then they take turns
        while True:
            sizes = Sizes(
                format,
                rows,
                chunk=max(chunk, rows),
                logit_rows=max(rows, MIN_LOGIT_ROWS, draft.drafter.logit_rows(rows) if draft else 0),
                table_pages=format.pages_for(self.options.context or self.config.context),
                device_pages=0,
                pages_stay_on_host=self.pages_stay_on_host,
                host_layers=self.host_layers,
                host_embedding=host_embedding,
                host_experts=host_experts,
            )
            yield self._with_snapshots(sizes, MIN_SNAPSHOTS)
            if rows == 1 and chunk == MIN_CHUNK:
                return
            if chunk > MIN_CHUNK and rows <= max(1, chunk // tokens_per_row):
                chunk //= 2
            else:
                rows = 2 ** int(math.log2(rows - 1))  # the next power of two below

    def _with_snapshots(self, sizes: Sizes, count: int) -> Sizes:
        """Adds the rows of recurrent state and the window pages for a full batch and `count` snapshots."""
        footprint, each = self.footprint, max(1, self.footprint.snapshot_bytes(sizes))
        windowed = footprint.window_page_bytes(sizes.format) > 0
        if not (windowed or footprint.row_bytes):
            return sizes

        def room(for_batch: int, per_snapshot: int) -> Room:
            total = for_batch + count * per_snapshot
            warm = max(MIN_SNAPSHOTS, WARM_SNAPSHOT_BYTES // each) * per_snapshot
            return Room(total, warm if self.machine.on_cpu else total)

        # Beside the pages behind it, a span has two that it writes in part, and its share of the step's whole ones.
        behind = footprint.snapshot_pages(sizes)
        batch_pages = min(sizes.rows * sizes.table_pages, sizes.rows * (behind + 2) + sizes.chunk // PAGE_TOKENS)
        return replace(
            sizes,
            recurrent=room(sizes.rows, 1) if footprint.row_bytes else None,
            window=room(batch_pages, behind) if windowed else None,
            window_reach=footprint.window_reach,
            snapshots=count,
        )

    def _more_snapshots(self, sizes: Sizes) -> Sizes:
        """Cached pages are of no use without a snapshot, so snapshots may take half of what one sequence leaves."""
        if not (each := self.footprint.snapshot_bytes(sizes)):
            return sizes
        needed = self._working_pages(sizes) if self.pages_stay_on_host else sizes.table_pages
        left = (self._device_room(sizes) - needed) * self.footprint.device_page_bytes(sizes.format)
        more = min(left // 2 // each, SNAPSHOTS_PER_ROW * sizes.rows)
        return self._with_snapshots(sizes, sizes.snapshots + max(0, more))

    def _more_experts(self, sizes: Sizes) -> Sizes:
        """Brings layers' experts to the device while it keeps room for one long sequence, or a batch of short ones."""
        if self.options.expert_placement != "auto":
            return sizes
        if self.pages_stay_on_host:
            wanted = needed = self._working_pages(sizes)
        else:
            batch = min(sizes.rows * sizes.table_pages, sizes.format.pages_for(AUTO_CONTEXT))
            wanted, needed = max(sizes.table_pages, batch), sizes.format.pages_for(self.target)
        while sizes.host_experts > self.host_layers:
            fewer = replace(sizes, host_experts=sizes.host_experts - 1)
            if self._device_room(fewer) < (needed if self._host_room(sizes) < 0 else wanted):  # RAM may be short
                break
            sizes = fewer
        return sizes

    def _within_ram(self, sizes: Sizes) -> Sizes:
        """Leaves on the device the experts that RAM has no room for, whatever that leaves for pages."""
        is_free = self.options.expert_placement == "auto"
        while is_free and sizes.host_experts > self.host_layers and self._host_room(sizes) < 0:
            sizes = replace(sizes, host_experts=sizes.host_experts - 1)
        return sizes

    def _holds(self, sizes: Sizes, tokens: int) -> bool:
        needed = sizes.format.pages_for(tokens)
        if self.pages_stay_on_host:
            return self._device_room(sizes) >= self._working_pages(sizes) and self._fill(sizes).pages >= needed
        return self._device_room(sizes) >= needed

    def _working_pages(self, sizes: Sizes) -> int:
        """The most pages that one step writes."""
        if not self.pages_stay_on_host:
            return min(sizes.table_pages, sizes.format.pages_for(sizes.chunk) + 1)
        return sizes.chunk // PAGE_TOKENS + sizes.rows * (2 + sizes.format.sink_pages)

    def _device_room(self, sizes: Sizes) -> int:
        """Pages that fit on the device beside everything else."""
        machine, page_bytes = self.machine, self.footprint.device_page_bytes(sizes.format)
        room = machine.device_bytes
        if machine.on_cpu:  # both tiers come out of the same RAM
            room -= max(0, self.footprint.host(sizes)["weights"] - machine.host_bytes)

        def pages_beside(host_pages: int) -> int:
            others = self.footprint.device(replace(sizes, device_pages=0, host_pages=host_pages))
            return (room - sum(others.values())) // page_bytes

        pages = pages_beside(0)
        if self.pages_stay_on_host or (self.may_spill and pages < sizes.table_pages):
            sequences = sizes.rows if self.pages_stay_on_host else 1
            return pages_beside(sequences * sizes.table_pages)  # streaming host pages takes room too
        return pages

    def _host_room(self, sizes: Sizes) -> int:
        """Pages that fit on the host beside the weights that are there."""
        room = self.machine.host_bytes - self.footprint.host(sizes)["weights"]
        if self.machine.on_cpu:
            room += self.machine.device_bytes - sum(self.footprint.device(sizes).values())
        return room // self.footprint.page_bytes(sizes.format)

    def _fill(self, sizes: Sizes) -> Sizes:
        """Sizes both pools."""
        sizes = self._more_snapshots(self._more_experts(sizes))
        useful = sizes.rows * sizes.table_pages
        if self.pages_stay_on_host:
            sizes = replace(sizes, device_pages=self._working_pages(sizes), host_pages=useful)
        else:
            pages = min(useful, self._device_room(sizes))
            sizes = replace(sizes, device_pages=pages, host_pages=self.may_spill * max(0, sizes.table_pages - pages))
        return replace(sizes, host_pages=max(0, min(sizes.host_pages, self._host_room(sizes))))

    def _idle_cap(self, sizes: Sizes) -> int:
        """Idle pages cost nothing on a card, whose pool is taken whole. In RAM, other programs could use them."""
        if not self.machine.on_cpu and not self.pages_stay_on_host:
            return sizes.pages
        asked_for = sizes.table_pages if self.options.context else 0  # so that one long conversation stays cached
        least = min(MIN_IDLE_PAGES, GIB // self.footprint.page_bytes(sizes.format))
        return min(sizes.pages, max(sizes.pages // 4, asked_for, least))
