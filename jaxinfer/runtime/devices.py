"""From the options `devices` and `replicas` to the devices of each copy of a model."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax

from jaxinfer.errors import InputError, UnsupportedError, whole_number

Group = tuple[jax.Device, ...]  # the devices that one copy is split over
Devices = int | Sequence[Any] | None


def count_devices(devices: Any, replicas: Any) -> tuple[int, int]:
    """Devices per copy, and copies. It touches no device."""
    copies = 1 if replicas is None else whole_number("replicas", replicas)
    if devices is None or isinstance(devices, Integral):
        return 1 if devices is None else whole_number("devices", devices), copies
    if not isinstance(devices, list | tuple) or not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise InputError(
            f"devices={devices!r:.60} must be a whole number of at least 1, or a list such as jax.devices()[:2]"
        )
    if len(set(devices)) < len(devices):
        raise InputError(f"devices names a device twice: {', '.join(map(str, devices))}")
    if len(devices) % copies:
        raise InputError(
            f"a list of devices is dealt out among the replicas, and replicas={copies} does not divide {len(devices)}"
        )
    return len(devices) // copies, copies


def choose_devices(devices: Any, replicas: Any, platform: str) -> list[Group]:
    """A count takes this process's devices if it has enough, and else those of its neighbours in `jax.distributed`."""
    size, copies = count_devices(devices, replicas)
    chosen = list(devices) if isinstance(devices, list | tuple) else _first_devices(size, copies, platform)
    if stranger := next((device for device in chosen if device.platform != platform), None):
        raise InputError(f"devices has {stranger}, and the back end runs on {platform} devices; set backend to match")
    if len(kinds := sorted({device.device_kind for device in chosen})) > 1:
        raise UnsupportedError(
            f"the devices are of different kinds ({', '.join(kinds)}), which would round differently; list devices of "
            "one kind, or choose them with CUDA_VISIBLE_DEVICES"
        )
    if reason := other_card_reason(chosen[0]):
        raise UnsupportedError(reason)
    groups = [tuple(chosen[start : start + size]) for start in range(0, len(chosen), size)]
    if copies > 1 and len(own_devices(chosen)) < len(chosen):
        raise UnsupportedError(
            "replicas need all their devices in this process; across hosts, leave `replicas` out and give each "
            "process its own prompts, as `run_batch` does by itself"
        )
    if not own_devices(chosen):
        raise InputError("none of the devices belongs to this process; choose from jax.local_devices()")
    return groups


def other_card_reason(device: jax.Device) -> str | None:
    """The GPU kernels are chosen and checked for a process's first card, and may not suit another kind."""
    if device.platform != "gpu" or (first := jax.local_devices(backend="gpu")[0]).device_kind == device.device_kind:
        return None
    return (
        f"the {device.device_kind} cannot be used while the first card is a {first.device_kind}; select it with "
        "CUDA_VISIBLE_DEVICES"
    )


def own_devices(devices: Sequence[jax.Device]) -> list[jax.Device]:
    return [device for device in devices if device.process_index == device.client.process_index()]


def spans_processes(group: Group) -> bool:
    return len({device.process_index for device in group}) > 1


def _first_devices(size: int, copies: int, platform: str) -> list[jax.Device]:
    needed, local = size * copies, jax.local_devices(backend=platform)
    if needed <= len(local):
        return local[:needed]
    every = sorted(jax.devices(platform), key=lambda device: device.process_index)
    if needed > len(every):
        asked = [f"{name}={count}" for name, count in (("devices", size), ("replicas", copies)) if count > 1]
        remedy = f"JAX_NUM_CPU_DEVICES={needed} makes that many" if platform == "cpu" else "ask for fewer"
        raise InputError(f"{' with '.join(asked)} needs {needed} {platform} devices and JAX has {len(every)}; {remedy}")
    if needed % len(local) or len(every) % needed:
        raise InputError(
            f"groups of {needed} devices do not divide {len(every)} devices in whole processes of {len(local)}; choose "
            "a count that does, or list the devices"
        )
    start = every.index(local[0]) // needed * needed
    return every[start : start + needed]
