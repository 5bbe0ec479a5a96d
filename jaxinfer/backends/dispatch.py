"""The one place that chooses a back end."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import jax

from jaxinfer.backends import first_use
from jaxinfer.backends.kernels import REFERENCE, Kernels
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
        return REFERENCE
    if backend.name in PALLAS_PLATFORMS:
        module = _pallas(backend.name)
        tuning = backend.tuning or module.default_tuning(backend.name)
        kernels = module.unchecked(tuning)
        guarded = {name: forward_only(op) for name, op in first_use.guarded(kernels, tuning).items()}
        return first_use.with_warnings(kernels._replace(**guarded), tuning)
    ops: dict[str, Any] = {
        op: forward_only(partial(getattr(bindings, op), threads=backend.threads)) for op in bindings.OPS
    }
    return Kernels("cpu", bindings.repack, **ops)


def forward_only(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` and `grad` of a kernel fail with the remedy instead of deep inside JAX."""

    def refuse(transform: str, *_: Any) -> NoReturn:
        raise UnsupportedError(f"{transform} does not work through the fast kernels; use backend='xla'")

    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, options))
        traced = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, bool | int | float)}

        def on_arrays(arrays: dict[int, Any]) -> Any:
            arguments, options = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            with jax.enable_x64(False):  # or the kernels' Python numbers would have 64 bits
                return kernel(*arguments, **options)

        unbatched = jax.custom_batching.custom_vmap(on_arrays)
        unbatched.def_vmap(partial(refuse, "vmap"))
        guarded = jax.custom_jvp(lambda arrays: unbatched(arrays))
        guarded.defjvp(partial(refuse, "Differentiation"))
        return guarded(traced)

    return call
