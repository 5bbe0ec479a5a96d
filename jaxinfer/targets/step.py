"""The engine's real programs, compiled for a card, and the faults that show in them."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

import jax

from jaxinfer.config import ModelConfig
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.ops import gpu
from jaxinfer.ops.dispatch import Backend
from jaxinfer.runtime.memory_plan import Sizes
from jaxinfer.runtime.programs import Programs
from jaxinfer.targets.cards import Card
from jaxinfer.targets.compiler import Compiled, described_device

KERNEL_NAMES = ("matmul", "scale_rows", "rms_norm", "attend", "merge_parts", "pack", "append")
_HLO_TYPES = {"int32": "s32", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}
_RESULT = re.compile(r"^\s*(?:ROOT )?%?(\S+) = (\w+)\[([\d,]+)\]\S* ([\w-]+)\(", re.MULTILINE)
_NO_NEW_BUFFER = {"parameter", "get-tuple-element", "bitcast", "custom-call"}  # a kernel's aliased result included
_SMALL = 1 << 18  # elements; an array this small may have the size of an activation by chance


def card_backend(card: Card) -> Backend:
    """The back end that `LLM` would choose on this card."""
    return Backend("gpu", tuning=gpu.tuning_for(card.sm, card.cores))


def card_programs(card: Card, config: ModelConfig, tensors: Mapping[str, TensorInfo], sizes: Sizes) -> Programs:
    """Pass `.trace(*key)` of the result to `compiler.compile_traced`."""
    return Programs(abstract_model(config, tensors, card_backend(card)), sizes, described_device(card))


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
    """Where the host waits for the card: a branch outside a CUDA graph, a loop of unknown length, or a callback."""
    found = ["a branch outside a CUDA graph" for in_graph in branches(compiled) if not in_graph]
    for line in compiled.hlo.splitlines():
        open_ended = " while(" in line and "known_trip_count" not in line
        if open_ended or re.search(r" (infeed|outfeed|send|recv)\(|python_\w*callback", line):
            source = re.search(r'op_name="([^"]*)"', line)
            found.append(source[1] if source else line.split("=")[0].strip())
    return found


def large_copies(compiled: Compiled, *trees: object) -> list[str]:
    """The instructions that make a new array with the type and size of one in `trees`, such as a bank or the pool."""
    sizes = {(_HLO_TYPES.get(leaf.dtype.name), math.prod(leaf.shape)) for leaf in jax.tree.leaves(trees)}
    return [
        f"{name} ({opcode}, {dtype}[{shape}])"
        for name, dtype, shape, opcode in _RESULT.findall(compiled.hlo)
        if opcode not in _NO_NEW_BUFFER
        and (size := math.prod(map(int, shape.split(",")))) >= _SMALL
        and (dtype, size) in sizes
    ]


def launches_per_layer(compiled: Compiled) -> int:
    """Kernels in the innermost loop that holds the attention."""
    thunks = _thunks(compiled)
    middle = next(i for i, (_, text) in enumerate(thunks) if "kernel=attend" in text)
    first = max(i for i in range(middle) if thunks[i][1].startswith("kWhile") and thunks[i][0] < thunks[middle][0])
    body = takewhile(lambda thunk: thunk[0] > thunks[first][0], thunks[first + 2 :])  # after the loop's condition
    return sum(text.startswith(("kCustom", "kKernel", "kCopy")) for _, text in body)
