"""The free memory of each NVIDIA card. Nothing here starts a CUDA context."""

import ctypes
import os
import re
import shutil
import subprocess
import uuid
from typing import NamedTuple

_MIB = 1 << 20


class CardMemory(NamedTuple):
    free: int  # bytes
    total: int  # as CUDA counts it, without what the driver sets aside; JAX's fraction is of this


def query_cards() -> dict[int, CardMemory]:
    """By CUDA's number for the card, which is JAX's `local_hardware_id`. A card that reports nothing is left out.

    CUDA numbers the fastest card first and `nvidia-smi` goes by the bus, so their lists are matched by UUID.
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
    return {
        name: CardMemory(int(free) * _MIB, (int(total) - int(kept or 0)) * _MIB) for name, free, total, kept in rows
    }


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
