"""The GPU kernels with nothing to fall back on, and how closely they must agree with the reference."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from jaxinfer.backends import kernel_cases
from jaxinfer.backends.first_use import Outcome
from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.config import CacheFormat
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.formats import BF16, Format

_F16_LIMIT = 4 * 2.0**-11  # a few roundings of each operand
_BF16_LIMIT = 2.0**-8


@cache
def unchecked(tuning: Tuning) -> Kernels:
    """Each lowering is imported only when it is used, since a JAX may lack the other."""
    ops: dict[str, Callable[..., Any]]
    if tuning.lowering == "mosaic":
        from jaxinfer.backends.gpu import mosaic as gpu_mosaic

        ops = {name: getattr(gpu_mosaic, name) for name in ("linear", "attention", "rms_norm", "schedule")}
    else:
        from jaxinfer.pallas.triton import attention, matmul, operands, schedule

        ops = {"linear": matmul.linear, "attention": attention.attention, "rms_norm": operands.rms_norm}
        ops["schedule"] = schedule.schedule
    tuned: dict[str, Any] = {name: partial(op, tuning=tuning) for name, op in ops.items()}
    fuses = tuning.lowering == "triton"
    return REFERENCE._replace(layout="gpu", repack=gpu_layout.repack, fuses_neighbours=fuses, **tuned)


def check_matmul(format: Format, tuning: Tuning) -> Outcome:
    error, same_bits = kernel_cases.compare_matmul(format, unchecked(tuning))
    return Outcome(error / (_BF16_LIMIT if format == BF16 else _F16_LIMIT), same_bits)


def check_attention(format: CacheFormat, group: int, dim: int, tuning: Tuning) -> Outcome:
    error, same_bits = kernel_cases.compare_attention(format, group, dim, unchecked(tuning))
    return Outcome(error / _F16_LIMIT, same_bits)
