"""Loads a kernel into the runtime, and calls it from a JAX program on the CPU."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np

from tools.ptx import build
from tools.ptx.parser import Instruction, Kernel, UnknownInstruction, parse
from tools.ptx.registers import RegisterFile
from tools.ptx.translate import Flow, translate

# As in runtime/global_memory.h and runtime/shared_memory.h.
_ARRAY_SHIFT, _ARRAY_OFFSET, _SHARED_START = 40, 256, 1024
# `Instruction` in runtime/machine.h.
_INSTRUCTION = np.dtype(
    [("execute", np.uintp), *((name, np.int32) for name in ("flow", "guard", "negated", "target", "operand", "line"))]
)


class _Kernel(ctypes.Structure):
    """`Kernel` in runtime/machine.h."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "source", "code", "operands", "constants", "variables")),
        *((name, ctypes.c_int32) for name in ("constant_count", "register_count")),
        *((name, ctypes.c_int32) for name in ("variable_bytes", "shared_bytes", "local_bytes")),
        *((name, ctypes.c_int32 * 3) for name in ("grid", "threads")),
    )


@dataclass(frozen=True)
class Launch:
    ptx: str
    grid: tuple[int, ...]  # x, y and z
    threads: tuple[int, ...]
    shared_bytes: int  # dynamic
    arguments: tuple[int, ...]  # the array of each parameter, counting through the inputs and then the outputs
    origin: str = ""  # where a person finds the PTX


def _array_address(index: int) -> int:
    return ((index + 1) << _ARRAY_SHIFT) + _ARRAY_OFFSET


def _lay_out(kernel: Kernel, spaces: tuple[str, ...], start: int) -> tuple[dict[str, int], bytes]:
    """The addresses of the variables in these spaces, and their bytes. Dynamic shared memory follows the rest."""
    addresses, data = {}, b""
    for name, variable in sorted(kernel.variables.items(), key=lambda item: item[1].size == 0):
        if variable.space in spaces:
            data += bytes(-len(data) % variable.alignment)
            addresses[name] = start + len(data)
            data += variable.data.ljust(variable.size, b"\0")
    return addresses, data


def _launch_symbols(kernel: Kernel, launch: Launch) -> dict[str, int]:
    symbols = dict(zip(kernel.parameters, map(_array_address, launch.arguments), strict=True))
    for name, sizes in ("%nctaid", launch.grid), ("%ntid", launch.threads):
        symbols |= {f"{name}.{axis}": size for axis, size in zip("xyz", sizes, strict=True)}
    return symbols | {"%threads": math.prod(launch.threads), "WARP_SZ": 32}


def _assemble(launch: Launch, arrays: int) -> _Kernel:
    kernel = parse(launch.ptx)
    kernel.code.append(Instruction("ret", [], None, False, 0))
    code = [translate(instruction) for instruction in kernel.code]
    shared_symbols, shared = _lay_out(kernel, ("shared",), _SHARED_START)
    local_symbols, local = _lay_out(kernel, ("local",), 0)
    global_symbols, variables = _lay_out(kernel, ("global", "const"), _array_address(arrays))
    symbols = _launch_symbols(kernel, launch) | shared_symbols | local_symbols | global_symbols
    registers = RegisterFile(kernel, code, symbols)
    functions = build.functions({translation.statement for _, translation in code})

    rows: list[tuple[int, ...]] = []
    operands: list[int] = []
    for instruction, (flow, translation) in zip(kernel.code, code, strict=True):
        guard = registers[instruction.guard] if instruction.guard else -1, instruction.guard_is_negated
        target = kernel.labels[str(instruction.operands[0])] if flow == Flow.BRANCH else 0
        rows.append((functions[translation.statement], flow, *guard, target, len(operands), instruction.line))
        operands += [registers[operand] for operand in (*translation.results, *translation.sources)]
    tables = np.array(rows, _INSTRUCTION), np.array(operands, np.int32), np.array(registers.constants, np.uint32)
    return _Kernel(
        f"{kernel.name} {launch.origin}".strip().encode(),
        launch.ptx.encode(),
        *(table.tobytes() for table in tables),
        variables,
        len(registers.constants),
        registers.size,
        len(variables),
        len(shared) + launch.shared_bytes,
        len(local),
        launch.grid,
        launch.threads,
    )


@cache
def _runtime() -> ctypes.CDLL:
    runtime = build.runtime()
    runtime.ptx_launch_count.restype = ctypes.c_uint64
    jax.ffi.register_ffi_target("ptx_launch", jax.ffi.pycapsule(runtime.ptx_launch), platform="cpu")
    return runtime


@cache
def _load(launch: Launch, arrays: int) -> tuple[str, _Kernel]:
    """The kernel's key in the runtime, and the kernel, which this cache keeps alive."""
    try:
        key, kernel = build.digest(launch, arrays), _assemble(launch, arrays)
    except UnknownInstruction as error:
        raise UnknownInstruction(f"{error} {launch.origin}".strip()) from None
    _runtime().ptx_register(key.encode(), ctypes.byref(kernel))
    return key, kernel


def execute(
    launch: Launch, inputs: Sequence[Any], outputs: Sequence[Any], aliases: Mapping[int, int] | None = None
) -> Sequence[jax.Array]:
    """Returns arrays like `outputs`. `aliases` maps an input to the output that updates it in place.

    A fault raises `jax.errors.JaxRuntimeError`, at the latest when a result is read.
    """
    aliases = dict(aliases or {})
    as_input = {len(inputs) + output: input for input, output in aliases.items()}
    launch = replace(launch, arguments=tuple(as_input.get(index, index) for index in launch.arguments))
    key, _ = _load(launch, len(inputs) + len(outputs))
    shapes = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
    return jax.ffi.ffi_call("ptx_launch", shapes, input_output_aliases=aliases)(*inputs, kernel=key)


def launch_count() -> int:
    """How many kernels this process has executed."""
    return _runtime().ptx_launch_count()
