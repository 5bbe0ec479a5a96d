"""From a model's header and the user's options to a memory plan. It allocates nothing and compiles nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral

import jax

from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, CacheFormat, ModelConfig, cache_format
from jaxinfer.errors import CapacityError, InputError, warn_once
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.ops.dispatch import Backend
from jaxinfer.runtime import budget
from jaxinfer.runtime.budget import DRIVER_RESERVE, GIB
from jaxinfer.runtime.footprint import Footprint
from jaxinfer.runtime.memory_plan import Plan, Sizes
from jaxinfer.sources.files import format_bytes

AUTO_FORMATS = ("f16", "q8", "q4")
AUTO_CONTEXT = 32_768
PLACEMENTS = ("auto", "device", "host")
DEFAULT_BATCH, MAX_BATCH = 32, 1024
CHUNK, MIN_CHUNK = 512, 128
MIN_LOGIT_ROWS = 8


@dataclass(frozen=True)
class Options:
    """The options of `LLM` that bear on memory."""

    context: int | None = None
    kv_cache: str = "auto"
    memory: int | str | None = None
    kv_placement: str = "auto"
    device_layers: int | None = None
    max_batch: int | None = None

    def checked(self, config: ModelConfig) -> "Options":
        """The same options in canonical form."""
        placement = str(self.kv_placement).strip().lower()
        if placement not in PLACEMENTS:
            raise InputError(f"kv_placement={self.kv_placement!r} is not known; choose one of {', '.join(PLACEMENTS)}")
        layers = _whole("device_layers", self.device_layers, 0)
        return Options(
            context=_whole("context", self.context, 1, config.context, ", this model's limit"),
            kv_cache="auto" if str(self.kv_cache).strip().lower() == "auto" else cache_format(self.kv_cache).name,
            memory=None if self.memory is None else budget.parse_bytes(self.memory),
            kv_placement=placement,
            device_layers=layers and min(layers, config.layers),
            max_batch=_whole("max_batch", self.max_batch, 1, MAX_BATCH),
        )


def _whole(name: str, value: int | None, least: int, most: int | None = None, why: str = "") -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least or (most and value > most):
        span = f"from {least} to {most:,}{why}" if most else f"of at least {least}"
        raise InputError(f"{name}={value!r} must be a whole number {span}")
    return int(value)


@dataclass(frozen=True)
class Machine:
    """The memory that a plan may use."""

    on_cpu: bool
    device_bytes: int  # the driver's reserve included
    host_bytes: int  # beside the device's


def probe(backend: Backend, memory: int | str | None = None, device: jax.Device | None = None) -> Machine:
    """What is free now, within the user's budget."""
    wanted = None if memory is None else budget.parse_bytes(memory)
    ram = budget.free_host_bytes()
    if backend.platform == "cpu":
        free = ram
    elif (left := budget.free_device_bytes(device or jax.local_devices(backend=backend.platform)[0])) is not None:
        free = left + DRIVER_RESERVE
    elif wanted is None:
        raise InputError("this device does not report its free memory; state it, for example memory='8GiB'")
    else:
        free = wanted
    if wanted is not None and wanted > free + budget.MIB:
        warn_once(f"memory={memory!r} is more than is free, so the plan uses {format_bytes(free)}")
    if backend.platform == "cpu":
        return Machine(True, min(wanted or free, free), max(0, free - (wanted or free)))
    return Machine(False, min(wanted, free) if wanted else budget.round_down(free, 64), ram)


def make_plan(
    config: ModelConfig,
    tensors: Mapping[str, TensorInfo],
    backend: Backend,
    options: Options,
    machine: Machine | None = None,
) -> Plan:
    """Plans for `machine`, by default this one, or refuses with the settings that would fit."""
    options = options.checked(config)
    machine = machine or probe(backend, options.memory)
    plan = Planner(Footprint(config, tensors, backend, machine.on_cpu), options, machine).plan()
    if plan is None:
        raise CapacityError(f"the model does not fit in {format_bytes(machine.device_bytes)}")
    return plan


