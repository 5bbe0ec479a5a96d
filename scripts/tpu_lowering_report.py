"""Lowers the engine's whole decode and prefill steps for a TPU that need not be here, at real models' shapes.

Nothing is compiled or run. It fails if a step does not lower, lacks one of the kernels or calls back to the host, and
if a kernel passes its budget of memory or computes in a type that a TPU v4 lacks.
"""

import argparse
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

from build_random_model import SHAPES
from gpu_compile_report import describe, table

from jaxinfer.config import CACHE_FORMATS
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.tools.targets import tpu

CHUNK, ROWS = 512, 32
COLUMNS = "Model,Context,Step,Kernels,Most vector MiB,Most scalar KiB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", default="v5e", type=str.lower, choices=tpu.CHIPS)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--kv-cache", default="q4", type=str.lower, choices=CACHE_FORMATS)
    args = parser.parse_args()
    format, rows, faults = CACHE_FORMATS[args.kv_cache], [], []
    for shape in (SHAPES[name] for name in args.models):
        model, pages = describe(shape), format.pages_for(shape.context)
        sizes = Sizes(format, ROWS, CHUNK, ROWS, pages, pages)
        for step in tpu.lower_steps(model.config, model.tensors, sizes, args.chip):
            faults += [f"{shape.title}, {step.name}: {fault}" for fault in step.faults]
            if step.kernels:
                names, vector, scalar = zip(*step.kernels, strict=True)
                memory = f"{max(vector) / 2**20:.1f}", round(max(scalar) / 2**10)
                rows.append((shape.title, f"{shape.context:,}", step.name, ", ".join(names), *memory))
    print(f"Lowered for a TPU {args.chip}, not compiled or run.\n")
    print(table(COLUMNS, rows), *faults, f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
