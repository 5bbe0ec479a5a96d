"""Compiles the engine's steps for NVIDIA cards that need not be here, and reports on the machine code.

Nothing is run. It fails on a spilled register, on weights that are not loaded 128 bits at a time, on a decode loop too
long to keep up with an RTX 5060's memory, on a trip to the host, and on a copy of the cache or of a bank of weights.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from build_random_model import SHAPES, Shape, tensor_table

from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, ModelConfig
from jaxinfer.errors import JaxinferError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.quant.formats import FORMATS, Q4_K
from jaxinfer.quant.gpu_layout import STEP, TILE_ROWS
from jaxinfer.runtime.memory_plan import Sizes
from jaxinfer.targets import machine_code, step
from jaxinfer.targets.cards import CARDS, Card, find_card
from jaxinfer.targets.compiler import compile_traced

CONTEXT = 32_768
CHUNK, ROWS = 512, 32
STEPS = ["decode", "batch", "prefill"]
# What an RTX 5060 can issue for each thread while its memory delivers one Q4_K weight.
BUDGET = CARDS["rtx5060"].lanes_per_second / CARDS["rtx5060"].bandwidth * Q4_K.block_bytes / Q4_K.block_values
KERNEL_COLUMNS = ("Step", "Kernel", "Registers", "Spills", "Shared KiB", "Loads", "Tensor ops", "Instructions a value")
STEP_COLUMNS = (
    "Card",
    "Model",
    "Step",
    "Launches a layer",
    "Branches in a graph",
    "Scratch MiB",
    "Most registers",
    "Most shared KiB",
)


def describe(shape: Shape) -> tuple[ModelConfig, dict[str, TensorInfo]]:
    frequencies = tuple(shape.rope_base ** (-2 * i / shape.head_dim) for i in range(shape.head_dim // 2))
    sizes = shape.vocab_size, shape.width, shape.ffn_width, shape.layers, shape.heads, shape.kv_heads, shape.head_dim
    config = ModelConfig(shape.architecture, *sizes, shape.context, 1e-5, frequencies, num_loops=shape.num_loops)
    return config, {name: TensorInfo(FORMATS[kind.name], dims) for name, (dims, kind) in tensor_table(shape).items()}


def values_per_turn(kernel: machine_code.Kernel, tuning: Tuning, step: str, head_dim: int) -> int:
    """The weights or cache entries that a program unpacks in one turn of its loop."""
    if kernel.name.startswith("matmul"):
        return STEP * (
            TILE_ROWS if tuning.lowering == "mosaic" else (tuning.prefill if step == "prefill" else tuning.decode).rows
        )
    return 2 * PAGE_TOKENS * head_dim * (4 if tuning.lowering == "mosaic" else 1)


def per_value(kernel: machine_code.Kernel, loop: Counter[str], values: int) -> float:
    """Instructions of all threads for each weight or cache entry that one turn of the loop unpacks."""
    return loop.total() * kernel.threads / values


def kernel_faults(kernel: machine_code.Kernel, costs: list[float], is_decode: bool) -> Iterator[str]:
    if kernel.spilled_bytes:
        yield f"spills {kernel.spilled_bytes} bytes"
    if kernel.name.startswith(machine_code.LOOPING_KERNELS):
        if not kernel.loops:
            yield "has no loop that feeds the tensor cores"
        if any(not machine_code.load_widths(loop)[128] for loop in kernel.loops):
            yield "has a loop without 128-bit loads"
        if any(machine_code.count(loop, "HGMMA") for loop in kernel.loops):
            yield "has warp-group instructions, which sum in another order than a decode step's"
        if is_decode and max(costs, default=0) > BUDGET:
            yield f"takes {max(costs):.1f} instructions a value, and {BUDGET:.1f} is the most that memory hides"


def report(
    card: Card, shape: Shape, args: argparse.Namespace, folder: Path
) -> tuple[list[tuple], list[tuple], list[str]]:
    """Rows for the table of steps, rows for the table of kernels, and faults."""
    config, tensors = describe(shape)
    format, tuning = CACHE_FORMATS[args.kv_cache], step.card_backend(card, args.backend).tuning
    pages = format.pages_for(CONTEXT)
    programs = step.card_programs(card, config, tensors, Sizes(format, ROWS, CHUNK, ROWS, pages, pages), args.backend)
    keys = {"decode": ("decode", programs.widths[0]), "batch": ("decode", ROWS), "prefill": ("forward", CHUNK)}
    steps, kernels, faults = [], [], []
    for name in args.steps:
        where = f"{card.name}, {shape.title}, {name}:"
        compiled = compile_traced(card, programs.trace(*keys[name]), folder)
        faults += [f"{where} the host waits at {trip}" for trip in step.host_round_trips(compiled)]
        faults += [f"{where} {copy} is a copy" for copy in step.large_copies(compiled, programs.model, programs.pool)]
        found = machine_code.read_kernels(compiled, step.KERNEL_NAMES)
        for kernel in found:
            values = values_per_turn(kernel, tuning, name, config.head_dim)
            costs = [per_value(kernel, loop, values) for loop in kernel.loops]
            faults += [f"{where} {kernel.name} {fault}" for fault in kernel_faults(kernel, costs, name != "prefill")]
            widths = sorted({width for loop in kernel.loops for width in machine_code.load_widths(loop)}, reverse=True)
            tensor_ops = sorted({machine_code.tensor_instructions(loop) for loop in kernel.loops})
            span = dict.fromkeys(f"{cost:.1f}" for cost in (sorted(costs)[:1] + sorted(costs)[-1:]))
            resources = kernel.registers, kernel.spilled_bytes, round(kernel.shared_bytes / 1024)
            kernels.append(
                (name, kernel.name, *resources, *(", ".join(map(str, x)) for x in (widths, tensor_ops)), "-".join(span))
            )
        most = max(kernel.registers for kernel in found), round(max(kernel.shared_bytes for kernel in found) / 1024)
        scratch = round(compiled.memory.temp_size_in_bytes / 2**20)
        steps.append(
            (
                card.name,
                shape.title,
                name,
                step.launches_per_layer(compiled),
                sum(step.branches(compiled)),
                scratch,
                *most,
            )
        )
    return steps, kernels, faults


def table(columns: tuple[str, ...], rows: list[tuple]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", default=list(CARDS), metavar="CARD", help=", ".join(CARDS))
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--steps", nargs="+", default=STEPS, choices=STEPS, help="of 8, 32 and 512 tokens")
    parser.add_argument("--kv-cache", default="q4", choices=CACHE_FORMATS)
    parser.add_argument(
        "--backend", default="gpu", choices=["gpu", "mosaic"], help="mosaic: one architecture at a time"
    )
    args = parser.parse_args()
    all_steps, all_faults = [], []
    print("Compiled, not run.\n")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or equal kernels would differ in where they were called
    folder = tempfile.TemporaryDirectory()
    try:
        for card in [find_card(name) for name in args.cards]:
            for shape in (SHAPES[name] for name in args.models):
                steps, kernels, faults = report(card, shape, args, Path(folder.name))
                print(f"{card.name} ({card.architecture}), {shape.title}, {args.kv_cache} cache\n")
                print(table(KERNEL_COLUMNS, kernels), *faults, sep="\n", flush=True)
                all_steps += steps
                all_faults += faults
    except JaxinferError as error:
        sys.exit(str(error))
    print(table(STEP_COLUMNS, all_steps), f"{len(all_faults)} faults", sep="\n")
    return bool(all_faults)


if __name__ == "__main__":
    sys.exit(main())