class Planner:
    def __init__(self, footprint: Footprint, options: Options, machine: Machine) -> None:
        self.footprint, self.options, self.machine = footprint, options, machine
        self.config = config = footprint.config
        self.target = options.context or min(AUTO_CONTEXT, config.context)
        self.host_layers = 0 if options.device_layers is None else config.layers - options.device_layers
        self.pages_stay_on_host = options.kv_placement == "host"
        # A CPU's budget is RAM already, so it is passed only for a context that was asked for.
        self.may_spill = options.kv_placement == "auto" and (not machine.on_cpu or options.context is not None)

    def plan(self) -> Plan | None:
        sizes = self._choose()
        if sizes is None:
            return None
        sizes = self._fill(sizes)
        context = min(self.options.context or self.config.context, self._longest(sizes))
        if context < (self.options.context or 1) or self._host_room(sizes) < 0:
            return None
        return Plan(
            kv_cache=sizes.format.name,
            kv_placement=self.options.kv_placement,
            max_context=context,
            device_context=0 if self.pages_stay_on_host else min(context, sizes.tokens_in(sizes.device_pages)),
            max_batch=sizes.rows,
            device_layers=self.config.layers - self.host_layers,
            kv_bytes_per_token=sizes.format.bytes_per_token(self.config),
            memory=self.machine.device_bytes,
            device=self.footprint.device(sizes),
            host=self.footprint.host(sizes),
            _sizes=replace(sizes, table_pages=sizes.format.pages_for(context), idle_pages=self._idle_cap(sizes)),
        )

    def _choose(self) -> Sizes | None:
        """The cache format, the embedding's place and the step's shape, with pools still to be sized."""
        names = AUTO_FORMATS if self.options.kv_cache == "auto" else (self.options.kv_cache,)
        movable = self.footprint.embedding > 0 and not self.machine.on_cpu
        for host_embedding in (False, True)[: 1 + movable]:
            for format in (CACHE_FORMATS[name] for name in names):
                # Every series of shapes ends in the same one, so max_batch has no say in the format.
                for sizes in self._shapes(format, host_embedding):
                    if self._holds_target(sizes):
                        return sizes
        # The target does not fit. The step may take half of what the weights leave, and pages get the rest.
        shapes = [s for s in self._shapes(format, movable) if self._device_room(s) >= self._working_pages(s)]
        for sizes in shapes:
            if 2 * self._device_room(sizes) >= self._device_room(shapes[-1]):
                return sizes
        return None

    def _shapes(self, format: CacheFormat, host_embedding: bool) -> Iterator[Sizes]:
        """From the fastest step to the smallest."""
        rows, chunk = self.options.max_batch or DEFAULT_BATCH, CHUNK
        while True:
            yield Sizes(
                format,
                rows,
                chunk=max(chunk, rows),
                logit_rows=max(rows, MIN_LOGIT_ROWS),
                table_pages=format.pages_for(self.options.context or self.config.context),
                device_pages=0,
                pages_stay_on_host=self.pages_stay_on_host,
                host_layers=self.host_layers,
                host_embedding=host_embedding,
            )
            if rows == 1 and chunk == MIN_CHUNK:
                return
            if chunk > MIN_CHUNK and rows <= chunk // 64:
                chunk //= 2
            else:
                rows = 1 << (rows - 1).bit_length() - 1

    def _holds_target(self, sizes: Sizes) -> bool:
        needed = sizes.format.pages_for(self.target)
        if self.pages_stay_on_host:
            return self._device_room(sizes) >= self._working_pages(sizes) and self._host_room(sizes) >= needed
        return self._device_room(sizes) >= needed

    def _working_pages(self, sizes: Sizes) -> int:
        """The most pages that one step writes."""
        if not self.pages_stay_on_host:
            return min(sizes.table_pages, sizes.format.pages_for(sizes.chunk) + 1)
        return sizes.chunk // PAGE_TOKENS + sizes.rows * (2 + sizes.format.sink_pages)

    def _device_room(self, sizes: Sizes) -> int:
        """Pages that fit on the device beside everything else."""
        spills = self.pages_stay_on_host or self.may_spill
        fixed = sum(self.footprint.device(replace(sizes, device_pages=0)).values())
        pages = (self.machine.device_bytes - fixed) // sizes.format.page_bytes(self.config)
        if spills and not sizes.host_pages and (self.pages_stay_on_host or pages < sizes.table_pages):
            return self._device_room(replace(sizes, host_pages=sizes.table_pages))  # streaming takes room too
        return pages

    def _host_room(self, sizes: Sizes) -> int:
        """Pages that fit on the host beside the weights that are there."""
        room = self.machine.host_bytes
        if self.machine.on_cpu and self.options.memory is None:  # both tiers come out of the same RAM
            used = replace(sizes, device_pages=sizes.device_pages or self._working_pages(sizes))
            room = self.machine.device_bytes - sum(self.footprint.device(used).values())
        return (room - self.footprint.host(sizes)["weights"]) // sizes.format.page_bytes(self.config)

    def _fill(self, sizes: Sizes) -> Sizes:
        """Sizes both pools."""
        useful = sizes.rows * sizes.table_pages
        if self.pages_stay_on_host:
            sizes = replace(sizes, device_pages=self._working_pages(sizes), host_pages=useful)
            return replace(sizes, host_pages=max(0, min(useful, self._host_room(sizes))))
        sizes = replace(sizes, device_pages=min(useful, self._device_room(sizes)))
        if self.machine.on_cpu and self.options.memory is None and self._host_room(sizes) < 0:
            sizes = replace(sizes, device_pages=max(0, sizes.device_pages + self._host_room(sizes)))
        overflow = min(sizes.table_pages - sizes.device_pages, self._host_room(sizes)) if self.may_spill else 0
        return replace(sizes, host_pages=max(0, overflow))

    def _longest(self, sizes: Sizes) -> int:
        return sizes.tokens_in(sizes.host_pages if self.pages_stay_on_host else sizes.pages)

    def _idle_cap(self, sizes: Sizes) -> int:
        """Idle pages cost nothing on a card, whose pool is taken whole. In RAM they are memory that others could use."""
        if not self.machine.on_cpu and not self.pages_stay_on_host:
            return sizes.pages
        return min(sizes.pages, max(sizes.pages // 4, min(256, GIB // sizes.format.page_bytes(self.config))))
