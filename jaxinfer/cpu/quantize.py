"""Calls the C++ weight quantizer."""

import ctypes

import numpy as np

from jaxinfer.cpu import library
from jaxinfer.quant.formats import Format


def quantize_into(out: np.ndarray, values: np.ndarray, source: Format, target: Format) -> bool:
    """Contiguous `values` [B, block values] into `out`, uint8 [B, block bytes]; False if one is out of range.

    The call releases the GIL. Every instruction set gives the same bytes.
    """
    assert values.flags.c_contiguous and values.shape == (len(out), target.block_values)
    assert out.flags.c_contiguous and out.nbytes == target.row_bytes(values.size)
    return bool(
        library.require().jaxinfer_quantize(
            ctypes.c_void_p(values.ctypes.data),
            source.ggml_type,
            ctypes.c_int64(values.size),
            ctypes.c_void_p(out.ctypes.data),
            target.ggml_type,
            library.instruction_set() == "portable",
        )
    )
