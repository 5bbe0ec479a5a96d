"""What a plan is made from: the user's options and the machine."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import ModelConfig, cache_format
from jaxinfer.errors import InputError, warn_once, whole_number
from jaxinfer.planner import budget
from jaxinfer.sources.files import format_bytes

PLACEMENTS = ("auto", "device", "host")
MAX_BATCH = 1024


@dataclass(frozen=True)
class Options:
    """The options of `LLM` that bear on memory."""

    context: int | None = None
    kv_cache: str = "auto"
    memory: int | str | None = None
    kv_placement: str = "auto"
    device_layers: int | None = None
    max_batch: int | None = None
    expert_placement: str = "auto"

    def checked(self, config: ModelConfig) -> "Options":
        """The same options in canonical form."""
        layers = _whole("device_layers", self.device_layers, 0)
        return Options(
            context=_whole("context", self.context, 1, config.context, ", this model's limit"),
            kv_cache="auto" if str(self.kv_cache).strip().lower() == "auto" else cache_format(self.kv_cache).name,
            memory=None if self.memory is None else budget.parse_bytes(self.memory),
            kv_placement=_placement("kv_placement", self.kv_placement),
            device_layers=layers and min(layers, config.layers),
            max_batch=_whole("max_batch", self.max_batch, 1, MAX_BATCH),
            expert_placement=_placement("expert_placement", self.expert_placement),
        )


def _placement(name: str, value: str) -> str:
    if (placement := str(value).strip().lower()) not in PLACEMENTS:
        raise InputError(f"{name}={value!r} is not known; choose one of {', '.join(PLACEMENTS)}")
    return placement


def _whole(name: str, value: int | None, least: int, most: int | None = None, why: str = "") -> int | None:
    return None if value is None else whole_number(name, value, least, most, why)


@dataclass(frozen=True)
class Machine:
    """The memory that a plan may use: each device's, and each replica's on the host."""

    on_cpu: bool
    device_bytes: int  # the driver's reserve included
    host_bytes: int  # beside the device's
    devices: int = 1  # that each replica is split over
    replicas: int = 1

    def shared_by(self, devices: int, replicas: int) -> "Machine":
        """A model that is split over several devices keeps nothing on the host."""
        return Machine(self.on_cpu, self.device_bytes, self.host_bytes // replicas * (devices == 1), devices, replicas)


def probe(backend: Backend, memory: int | str | None = None, *own: jax.Device, devices: int = 1) -> Machine:
    """What is free now on the tightest of this process's devices in `own`, by default its first, within the budget.

    `devices` is how many the model is split over.
    """
    wanted = None if memory is None else budget.parse_bytes(memory)
    ram, sharers = budget.free_host_bytes(), max(1, len(own))
    if backend.platform == "cpu":
        free = ram // sharers
    elif left := _free_on(own or jax.local_devices(backend=backend.platform)[:1]):
        free = min(left) + budget.reserve_for(devices)
    elif wanted is None:
        raise InputError("this device does not report its free memory; state it, for example memory='8GiB'")
    else:
        free = wanted
    if wanted is not None and wanted > free + budget.MIB:
        warn_once(f"memory={memory!r} is more than is free, so the plan uses {format_bytes(free)}")
    if backend.platform == "cpu":
        return Machine(True, min(wanted or free, free), sharers * max(0, free - (wanted or free)))
    return Machine(False, min(wanted, free) if wanted else budget.round_down(free, 64), ram)


def _free_on(devices: Sequence[jax.Device]) -> list[int]:
    return [free for free in map(budget.free_device_bytes, devices) if free is not None]
