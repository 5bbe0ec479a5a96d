"""What a compiled kernel's machine code says about its speed."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jaxinfer.targets.compiler import Compiled, find_tool

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;\n]*)")
LOOPING_KERNELS = ("matmul", "attend")
_MOSAIC_THREADS = 128
_TENSOR_OPS = ("HMMA", "HGMMA")


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spilled_bytes: int  # its stack, which nothing but a spill uses
    shared_bytes: int
    threads: int
    loops: tuple[Counter[str], ...]  # the opcodes of each innermost loop that feeds the tensor cores
    listing: str


def count(opcodes: Counter[str], *names: str) -> int:
    """Instructions with one of these names, whatever their modifiers."""
    return sum(number for opcode, number in opcodes.items() if opcode.split(".")[0] in names)


def tensor_instructions(opcodes: Counter[str]) -> int:
    return count(opcodes, *_TENSOR_OPS)


def load_widths(opcodes: Counter[str]) -> Counter[int]:
    """How many loads from device memory there are of each width, in bits."""
    widths: Counter[int] = Counter()
    for opcode, number in opcodes.items():
        name, *modifiers = opcode.split(".")
        if name in ("LDG", "LDGSTS"):
            sizes = [int(size) for part in modifiers if (size := part.lstrip("US")).isdigit()]
            widths[sizes[0] if sizes else 32] += number
    return widths


def inner_loops(listing: str, load: str = "LDGSTS") -> tuple[Counter[str], ...]:
    """A loop runs from the target of a backward branch to that branch. It counts if it has such a `load`."""
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in _INSTRUCTION.findall(listing)]
    loops = {}
    for address, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode.startswith("BRA") else None
        if target and (start := int(target[1], 16)) < address:
            opcodes = Counter(name for at, name, _ in code if start <= at <= address)
            if tensor_instructions(opcodes) and count(opcodes, load):
                loops[start, address] = opcodes
    return tuple(
        opcodes
        for span, opcodes in loops.items()
        if not any(other != span and span[0] <= other[0] and other[1] <= span[1] for other in loops)
    )


def _run(tool: str, *arguments: str | Path) -> str:
    path = os.pathsep.join([str(Path(find_tool("nvdisasm") or ".").parent), os.environ.get("PATH", "")])
    command = [find_tool(tool) or tool, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | {"PATH": path})
    return done.stdout + done.stderr


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output has changed: nothing matches {pattern!r}")
    return int(match[1])


def _assemble(compiled: Compiled, name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(next(ptx for ptx in compiled.ptx if f".entry {name}(" in ptx))
        _run("ptxas", f"-arch={compiled.card.architecture}", "-e", name, source, "-o", binary)
        return binary.read_bytes()


@cache
def _describe(binary: bytes, *options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(binary)
        return _run("cuobjdump", *options, Path(folder, "kernel.cubin"))


def _mosaic_kernel(name: str, stem: Path) -> Kernel:
    report, listing = (Path(f"{stem}.{suffix}").read_text() for suffix in ("ptxas", "sass_ctrl"))
    # These are numbered as kernels are lowered, not compiled, so take the most that any kernel of this name asks for.
    namesakes = stem.parent.glob(f"{stem.name.rpartition('_')[0]}_[0-9]*.resources.txt")
    labels = dict(re.findall(r"(?m)^(\.L\w+):\n(?:\.L\w+:\n)*.*?/\*([0-9a-f]+)\*/", listing))
    listing = re.sub(r"`\((\.L\w+)\)", lambda match: f"0x{labels.get(match[1], 'ffffff')}", listing)
    registers, stack = _number(r"Used (\d+) registers", report), _number(r"(\d+) bytes stack frame", report)
    shared = max(_number(r"smem_scratch_bytes=(\d+)", path.read_text()) for path in namesakes)
    return Kernel(name, registers, stack, shared, _MOSAIC_THREADS, inner_loops(listing, "LDG"), listing)


def read_kernels(compiled: Compiled, prefixes: tuple[str, ...]) -> list[Kernel]:
    """The kernels whose names begin with one of `prefixes`, in the order of their first launch."""
    kernels = [_mosaic_kernel(name, stem) for name, stem in compiled.mosaic_dumps.items() if name.startswith(prefixes)]
    for name, (threads, shared) in _launches(compiled).items():
        if name.startswith(prefixes):
            binary = compiled.binaries.get(name) or _assemble(compiled, name)
            usage = _describe(binary, "-res-usage")
            listing = _describe(binary, "-sass") if name.startswith(LOOPING_KERNELS) else ""  # it takes a second
            registers, stack = (_number(rf"{resource}:(\d+)", usage) for resource in ("REG", "STACK"))
            kernels.append(Kernel(name, registers, stack, shared, threads, inner_loops(listing), listing))
    return kernels


def _launches(compiled: Compiled) -> dict[str, tuple[int, int]]:
    """Each kernel's threads and bytes of shared memory."""
    found = re.findall(r"kernel=(\w+),.*threads/block: \{(\d+).*shmem_bytes=(\d+)", compiled.thunks)
    return {name: (int(threads), int(shared)) for name, threads, shared in found}
