"""The faults that show in a compiled program's HLO and in its sequence of launches."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

import jax

from jaxinfer.runtime.programs import TOKEN_LOOP
from jaxinfer.tools.targets.compiler import Compiled

_HLO_TYPES = {"int32": "s32", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}
_RESULT = re.compile(r"^\s*(?:ROOT )?%?(\S+) = (\w+)\[([\d,]+)\]\S* ([\w-]+)\(", re.MULTILINE)
_NO_NEW_BUFFER = {"parameter", "get-tuple-element", "bitcast", "custom-call"}  # a kernel's aliased result included
_SMALL = 1 << 18  # elements; an array this small may have the size of an activation by chance


def _thunks(compiled: Compiled) -> list[tuple[int, str]]:
    """Each thunk's indentation and description."""
    return [(len(indent), text) for indent, text in re.findall(r"(?m)^( *)\d+: (k.*)", compiled.thunks)]


def branches(compiled: Compiled) -> Iterator[bool]:
    """For each conditional, whether it lies in a CUDA graph, where the card decides it."""
    graph = None
    for depth, text in _thunks(compiled):
        if graph is None or depth <= graph:
            graph = depth if text.startswith("kCommandBuffer") else None
        if text.startswith("kConditional"):
            yield graph is not None


def host_round_trips(compiled: Compiled) -> list[str]:
    """Where the host waits for the card: a branch outside a CUDA graph, a loop of unknown length, or a callback.

    The decode loop's test, once a token, is left out: it is the price of launching no empty steps.
    """
    found = ["a branch outside a CUDA graph" for in_graph in branches(compiled) if not in_graph]
    for line in compiled.hlo.splitlines():
        open_ended = " while(" in line and "known_trip_count" not in line and f'/{TOKEN_LOOP}/while"' not in line
        if open_ended or re.search(r" (infeed|outfeed|send|recv)\(|python_\w*callback", line):
            source = re.search(r'op_name="([^"]*)"', line)
            found.append(source[1] if source else line.split("=")[0].strip())
    return found


def rematerialized(compiled: Compiled) -> list[str]:
    """The instructions that XLA repeats because it thinks that the program will not fit.

    Another pass gives each loop its own array of zeros, and names those `.rematerialized`. They are no sign of that.
    """
    return re.findall(r"(?m)^\s*(?:ROOT )?%?(\S+\.remat(?!erialized)\S*) = ", compiled.hlo)


def large_copies(compiled: Compiled, *trees: object) -> list[str]:
    """The instructions that make a new array like one in `trees`, such as the pool, with its axes in any order."""

    def outline(dtype: str | None, shape: Iterable[int], is_copy: bool) -> tuple[object, ...]:
        axes = sorted(size for size in shape if size > 1)
        return dtype, is_copy, *([math.prod(axes)] if is_copy else axes)  # a plain copy may follow a reshape

    leaves = [leaf for leaf in jax.tree.leaves(trees) if leaf.size >= _SMALL]
    known = {
        outline(_HLO_TYPES.get(leaf.dtype.name), leaf.shape, is_copy) for leaf in leaves for is_copy in (False, True)
    }
    return [
        f"{name} ({opcode}, {dtype}[{shape}])"
        for name, dtype, shape, opcode in _RESULT.findall(compiled.hlo)
        if opcode not in _NO_NEW_BUFFER
        and not re.search("scatter|dynamic.update.slice", name)  # these work in place, on a copy if they need one
        and outline(dtype, map(int, shape.split(",")), opcode == "copy") in known
    ]


def launches_per_layer(compiled: Compiled) -> int:
    """Kernels in the loop that holds the first matmul. A branch counts as one."""
    thunks = _thunks(compiled)
    middle = next(i for i, (_, text) in enumerate(thunks) if re.search(r"[= ]matmul|^kCustomCall", text))
    first = max(i for i in range(middle) if thunks[i][1].startswith("kWhile") and thunks[i][0] < thunks[middle][0])
    launches, branch = 0, math.inf
    for depth, text in takewhile(lambda thunk: thunk[0] > thunks[first][0], thunks[first + 2 :]):  # past the condition
        if depth <= branch:
            launches += text.startswith(("kCustom", "kKernel", "kCopy", "kConditional"))
            branch = depth if text.startswith("kConditional") else math.inf
    return launches
