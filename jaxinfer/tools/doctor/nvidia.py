"""Why JAX does not see an NVIDIA card that the machine has, and what to do about it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
WSL_PROGRAMS = "/usr/lib/wsl/lib"  # not always on PATH
LEAST_DRIVER = {"cuda13": 580, "cuda12": 525}
LEAST_CAPABILITY = {"cuda13": 7.5, "cuda12": 5.2}
_SECONDS = 20  # a wedged driver makes nvidia-smi hang


class Gpu(NamedTuple):
    name: str
    driver: str
    capability: float | None  # an old nvidia-smi does not say


class Survey(NamedTuple):
    gpus: list[Gpu]
    failure: str | None  # why nvidia-smi, if there is one, listed none


def survey() -> Survey:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_PROGRAMS)
    if program is None:
        return Survey([], None)
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return Survey([], str(error))
        if rows := re.findall(r"(?m)^(.+?), (\d+\.[\d.]+)(?:, (?:(\d+\.\d+)|.*))?$", done.stdout):
            return Survey([Gpu(name, driver, float(sm) if sm else None) for name, driver, sm in rows], None)
    return Survey([], " ".join((done.stdout + done.stderr).split())[:200] or "it listed no card")


def _is_on_the_bus() -> bool:
    for device in PCI_DEVICES.glob("*"):
        try:
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
        except OSError:
            continue
    return False


def usable_extras(gpus: list[Gpu]) -> list[str]:
    """Those that the driver and every card can run, best first."""
    driver = min(int(gpu.driver.split(".")[0]) for gpu in gpus)
    capability = min(gpu.capability or float("inf") for gpu in gpus)
    return [extra for extra in LEAST_DRIVER if driver >= LEAST_DRIVER[extra] and capability >= LEAST_CAPABILITY[extra]]


def advice(found: Survey, versions: Mapping[str, str]) -> list[str]:
    """For a machine on which JAX sees no GPU. `versions` has the installed packages."""
    if not found.gpus:
        if not _is_on_the_bus():
            return []
        symptom = f"nvidia-smi fails ({found.failure})" if found.failure else "there is no nvidia-smi"
        return [
            f"This machine has an NVIDIA card, but {symptom}. Install NVIDIA's driver, {LEAST_DRIVER['cuda13']} or "
            "later, and restart; in a container, pass the card in with `--gpus all`."
        ]
    gpu = found.gpus[0]
    fixes = [*_environment_fixes(), *_install_fixes(found.gpus, versions)] or [
        "The right CUDA plugin is installed but does not start. LD_LIBRARY_PATH may put other CUDA libraries before "
        f"its own: unset it. Otherwise restore those libraries: {_install(_best_extra(found.gpus, versions), versions)}"
    ]
    return [f"nvidia-smi lists the {gpu.name} with driver {gpu.driver}, but JAX does not see it.", *fixes]


def _environment_fixes() -> list[str]:
    fixes, platforms = [], os.environ.get("JAX_PLATFORMS", "")
    if platforms and not {"cuda", "gpu"} & set(platforms.replace(" ", "").split(",")):
        fixes.append(f"JAX_PLATFORMS={platforms} leaves the card out: unset it.")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()) in ("", "-1"):
        fixes.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides the card: unset it.")
    return fixes


def _best_extra(gpus: list[Gpu], versions: Mapping[str, str]) -> str:
    """One that is installed already, if it will do."""
    return max(usable_extras(gpus), key=lambda extra: f"jax-{extra}-plugin" in versions)


def _install(extra: str, versions: Mapping[str, str]) -> str:
    return f'pip install "jax[{extra}]=={versions["jax"]}"'


def _install_fixes(gpus: list[Gpu], versions: Mapping[str, str]) -> list[str]:
    if sys.platform == "win32":
        return ["JAX has no CUDA build for Windows itself: install jaxinfer inside WSL2."]
    if any(gpu.capability and gpu.capability < LEAST_CAPABILITY["cuda12"] for gpu in gpus):
        return [f"JAX needs a card of compute capability {LEAST_CAPABILITY['cuda12']} or more."]
    usable = usable_extras(gpus)
    if not usable:
        return [f"The driver is too old for JAX: update it to {LEAST_DRIVER['cuda12']} or later, and run this again."]
    installed = [extra for extra in LEAST_DRIVER if f"jax-{extra}-plugin" in versions]
    extra = _best_extra(gpus, versions)
    fixes = [
        f"The {other} plugin {'clashes with the other' if other in usable else 'does not suit this driver and card'}: "
        f"pip uninstall jax-{other}-plugin jax-{other}-pjrt"
        for other in installed
        if other != extra
    ]
    if extra not in installed:
        fixes.append(f"Install jaxinfer's {extra} extra, which suits this driver: {_install(extra, versions)}")
    elif (plugin := versions[f"jax-{extra}-plugin"]) != versions["jaxlib"]:
        fixes.append(f"The {extra} plugin is {plugin} and jaxlib is {versions['jaxlib']}: {_install(extra, versions)}")
    return fixes
