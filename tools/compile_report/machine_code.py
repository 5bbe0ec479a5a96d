"""What a compiled kernel's machine code says about its speed."""

import math
import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jaxinfer.tools.targets.compiler import Compiled, find_tool

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;\n]*)")
LOOPING_KERNELS = ("matmul", "attend")
WARP_GROUP_OPS = ("HGMMA", "IGMMA")
_TENSOR_OPS = ("HMMA", "IMMA", *WARP_GROUP_OPS)
# jax 0.11 words a launch in the second way.
_LAUNCH_FORMS = (
    re.compile(r"kernel=(\w+),.*blocks: \{(.*?)\}, threads/block: \{(.*?)\}.*shmem_bytes=(\d+)"),
    re.compile(r"(\w+) grid: \[(.*?)\] threads: \[(.*?)\].*shared_memory: (\d+)"),
)


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spilled_bytes: int  # its stack, which nothing but a spill uses
    shared_bytes: int
    blocks: int | None  # in one launch; Mosaic GPU does not say
    loops: tuple[Counter[str], ...]  # the opcodes of each innermost loop that feeds the tensor cores
    listing: str


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int  # in a block
    shared_bytes: int


def read_launch(thunk: str) -> Launch | None:
    """What one line of XLA's thunk sequence launches, if it is a kernel."""
    for form in _LAUNCH_FORMS:
        if match := form.search(thunk):
            blocks, threads = (math.prod(map(int, match[group].split(","))) for group in (2, 3))
            return Launch(match[1], blocks, threads, int(match[4]))
    return None


def count(opcodes: Counter[str], *names: str) -> int:
    """Instructions with one of these names, whatever their modifiers."""
    return sum(number for opcode, number in opcodes.items() if opcode.split(".")[0] in names)


def tensor_instructions(opcodes: Counter[str]) -> int:
    return count(opcodes, *_TENSOR_OPS)


def instructions_per_value(loop: Counter[str]) -> float:
    """A loop's instructions, over all threads, for each weight or cache entry that it multiplies by 8 tokens.

    The tensor instructions say how many those are, whatever the tile: m16n8k16 takes 16 x 16 values and 8 tokens.
    """
    values = 0
    for opcode, number in loop.items():
        if opcode.split(".")[0] in _TENSOR_OPS:
            shape = re.search(r"\.(16|8)(8)(\d+)", opcode) or re.search(r"\.(64)x(\d+)x(\d+)", opcode)
            if shape is None:
                raise ValueError(f"the shape of {opcode} is not known")
            rows, tokens, columns = map(int, shape.groups())
            values += number * min(rows, 16) * columns * tokens // 8  # four warps share a warp group's 64 rows
    return 32 * loop.total() / values


def loads_by_bits(opcodes: Counter[str]) -> Counter[int]:
    """How many loads from device memory there are of each size, in bits."""
    loads: Counter[int] = Counter()
    for opcode, number in opcodes.items():
        name, *modifiers = opcode.split(".")
        if name in ("LDG", "LDGSTS"):
            sizes = [int(size) for part in modifiers if (size := part.lstrip("US")).isdigit()]
            loads[sizes[0] if sizes else 32] += number
    return loads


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


def streaming_loops(listing: str) -> tuple[Counter[str], ...]:
    """A Triton kernel's loops over weights or pages: those that prefetch, or else the one that multiplies the most."""
    return inner_loops(listing) or tuple(sorted(inner_loops(listing, "LDG"), key=tensor_instructions)[-1:])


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
    return Kernel(name, registers, stack, shared, None, inner_loops(listing, "LDG"), listing)


def read_kernels(compiled: Compiled, prefixes: tuple[str, ...]) -> list[Kernel]:
    """The kernels whose names begin with one of `prefixes`, in the order of their first launch."""
    kernels = [_mosaic_kernel(name, stem) for name, stem in compiled.mosaic_dumps.items() if name.startswith(prefixes)]
    launches = {launch.kernel: launch for launch in map(read_launch, compiled.thunks.splitlines()) if launch}
    for name, (_, blocks, _, shared) in launches.items():
        if name.startswith(prefixes):
            binary = compiled.binaries.get(name) or _assemble(compiled, name)
            usage = _describe(binary, "-res-usage")
            listing = _describe(binary, "-sass") if name.startswith(LOOPING_KERNELS) else ""  # it takes a second
            registers, stack = (_number(rf"{resource}:(\d+)", usage) for resource in ("REG", "STACK"))
            kernels.append(Kernel(name, registers, stack, shared, blocks, streaming_loops(listing), listing))
    return kernels
