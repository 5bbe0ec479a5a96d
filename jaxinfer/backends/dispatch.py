"""The one place that chooses a back end."""

import os
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jax

from jaxinfer.backends import first_use
from jaxinfer.backends.gradients import differentiable
from jaxinfer.backends.gradients.rules import mapped_in_turn
from jaxinfer.backends.kernels import REFERENCE, Kernels, with_adapters
from jaxinfer.config import BACKENDS, PALLAS_PLATFORMS
from jaxinfer.cpu import bindings, library
from jaxinfer.cpu.threads import available_threads
from jaxinfer.errors import InputError, UnsupportedError, warn_once

MAX_THREADS = 1024


@dataclass(frozen=True)
class Backend:
    """A resolved choice of kernels. It is static under `jax.jit`."""

    name: str
    threads: int = 1
    tuning: Any = None  # a `DeviceTuning` of the Pallas kernels; without one they are cut for a typical device

    @property
    def interpreted(self) -> bool:
        return self.name.startswith("interpret")

    @property
    def platform(self) -> str:
        """The JAX platform whose devices run it."""
        return (
            jax.default_backend() if self.interpreted or self.name == "xla" else PALLAS_PLATFORMS.get(self.name, "cpu")
        )

    @property
    def kernels(self) -> Kernels:
        return _kernels(self)

    def __str__(self) -> str:
        return f"cpu ({library.instruction_set()}, {self.threads} threads)" if self.name == "cpu" else self.name


def requested_backend(backend: str) -> tuple[str, str]:
    """The name asked for, and the value of JAXINFER_BACKEND if that gave it."""
    name = str(backend).strip().lower()
    variable = os.environ.get("JAXINFER_BACKEND", "").strip() if name == "auto" else ""
    return variable.lower() or name, variable


def choose_backend(backend: str | Backend = "auto", threads: int | None = None) -> Backend:
    """A back end named outright is used or refused; "auto" warns when it has to take the slow reference."""
    if isinstance(backend, Backend):
        return backend
    name, variable = requested_backend(backend)
    setting = f"JAXINFER_BACKEND={variable}" if variable else f"backend={backend!r}"
    if name not in BACKENDS:
        raise InputError(f"{setting} is not known; choose one of {', '.join(BACKENDS)}")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads={threads!r} must be a whole number from 1 to {MAX_THREADS}")
    if name == "auto":
        name = jax.default_backend()
        if reason := unavailable_reason(name):
            warn_once(f"Using the XLA reference, which is many times slower: {reason}")
            name = "xla"
    elif reason := unavailable_reason(name):
        raise UnsupportedError(f"{setting} cannot run: {reason}")
    if name == "cpu":
        return Backend(name, threads or available_threads())
    if threads is not None:
        warn_once(f"threads={threads} is ignored: it applies to the CPU kernels, and the back end is {name!r}")
    on_device = name in PALLAS_PLATFORMS and not Backend(name).interpreted
    return Backend(name, tuning=_pallas(name).device_tuning(name) if on_device else None)


def _pallas(name: str) -> ModuleType:
    """Imported late: Pallas would add a sixth to every start on a CPU."""
    return import_module(f"jaxinfer.backends.{PALLAS_PLATFORMS[name]}")


def unavailable_reason(name: str) -> str | None:
    if name == "xla" or Backend(name).interpreted:
        return None
    if name in PALLAS_PLATFORMS:
        return _pallas(name).missing_reason(name)
    if name == "cpu":
        return library.missing_reason()
    return f"this version has no {name} kernels; backend='xla' runs on any device"


@cache
def _kernels(backend: Backend) -> Kernels:
    if backend.name == "xla":
        return differentiable(with_adapters(REFERENCE))
    if backend.name in PALLAS_PLATFORMS:
        module = _pallas(backend.name)
        tuning = backend.tuning or module.default_tuning(backend.name)
        kernels = module.unchecked(tuning)
        own = first_use.guarded(kernels, tuning) | ({"schedule": kernels.schedule} if kernels.schedule else {})
        kernels = kernels._replace(**{name: mapped_in_turn(op) for name, op in own.items()})
        return differentiable(with_adapters(first_use.with_warnings(kernels, tuning)))
    ops: dict[str, Any] = {
        op: mapped_in_turn(partial(getattr(bindings, op), threads=backend.threads)) for op in (*bindings.OPS, "gate")
    }
    return differentiable(Kernels("cpu", bindings.repack, **ops))
