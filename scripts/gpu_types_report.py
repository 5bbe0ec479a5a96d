"""Compiles the matmul of each quantized weight type for NVIDIA cards that need not be here. Nothing is run.

It sets the inner loop's instructions against those that the card can issue while its memory delivers a weight, and
names the types that take more. It fails as `gpu_compile_report.py` does, on a spill for instance.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from gpu_compile_report import LIMITS, costs, kernel_faults, table  # first, since it keeps JAX on the CPU

# isort: split
import jax

from jaxinfer.errors import JaxinferError
from jaxinfer.quant.formats import FORMATS, Format
from jaxinfer.tools.doctor import workloads
from jaxinfer.tools.targets.cards import CARDS, Card, find_card
from jaxinfer.tools.targets.compiler import card_backend, compile_traced, described_device
from tools.compile_report import machine_code

COLUMNS = "Type,Held over the file,Instructions for 8 tokens,For 16,Memory allows,Spills,Most registers"
TOKENS = {"decode": 8, "batch": 16, "prefill": workloads.PREFILL_TOKENS}
_ISSUED = 4 * 32  # a core's four schedulers each issue one instruction a cycle, for a warp's threads


def allowed_instructions(card: Card, format: Format) -> float:
    """Those that the card can issue while its memory delivers one weight."""
    return card.cores * _ISSUED * card.clock_ghz * 1e9 / card.bandwidth * format.held_bytes / format.block_values


def matmul_kernel(card: Card, backend: str, format: Format, tokens: int, workshop: Path) -> machine_code.Kernel:
    work = workloads.matmul(format, card_backend(card, backend), tokens, 0)
    sharding = jax.sharding.make_single_device_sharding(described_device(card))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), work.arguments)
    compiled = compile_traced(card, jax.jit(work.function).trace(*shapes), workshop)
    (kernel,) = machine_code.read_kernels(compiled, ("matmul",))
    return kernel


def report(card: Card, backend: str, formats: list[Format], workshop: Path) -> list[str]:
    """Prints one card's table, and returns its faults."""
    limits, rows, faults = LIMITS[card_backend(card, backend).tuning.lowering], [], []
    bound: dict[str, list[str]] = {"decode": [], "batch": []}
    for format in formats:
        kernels = {name: matmul_kernel(card, backend, format, tokens, workshop) for name, tokens in TOKENS.items()}
        for name, kernel in kernels.items():
            found = kernel_faults(kernel, TOKENS[name], name in bound, limits)
            faults += [f"{card.name}, {name}: {kernel.name} {fault}" for fault in found]
        taken = {name: max(costs(kernels[name]), default=math.nan) * TOKENS[name] / 8 for name in bound}
        allowed = allowed_instructions(card, format)
        for name, names in bound.items():
            names += [format.name] if taken[name] > allowed else []
        instructions = (f"{number:.1f}" for number in (*taken.values(), allowed))
        spills, registers = zip(*((each.spilled_bytes, each.registers) for each in kernels.values()), strict=True)
        size = f"{format.held_bytes / format.block_bytes:.2f}"
        rows.append((format.name, size, *instructions, sum(spills), max(registers)))
    print(f"{card.name} ({card.architecture})\n", table(COLUMNS, rows), sep="\n")
    for name, names in bound.items():
        print(f"Bound by arithmetic at {TOKENS[name]} tokens: {', '.join(names) or 'none'}", flush=True)
    return faults


def main() -> int:
    quantized = [name for name, format in FORMATS.items() if format.quantized]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", default=["rtx5060", "t4"], metavar="CARD", help=", ".join(CARDS))
    parser.add_argument("--types", nargs="+", default=quantized, choices=quantized, type=str.upper)
    parser.add_argument(
        "--backend", default="gpu", choices=["gpu", "mosaic"], help="mosaic: one architecture at a time"
    )
    args = parser.parse_args()
    print("Compiled, not run. Instructions are for each weight.\n")
    formats, faults = [FORMATS[name] for name in args.types], []
    try:
        with tempfile.TemporaryDirectory() as folder:
            for card in [find_card(name) for name in args.cards]:
                faults += report(card, args.backend, formats, Path(folder))
                print()
    except JaxinferError as error:
        sys.exit(str(error))
    print(*faults, f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
