"""The engine's real programs, compiled for a card, and the faults that show in them."""

import math
import re
from collections.abc import Mapping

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


def host_round_trips(compiled: Compiled) -> list[str]:
    """Where the host may have to wait for the card: it decides any branch or open loop outside a CUDA graph."""
    found = []
    for line in compiled.hlo.splitlines():
        open_ended = " while(" in line and "known_trip_count" not in line
        if open_ended or re.search(r" (conditional|infeed|outfeed|send|recv)\(|python_\w*callback", line):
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
    lines = compiled.thunks.splitlines()
    middle = next(i for i, line in enumerate(lines) if "kernel=attend" in line)
    depths = [len(line) - len(line.lstrip()) for line in lines]
    first = next((i for i in range(middle, -1, -1) if depths[i] < depths[middle]), -1)
    last = next((i for i in range(middle, len(lines)) if depths[i] < depths[middle]), len(lines))
    return sum(bool(line.strip()) for line in lines[first + 1 : last])
