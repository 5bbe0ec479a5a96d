"""Compiles the runtime and the translated instructions with g++, and keeps the results by hash."""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import jax
from filelock import FileLock

SOURCES = Path(__file__).parent
_COMPILER = os.environ.get("CXX", "g++")
# PTX's integers wrap around, and its products are fused only where it says so.
_FLAGS = [
    "-std=c++20",
    "-O3",
    "-march=native",
    "-fPIC",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]
_HEADERS = "arithmetic.h", "collective.h", "memory.h", "warp_group.h"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def cache_folder(name: str) -> Path:
    """Apart from JAXINFER_CACHE_DIR, which the tests empty for each run."""
    folder = Path(os.environ.get("JAXINFER_PTX_CACHE") or Path.home() / ".cache" / "jaxinfer-ptx", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _toolchain() -> str:
    """The compiler's version, and what `-march=native` means here."""
    command = [_COMPILER, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull]
    return digest(_FLAGS, sorted(subprocess.check_output(command, text=True).splitlines()))


def _contents(pattern: str) -> list[str]:
    return [path.read_text() for path in sorted(SOURCES.glob(pattern))]


def _compile(target: Path, *arguments: object) -> Path:
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            draft = target.with_suffix(".draft")
            subprocess.run([_COMPILER, *_FLAGS, *map(str, arguments), "-o", draft], check=True)
            draft.replace(target)
    return target


@cache
def runtime() -> ctypes.CDLL:
    folder, headers = cache_folder("runtime"), _contents("runtime/*.h") + _contents("instructions/step.h")
    objects = []
    for source in sorted(SOURCES.glob("runtime/*.cpp")):
        # XLA's header takes long to optimize, and the handler does little.
        options = ["-O0", "-isystem", jax.ffi.include_dir()] if source.stem == "handler" else []
        name = digest(_toolchain(), headers, source.read_text(), options and jax.__version__)
        objects.append(_compile(folder / f"{name}.o", "-c", "-fvisibility-inlines-hidden", *options, source))
    library = _compile(folder / f"{digest(objects)}.so", "-shared", *objects)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # the instructions call into it


@cache
def _instruction_folder() -> Path:
    return cache_folder(f"instructions/{digest(_toolchain(), _contents('instructions/*.h'))}")


@cache
def _library(path: Path) -> ctypes.CDLL:
    runtime()
    return ctypes.CDLL(str(path))


def _symbol(statement: str) -> str:
    return f"instruction_{digest(statement)}"


def _find(statements: Iterable[str]) -> dict[str, int]:
    libraries = [_library(path) for path in sorted(_instruction_folder().glob("*.so"))]
    found = {}
    for statement in statements:
        symbol = _symbol(statement)
        if library := next((library for library in libraries if hasattr(library, symbol)), None):
            found[statement] = ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    return found


def functions(statements: set[str]) -> dict[str, int]:
    """The address of a function that executes each C++ statement. Only those never seen before are compiled."""
    found = _find(statements)
    if missing := sorted(statements - set(found)):
        lines = [*(f'#include "{header}"' for header in _HEADERS), "using namespace ptx;"]
        lines += [f'extern "C" void {_symbol(body)}(const Step& step) {{ {body}; }}' for body in missing]
        source = _instruction_folder() / f"{digest(missing)}.{os.getpid()}.cpp"
        source.write_text("\n".join(lines) + "\n")
        _compile(source.with_suffix(".so"), "-shared", "-I", SOURCES / "instructions", source)
        found |= _find(missing)
    return found
