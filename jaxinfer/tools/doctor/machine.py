"""The versions and devices of this machine, and the back ends that each device has."""

import platform
from contextlib import suppress
from typing import Any

import jax
import psutil

from jaxinfer.backends.dispatch import BACKENDS, Backend
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.versions import installed

_PACKAGES = "jaxinfer", "jax", "jaxlib", "flax", "numpy", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"


def versions() -> dict[str, str]:
    """From the packages' metadata: nothing is imported or loaded for it."""
    found = {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    return found | {package: version for package in _PACKAGES if (version := installed(package, ""))}


def devices() -> list[jax.Device]:
    """JAX's default devices, then the CPU. Several CPU devices are one processor, so the first stands for all."""
    found = [device for device in jax.local_devices() if device.platform != "cpu"]
    with suppress(RuntimeError):
        found.append(jax.local_devices(backend="cpu")[0])
    return found


def device_name(device: jax.Device) -> str:
    return f"{device.platform}:{device.id}"


def describe(device: jax.Device) -> dict[str, Any]:
    if device.platform == "cpu":
        return {"name": device_name(device), "kind": cpu_name(), "memory_bytes": psutil.virtual_memory().total}
    return {
        "name": device_name(device),
        "kind": device.device_kind,
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "compute_capability": getattr(device, "compute_capability", None),
        "runtime": " ".join(device.client.platform_version.split()),
    }


def kernel_backends(device: jax.Device) -> list[str]:
    """The back ends with kernels for this kind of device, whether or not they can run on this one."""
    backends = (Backend(name) for name in BACKENDS if name not in ("auto", "xla"))
    return [backend.name for backend in backends if not backend.interpreted and backend.platform == device.platform]
