"""How much memory there is to plan with: free RAM, container and process limits, and a card's free memory."""

import contextlib
import ctypes
import math
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxinfer.errors import InputError, warn_once

MIB, GIB = 1 << 20, 1 << 30
DRIVER_RESERVE = 512 * MIB  # a card's context, compiled kernels and allocator slack
EXCHANGE_RESERVE = 512 * MIB  # the collective library's buffers, which lie outside JAX's allocator too
HOST_HEADROOM = 0.1  # the share of free RAM that a plan leaves to everything else
# Address space that the compiler and the tokenizer take after planning, and two threads' stacks for each core.
PROCESS_RESERVE, CORE_RESERVE = 512 * MIB, 16 * MIB
_M_ARENA_MAX, _ARENAS = -8, 2  # from glibc's malloc.h
MAX_BYTES = 1 << 50
JAX_MEMORY_SETTINGS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_SIZE = re.compile(r"(\d{1,16}(?:\.\d{0,16})?|\.\d{1,16}) *(?:([kmgt])(i?))?(b?)", re.ASCII)
_CGROUP_FILES = (  # controller, folder, limit, usage, and the entry of memory.stat that counts droppable file cache
    ("", "", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


class CardMemory(NamedTuple):
    free: int  # bytes
    total: int  # as CUDA counts it, without what the driver sets aside; JAX's fraction is of this


def query_cards() -> dict[int, CardMemory]:
    """By CUDA's number for the card, which is JAX's `local_hardware_id`. A card that reports nothing is left out.

    CUDA numbers the fastest card first and `nvidia-smi` goes by the bus, so their lists are matched by UUID. Nothing
    here starts a CUDA context.
    """
    listed = _listed_cards()
    if not listed:
        return {}
    return {
        number: listed[name] for number, name in enumerate(_cuda_uuids() or _visible(list(listed))) if name in listed
    }


def _listed_cards() -> dict[str, CardMemory]:
    """By UUID, in the order of the bus."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return {}
    command = [program, "--query-gpu=uuid,memory.free,memory.total,memory.reserved", "--format=csv,noheader,nounits"]
    try:
        said = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = re.findall(r"(?m)^(GPU-\S+), *(\d+), *([1-9]\d*), *(\d*).*$", said)
    return {name: CardMemory(int(free) * MIB, (int(total) - int(kept or 0)) * MIB) for name, free, total, kept in rows}


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda_uuids() -> list[str]:
    """The cards that the driver shows this process, in its order; none if it does not answer."""
    try:
        driver = _load_driver()
    except OSError:
        return []
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for number in range(count.value):
        # Version 2 gives a MIG instance its own UUID, so that it is not taken for the whole card.
        if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid_v2(name, device):
            return []
        names.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return names


def _visible(names: list[str]) -> list[str]:
    """Without the driver's word: what CUDA_VISIBLE_DEVICES selects, by number or by the start of a UUID."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return names
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            name for number, name in enumerate(names) if entry == str(number) or (entry and name.startswith(entry))
        ]
        if len(matches) != 1:  # CUDA stops at the first entry that it cannot use
            break
        chosen += matches
    return chosen


def parse_bytes(size: int | float | str, option: str = "memory") -> int:
    """Bytes, or text such as "8GiB". "8G" is the same, and "8GB" is 8 * 10**9."""
    count = math.nan
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary, suffix = match.groups()
            base = 1000 if suffix and not binary else 1024
            count = float(number) * base ** " kmgt".index(prefix or " ")
    elif not isinstance(size, bool) and hasattr(size, "__float__"):
        count = size
    if not 1 <= count <= MAX_BYTES:
        raise InputError(f"{option}={size!r} is not a size; give bytes, or a number and a unit such as '8GiB'")
    return int(count)


def reserve_for(devices: int) -> int:
    """What stays free on each card of a model that is split over `devices`."""
    return DRIVER_RESERVE + EXCHANGE_RESERVE * (devices > 1)


def round_down(count: int, steps: int) -> int:
    """To one of `steps` values per doubling, so that small changes in free memory change no compiled shape."""
    power_of_two = 2 ** (max(count, 1).bit_length() - 1)
    step = max(1, power_of_two // steps)
    return count // step * step


def container_room(root: Path = Path("/")) -> float:
    """Bytes left under the tightest memory limit of this process's control groups, v2 or v1."""
    try:
        groups = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
    except (OSError, ValueError):
        groups = {}
    room = math.inf
    for controller, mount, limit, usage, droppable in _CGROUP_FILES:
        own = Path(groups.get(controller, "").lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            try:
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room = min(room, left + sum(int(stat.get(name, 0)) for name in droppable))
            except (OSError, ValueError):  # no such group here, or a limit of "max"
                continue
    return room


def _process_limits() -> dict[str, int]:
    """The bytes still unused under each `ulimit` on address space that is set."""
    if not psutil.LINUX:  # other systems do not enforce them
        return {}
    process = psutil.Process()
    used = process.memory_info()
    kinds = {"ulimit -v": (psutil.RLIMIT_AS, used.vms), "ulimit -d": (psutil.RLIMIT_DATA, used.data)}
    limits = {name: (process.rlimit(kind)[0], taken) for name, (kind, taken) in kinds.items()}
    return {name: limit - taken for name, (limit, taken) in limits.items() if limit != psutil.RLIM_INFINITY}


def spare_address_space() -> None:
    """Under a limit, and before JAX starts its threads: glibc would set 64 MiB aside for each of them."""
    if _process_limits() and "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def free_host_bytes() -> int:
    free = min(psutil.virtual_memory().available, container_room())
    for name, unused in _process_limits().items():  # these count a pool whole, written or not
        room = max(0, unused - PROCESS_RESERVE - CORE_RESERVE * len(os.sched_getaffinity(0)))
        if room < free:
            warn_once(f"`{name}` leaves less than the free RAM, so the plan is smaller; raise the limit to use it all")
            free = room
    return round_down(max(0, int(free * (1 - HOST_HEADROOM))), 8)


def free_device_bytes(device: jax.Device) -> int | None:
    """What JAX's allocator can still hand out, where it keeps count."""
    stats = device.memory_stats() or {}
    if not (limit := stats.get("bytes_limit")):
        return None
    held = stats.get("pool_bytes") or 0
    if held < limit and device.platform == "gpu" and (card := query_cards().get(device.local_hardware_id)):
        # An allocator that grows on demand does not know what other programs hold.
        limit = min(limit, held + card.free - DRIVER_RESERVE // 2)
    return max(0, limit - stats.get("bytes_in_use", 0))


def _first_cards(count: int) -> list[CardMemory]:
    """The memory of what will be JAX's first `count` devices. `jax.distributed` may have given it only some cards."""
    given = re.findall(r"\d+", jax.config.values["jax_cuda_visible_devices"])
    numbers, cards = sorted(map(int, given))[:count] or range(count), query_cards()
    return [cards[number] for number in numbers if number in cards]


def claim_device_memory(memory: int | str | None = None, devices: int = 1, replicas: int = 1) -> None:
    """Starts JAX with a card's free memory instead of 75% of its total. The user's own settings win.

    It has an effect only before anything else in the process has touched a device.
    """
    spare_address_space()
    if any(name in os.environ for name in JAX_MEMORY_SETTINGS) or jax.config.jax_platforms == "cpu":
        return
    wanted = MAX_BYTES if memory is None else parse_bytes(memory)
    cards = _first_cards(devices * replicas)  # JAX takes the fraction from a card only once that card is used
    fraction = min(((min(free, wanted) - reserve_for(devices)) / total for free, total in cards), default=0)
    if fraction <= 0:
        return
    os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
    try:
        jax.devices()
    finally:
        del os.environ["XLA_CLIENT_MEM_FRACTION"]  # it is no setting of the user's, so child processes must not see it
