"""Finds and loads the C++ library."""

import ctypes
import os
from functools import cache
from importlib import metadata
from pathlib import Path

from jaxinfer.errors import UnsupportedError

FILE_NAME = "libjaxinfer.so"
INTERFACE_VERSION = 7  # equal to kInterfaceVersion in src/kernels.h
_REINSTALL = "install GCC or Clang, then reinstall jaxinfer with `pip install --force-reinstall --no-deps`"


def _candidates() -> list[Path]:
    if override := os.environ.get("JAXINFER_CPU_LIBRARY"):
        return [Path(override)]
    # When a checkout shadows the installed package, the library is only in the latter.
    installed = [Path(str(d.locate_file("jaxinfer/cpu"))) for d in metadata.distributions(name="jaxinfer")]
    return [folder / FILE_NAME for folder in (Path(__file__).parent, *installed)]


@cache
def _open() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    path = next((path for path in _candidates() if path.is_file()), None)
    if path is None:
        return f"the C++ kernels were not built; {_REINSTALL}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the C++ kernels do not load ({error}); {_REINSTALL}"
    if library.jaxinfer_interface_version() != INTERFACE_VERSION:
        return f"{path} was built from another version of jaxinfer; {_REINSTALL}"
    library.jaxinfer_instruction_set.restype = library.jaxinfer_instruction_sets.restype = ctypes.c_char_p
    if wanted := os.environ.get("JAXINFER_CPU_ISA"):
        _select(library, wanted)
    return library


def _select(library: ctypes.CDLL, name: str) -> None:
    if not library.jaxinfer_select(name.strip().lower().encode()):
        choices = library.jaxinfer_instruction_sets().decode().replace(" ", ", ")
        raise UnsupportedError(f"JAXINFER_CPU_ISA={name} does not run on this processor; choose one of {choices}")


def load() -> ctypes.CDLL | None:
    opened = _open()
    return None if isinstance(opened, str) else opened


def missing_reason() -> str | None:
    opened = _open()
    return opened if isinstance(opened, str) else None


def require() -> ctypes.CDLL:
    opened = _open()
    if isinstance(opened, str):
        raise UnsupportedError(opened)
    return opened


def instruction_set() -> str:
    """The vector instructions in use."""
    return require().jaxinfer_instruction_set().decode()


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return require().jaxinfer_instruction_sets().decode().split()


def select(name: str) -> None:
    """Switches every later kernel call, compiled programs included, to one of `instruction_sets()`."""
    _select(require(), name)
