"""Compares jaxinfer's weight quantizer with llama.cpp's on a model's float weights: error, and time on one thread.

Usage: python scripts/bench/quantizers.py HuggingFaceTB/SmolLM2-1.7B-Instruct   (needs the `bench` extra)
"""

import argparse
import ctypes
import time
from functools import partial

import gguf
import llama_cpp
import numpy as np

from jaxinfer.backends.quantize import FLOAT_DTYPES, quantize
from jaxinfer.backends.reference.quantize import QUANTIZERS
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.quant.formats import Format

BLOCKS_PER_MATRIX = 128


def sample(model: str) -> np.ndarray:
    """float32 [blocks, 256] from the front of every matrix."""
    checkpoint = open_checkpoint(model)
    matrices = {name: info.format.name for name, info in checkpoint.tensors.items() if len(info.shape) == 2}
    if not set(matrices.values()) <= set(FLOAT_DTYPES):
        raise SystemExit(f"{model} is quantized already; give a model with float weights")
    fronts = (next(checkpoint.read(name)).view(FLOAT_DTYPES[kind]).ravel() for name, kind in matrices.items())
    return np.concatenate([np.resize(front, (BLOCKS_PER_MATRIX, 256)).astype(np.float32) for front in fronts])


def peer_quantize(values: np.ndarray, target: Format) -> np.ndarray:
    rows = np.empty((len(values), target.row_bytes(values.shape[1])), np.uint8)
    counts = map(ctypes.c_int64, (0, *values.shape))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(target.ggml_type, values.ctypes, rows.ctypes, *counts, None)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    values = sample(parser.parse_args().model)
    print("| Type | RMS error / llama.cpp's | ns per value | llama.cpp's |\n|---|---|---|---|")
    for target in QUANTIZERS:
        errors, nanoseconds = [], []
        for quantizer in (partial(quantize, threads=1), peer_quantize):
            start = time.process_time_ns()
            rows = quantizer(values, target)
            nanoseconds.append((time.process_time_ns() - start) / values.size)
            errors.append(np.linalg.norm(gguf.dequantize(rows, gguf.GGMLQuantizationType(target.ggml_type)) - values))
        print(f"| {target.name} | {errors[0] / errors[1]:.3f} | {nanoseconds[0]:.1f} | {nanoseconds[1]:.1f} |")


if __name__ == "__main__":
    main()
