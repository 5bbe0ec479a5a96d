"""The GPU kernels with nothing to fall back on, and how closely they must agree with the reference."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from jaxinfer.config import CacheFormat
from jaxinfer.ops import kernel_cases
from jaxinfer.ops.first_use import Outcome
from jaxinfer.ops.kernels import REFERENCE, Kernels
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.formats import BF16, Format

_F16_LIMIT = 4 * 2.0**-11  # a few roundings of each operand
_BF16_LIMIT = 2.0**-8


@cache
def unchecked(tuning: Tuning) -> Kernels:
    """Each lowering is imported only when it is used, since a JAX may lack the other."""
    ops: list[Callable[..., Any]]
    if tuning.lowering == "mosaic":
        from jaxinfer.ops import gpu_mosaic

        ops = [gpu_mosaic.linear, gpu_mosaic.attention, gpu_mosaic.rms_norm]
    else:
        from jaxinfer.pallas import gpu_attention, gpu_matmul, gpu_rows

        ops = [gpu_matmul.linear, gpu_attention.attention, gpu_rows.rms_norm]
    linear, attention, rms_norm = (partial(op, tuning=tuning) for op in ops)
    return Kernels("gpu", gpu_layout.repack, linear, attention, rms_norm, REFERENCE.rope, REFERENCE.embed)


def check_matmul(format: Format, tuning: Tuning) -> Outcome:
    error, same_bits = kernel_cases.compare_matmul(format, unchecked(tuning))
    return Outcome(error / (_BF16_LIMIT if format == BF16 else _F16_LIMIT), same_bits)


def check_attention(format: CacheFormat, group: int, dim: int, tuning: Tuning) -> Outcome:
    error, same_bits = kernel_cases.compare_attention(format, group, dim, unchecked(tuning))
    return Outcome(error / _F16_LIMIT, same_bits)
