"""Compiles the plan that `LLM()` picks on NVIDIA cards that need not be here, and reports on the machine code.

Nothing is run. It fails on whatever passes `LIMITS`, a spilled register, weights that are not loaded 128 bits at a
time, a trip to the host, a copy of the cache or of a bank of weights, and a program that XLA finds too large.

The first card gets every plan whole. The others leave out what was compiled for their architecture already.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
sys.path.append(str(Path(__file__).resolve().parents[1]))  # for `tools`

import jax
from build_random_model import MIXED_SHAPES, SHAPES, Shape, tensor_table

from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import JaxinferError
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.planner.planning import Options
from jaxinfer.quant.formats import FORMATS
from jaxinfer.quant.gpu_layout import STEP
from jaxinfer.runtime.programs import DECODE, FORWARD, LOGITS, SAMPLE, STORE
from jaxinfer.tools.doctor.cases import kernel_names
from jaxinfer.tools.targets.cards import CARDS, Card, find_card
from jaxinfer.tools.targets.compiler import Compiled, card_backend, compile_traced
from tools.compile_report import hlo, machine_code
from tools.compile_report.machine_code import Kernel
from tools.compile_report.plan import (
    attention_program,
    card_plan,
    offload_programs,
    plan_programs,
    streaming_programs,
    tree_bytes,
)


class Limits(NamedTuple):
    launches: float  # in a layer
    block_ratio: float  # attention blocks launched for one long sequence, over those that have work
    attention_kib: float  # of shared memory
    q4_k_instructions: float  # for a weight, in decode
    instructions: float  # for any weight or cache entry in decode: what an RTX 5060 issues while a Q4_K weight arrives
    wide_heads: tuple[int, ...]  # sizes that need a kernel, besides the models' own


LIMITS = {
    "triton": Limits(10, 2, 48, 3.5, 12, (256, 512)),
    "mosaic": Limits(math.inf, math.inf, 48, math.inf, 12, (256,)),
}
_MOSAIC_NOTE = (
    "Mosaic GPU fuses nothing, and is not held to the RTX 5060's limits on launches, attention blocks and Q4_K "
    "instructions"
)
STEPS = {
    "decode": "the narrowest batch",
    "batch": "the widest",
    "prefill": "a whole chunk",
    "spilled": "the programs for pages on the host, if the plan has any",
    "streamed": "those for experts that a prefill brings from RAM, if it has any",
    "formats": "attention in the other cache formats",
    "heads": "attention with wide heads",
}
KERNEL_COLUMNS = "Step,Kernel,Blocks,Registers,Spills,Shared KiB,Loads,Tensor ops,Instructions a value"
STEP_COLUMNS = (
    "Card,Model,Step,Launches a layer,Attention blocks launched / with work,Q4_K instructions a weight,"
    "Attention's shared KiB,Spills,Most registers,Scratch MiB"
)
_NOT_ATTENTION = ("matmul", "experts", "route", "scale_rows", "rms_norm")
_DECODE_TILE = 16  # tokens that share the unpacking of a weight


class Program(NamedTuple):
    name: str
    traced: Any
    tokens: int
    has_layers: bool = False  # it runs the whole stack of them
    has_attention: bool = True


def describe(shape: Shape) -> SimpleNamespace:
    tensors = {name: TensorInfo(FORMATS[kind.name], dims) for name, (dims, kind) in tensor_table(shape).items()}
    return SimpleNamespace(config=shape.spec().config, tensors=tensors)


def costs(kernel: Kernel) -> list[float]:
    return sorted(map(machine_code.instructions_per_value, kernel.loops))


def q4_k_cost(kernels: list[Kernel]) -> float | None:
    """In a kernel that reads Q6_K too, Q4_K has the cheapest loop."""
    found = []
    for kernel in kernels:
        formats = set(re.findall(r"q\d_[k01]|b?f\d\d", kernel.name))
        if kernel.name.startswith("matmul") and "q4_k" in formats:
            found += costs(kernel) if len(formats) == 1 else costs(kernel)[:1]
    return max(found, default=None)


def kernel_faults(kernel: Kernel, tokens: int, is_decode: bool, limits: Limits) -> Iterator[str]:
    if kernel.spilled_bytes:
        yield f"spills {kernel.spilled_bytes} bytes"
    if not kernel.name.startswith(_NOT_ATTENTION) and kernel.shared_bytes > limits.attention_kib * 1024:
        yield f"takes {kernel.shared_bytes / 1024:.1f} KiB of shared memory, over {limits.attention_kib}"
    if not kernel.name.startswith(machine_code.LOOPING_KERNELS):
        return
    if not kernel.loops:
        yield "has no loop that feeds the tensor cores"
    if any(not machine_code.loads_by_bits(loop)[128] for loop in kernel.loops):
        yield "has a loop without 128-bit loads"
    if any(machine_code.count(loop, *machine_code.WARP_GROUP_OPS) for loop in kernel.loops):
        yield "has warp-group instructions, which sum in another order than a decode step's"
    eights = math.ceil(min(tokens, _DECODE_TILE) / 8) if kernel.name.startswith("matmul") else 1
    if is_decode and (cost := eights * max(costs(kernel), default=0)) > limits.instructions:
        yield f"takes {cost:.1f} instructions a value, and {limits.instructions} is the most that memory hides"


def kernel_row(kernel: Kernel) -> tuple:
    load_bits = sorted({bits for loop in kernel.loops for bits in machine_code.loads_by_bits(loop)}, reverse=True)
    tensor_ops = sorted({machine_code.tensor_instructions(loop) for loop in kernel.loops})
    span = "-".join(dict.fromkeys(f"{cost:.2f}" for cost in costs(kernel)[:1] + costs(kernel)[-1:]))
    resources = kernel.blocks, kernel.registers, kernel.spilled_bytes, round(kernel.shared_bytes / 1024)
    return kernel.name, *resources, *(", ".join(map(str, numbers)) for numbers in (load_bits, tensor_ops)), span


class Report:
    """One model's plan on one card."""

    def __init__(self, card: Card, shape: Shape, args: argparse.Namespace, workshop: Path) -> None:
        self.card, self.shape, self.args, self.workshop = card, shape, args, workshop
        self.model, self.tuning = describe(shape), card_backend(card, args.backend).tuning
        self.limits = LIMITS[self.tuning.lowering]
        self.plan = card_plan(card, self.model, Options(args.context, args.kv_cache), args.backend)
        self.programs = plan_programs(card, self.model, self.plan, args.backend)
        self.steps: list[tuple] = []
        self.kernels: list[tuple] = []
        self.faults: list[str] = []
        self.notes = [f"{card.name}: {_MOSAIC_NOTE}"] if self.tuning.lowering == "mosaic" else []

    def _tokens(self, name: str) -> int | None:
        rows = self.programs.row_counts
        return {"decode": rows[0], "batch": rows[-1], "prefill": self.plan.sizes.chunk}.get(name)

    def signature(self, name: str) -> tuple:
        """Steps with one signature differ only in counts of cores, pages and token ids, or in the cache format.

        The "formats" step covers the last.
        """
        shape, sizes = self.shape, self.plan.sizes
        if name == "heads":
            return name, self.card.architecture
        largest = max(map(tree_bytes, jax.tree.leaves(self.programs.state)))
        has_long_offsets = largest > 2**32 or self.tuning.lowering == "mosaic"
        attention = name, self.card.architecture, shape.heads, shape.kv_heads, shape.head_dim, has_long_offsets
        if name == "formats":
            return attention
        uses_host = bool(sizes.host_pages) if name == "spilled" else sizes.always_uses_host
        return *attention, shape.width, shape.ffn_width, self._tokens(name), uses_host

    def programs_of(self, name: str, with_sampler: bool) -> Iterator[Program]:
        """The sampler has no Pallas kernel, and takes twice as long to compile as the rest of a step."""
        config, sizes, tokens = self.model.config, self.plan.sizes, self._tokens(name)
        if name == "spilled":
            yield from self._spilled_programs()
        elif name == "streamed":
            for label, traced in streaming_programs(self.programs, self.model):
                yield Program(f"streamed prefill: {label}", traced, sizes.chunk, has_attention=False)
        elif name == "formats":
            others = [other for other in CACHE_FORMATS if other != sizes.format.name]
            for geometry, slots in config.pools.items():
                yield from self._attention(config.heads, geometry, slots, others)
        elif name == "heads":
            for size in self.limits.wide_heads:
                yield from self._attention(8, PageGeometry(2, size), 1, self.args.wide_caches)
        elif name != "prefill" and with_sampler and not sizes.always_uses_host:
            yield Program(name, self.programs.trace(DECODE, tokens), tokens, has_layers=True)
        else:
            if sizes.always_uses_host:  # the embedding is on the host, so each token is a call and a sample
                _, traced, _ = next(offload_programs(self.programs, self.model, tokens))
            else:
                traced = self.programs.trace(FORWARD, tokens)
            yield Program(name, traced, tokens, has_layers=True)
            if name == "prefill" and self.programs.skips_layers:
                yield Program("prefill: store", self.programs.trace(STORE, tokens), tokens)
            if name != "prefill":
                head = SAMPLE if with_sampler else LOGITS
                yield Program(f"{name}: {head.name}", self.programs.trace(head, tokens), tokens, has_attention=False)

    def _spilled_programs(self) -> Iterator[Program]:
        sizes = self.plan.sizes
        for label, tokens in {"decode": 1, "prefill": sizes.chunk}.items() if sizes.host_pages else ():
            for name, traced, _ in offload_programs(self.programs, self.model, tokens):
                # The first is for steps with no page on the host; in decode, the CPU attends to those that are.
                if name != "run_resident" and not (label == "decode" and name.startswith("attend_to_older")):
                    yield Program(f"spilled {label}: {name}", traced, tokens, has_attention="attend" in name)

    def _attention(self, heads: int, geometry: PageGeometry, slots: int, formats: list[str]) -> Iterator[Program]:
        own = self.plan.sizes
        for format in map(CACHE_FORMATS.get, formats):
            pages = own.device_pages * own.format.slot_bytes(geometry) // format.slot_bytes(geometry)  # as much memory
            sizes = replace(own, format=format, device_pages=pages)
            # Mosaic GPU's prefill runs the decode kernels.
            for label in ("decode",) if self.tuning.lowering == "mosaic" else ("decode", "prefill"):
                tokens = self._tokens(label)
                traced = attention_program(self.card, heads, geometry, slots, sizes, tokens, self.args.backend)
                yield Program(f"{format.name} heads of {geometry.head_dim}, {label}", traced, tokens)

    def add(self, program: Program) -> None:
        where = f"{self.card.name}, {self.shape.title}, {program.name}:"
        calls = kernel_names(program.traced.jaxpr.jaxpr)  # the call to the experts in RAM is no kernel
        names = tuple(name.removeprefix("Pallas ") for name in calls if name.startswith("Pallas "))
        if program.has_attention and not any(name.startswith("attend") for name in names):
            self.faults.append(f"{where} attention falls to the reference")
            return
        compiled = compile_traced(self.card, program.traced, self.workshop)
        kernels = machine_code.read_kernels(compiled, names)
        if missing := [name for name in names if not any(kernel.name.startswith(name) for kernel in kernels)]:
            raise ValueError(f"{where} the compiler's output has changed, and does not show {missing[0]}")
        self.kernels += [(program.name, *kernel_row(kernel)) for kernel in kernels]
        faults = list(self._program_faults(program, compiled))
        for kernel in kernels:
            found = kernel_faults(kernel, program.tokens, "prefill" not in program.name, self.limits)
            faults += [f"{kernel.name} {fault}" for fault in found]
        figures = self._figures(program, compiled, kernels, faults)
        self.steps.append((self.card.name, self.shape.title, program.name, *figures))
        self.faults += [f"{where} {fault}" for fault in faults]

    def _program_faults(self, program: Program, compiled: Compiled) -> Iterator[str]:
        yield from (f"the host waits at {trip}" for trip in hlo.host_round_trips(compiled))
        if not program.name.startswith("streamed"):  # that has neither the model nor the state to copy
            copies = hlo.large_copies(compiled, self.programs.model, self.programs.state)
            yield from (f"{copy} is a copy" for copy in copies)
        yield from (f"XLA computes {name} twice to save memory" for name in hlo.rematerialized(compiled))
        if (excess := compiled.device_bytes - self.plan.memory + self.plan.device["reserve"]) > 0:
            yield f"it needs {excess / 2**20:.1f} MiB more than the card has"

    def _figures(self, program: Program, compiled: Compiled, kernels: list[Kernel], faults: list[str]) -> tuple:
        """The rest of a row of STEP_COLUMNS. Figures that pass their limits are added to `faults`."""
        limits, launches, blocks, q4_k = self.limits, None, None, None
        alike = len(set(self.model.config.layer_specs)) == 1  # or no one layer's launches stand for the rest
        if alike and program.has_layers and (launches := hlo.launches_per_layer(compiled)) > limits.launches:
            excess = f"a layer takes {launches} launches, over {limits.launches}"
            if launches == limits.launches + 1 and (rows := self.tuning.tile(program.tokens, set()).rows) < STEP:
                reason = f"That limit is the RTX 5060's: tiles of {rows} rows cannot write the next matmul's operand"
                self.notes.append(f"{self.card.name}, {program.name}: {excess}. {reason}")
            else:
                faults.append(excess)
        if program.name == "decode":  # one sequence runs this program
            launched = sum(kernel.blocks or 0 for kernel in kernels if alike and kernel.name.startswith("attend"))
            # A long context gives each KV head work in every lane, and in its exact tokens.
            working = min(launched, self.model.config.kv_heads * (self.tuning.lanes + 1))
            blocks, q4_k = f"{launched} / {working}" if launched else None, q4_k_cost(kernels)
            if launched > limits.block_ratio * working:
                faults.append(f"one sequence launches {launched} attention blocks, and {working} have work")
            if q4_k is None or q4_k > limits.q4_k_instructions:
                faults.append(
                    f"a Q4_K weight takes {q4_k or math.nan:.2f} instructions, over {limits.q4_k_instructions}"
                )
        shared = [round(k.shared_bytes / 1024) for k in kernels if not k.name.startswith(_NOT_ATTENTION)]
        return (
            launches,
            blocks,
            q4_k and f"{q4_k:.2f}",
            max(shared, default=None),
            sum(kernel.spilled_bytes for kernel in kernels),
            max((kernel.registers for kernel in kernels), default=None),
            round(compiled.memory.temp_size_in_bytes / 2**20),
        )


