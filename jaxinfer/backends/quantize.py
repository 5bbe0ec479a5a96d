"""Quantizing float weights on the host: in C++ where the library is built, else in NumPy."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from jaxinfer.backends.reference.quantize import quantize_reference
from jaxinfer.cpu import library
from jaxinfer.cpu.bindings import quantize_into
from jaxinfer.cpu.threads import available_threads
from jaxinfer.errors import warn_once
from jaxinfer.quant.formats import FORMATS, Format

FLOAT_DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}

_PIECE_VALUES = 1 << 17  # small enough for NumPy's temporaries to stay in cache
_LARGEST = float(np.finfo(np.float16).max)


def quantize(values: np.ndarray, target: Format, threads: int | None = None) -> np.ndarray:
    """[N, K] of one of FLOAT_DTYPES to GGUF rows, uint8 [N, row bytes], of F16, F32 or a format in QUANTIZERS.

    The bytes are the same on every machine. Raises OverflowError for a value that float16 cannot hold.
    """
    (source,) = (FORMATS[name] for name, dtype in FLOAT_DTYPES.items() if dtype == values.dtype)
    blocks = np.ascontiguousarray(values).reshape(-1, target.block_values)
    out = np.empty((len(blocks), target.block_bytes), np.uint8)
    compiled = target.quantized and library.load() is not None
    if target.quantized and not compiled:
        warn_once(f"quantizing in NumPy, which is many times slower, because {library.missing_reason()}")
    piece = _PIECE_VALUES // target.block_values

    def run(first: int) -> bool:
        part, into = blocks[first : first + piece], out[first : first + piece]
        return quantize_into(into, part, source, target) if compiled else _in_numpy(into, part, target)

    with ThreadPoolExecutor(threads or available_threads()) as pool:
        if not all(pool.map(run, range(0, len(blocks), piece))):
            raise OverflowError("holds a value that is not a number or beyond float16's range")
    return out.reshape(len(values), -1)


def _in_numpy(out: np.ndarray, values: np.ndarray, target: Format) -> bool:
    values = values.astype(np.float32)
    if not (np.abs(values) <= _LARGEST).all():
        return False
    out[:] = (
        quantize_reference(values.ravel(), target)
        if target.quantized
        else values.astype(FLOAT_DTYPES[target.name]).view(np.uint8)
    )
    return True