def table(columns: str, rows: list[tuple]) -> str:
    lines = [columns.split(","), ["---"] * len(columns.split(",")), *rows]
    return "\n".join(f"| {' | '.join('' if cell is None else str(cell) for cell in line)} |" for line in lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    cards = sorted(CARDS, key=lambda name: name != "rtx5060")
    parser.add_argument("--cards", nargs="+", default=cards, metavar="CARD", help=", ".join(cards))
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES | MIXED_SHAPES)
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in STEPS.items())
    parser.add_argument("--steps", nargs="+", default=list(STEPS), choices=STEPS, help=meanings)
    parser.add_argument("--context", type=int)
    parser.add_argument("--kv-cache", default="auto", choices=["auto", *CACHE_FORMATS])
    parser.add_argument(
        "--wide-caches", nargs="+", default=list(CACHE_FORMATS), choices=CACHE_FORMATS, help="for heads"
    )
    parser.add_argument(
        "--backend", default="gpu", choices=["gpu", "mosaic"], help="mosaic: one architecture at a time"
    )
    args = parser.parse_args()
    all_steps, all_faults, all_notes, done = [], [], [], set()
    print("Compiled, not run. Instructions are for each value and 8 tokens.\n")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or equal kernels would differ in where they were called
    folder = tempfile.TemporaryDirectory()
    try:
        for number, card in enumerate([find_card(name) for name in args.cards]):
            for model in args.models:
                report = Report(card, (SHAPES | MIXED_SHAPES)[model], args, Path(folder.name))
                print(f"{card.name} ({card.architecture}), {report.shape.title}: {report.plan}\n", flush=True)
                for name in args.steps:
                    if report.signature(name) in done and (number or name in ("formats", "heads")):
                        print(f"{name}: left out, since one like it was compiled above")
                        continue
                    for program in report.programs_of(name, with_sampler=not number or card.architecture not in done):
                        report.add(program)
                    done |= {report.signature(name), card.architecture}
                print("", table(KERNEL_COLUMNS, report.kernels), *report.faults, sep="\n", flush=True)
                all_notes += report.notes
                all_steps += report.steps
                all_faults += report.faults
    except JaxinferError as error:
        sys.exit(str(error))
    print(table(STEP_COLUMNS, all_steps), *dict.fromkeys(all_notes), *all_faults, f"{len(all_faults)} faults", sep="\n")
    return bool(all_faults)


if __name__ == "__main__":
    sys.exit(main())
