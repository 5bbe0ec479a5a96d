"""The "gpu" and "interpret" back ends. On a real card, each kernel must first agree with the reference."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.errors import warn_once
from jaxinfer.ops import gpu_checks, gpu_records
from jaxinfer.ops.kernels import REFERENCE, Kernels
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.pallas import gpu_attention, gpu_matmul, gpu_rows
from jaxinfer.pallas.tiles import Tile, Tuning, tuning_for
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.array import QuantArray, StackedWeight
from jaxinfer.quant.formats import Q8_0
from jaxinfer.quant.kv import PagePool

# These end the process's use of the card, so the next process must not run the check again.
_FATAL = "CUDA_ERROR_ILLEGAL", "CUDA_ERROR_MISALIGNED", "CUDA_ERROR_LAUNCH_FAILED"
_SLOWER = "so the XLA reference runs in its place, which is many times slower"


def _card() -> jax.Device | None:
    try:
        return jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        return None


def _capability(device: jax.Device) -> int | None:
    """86 for an sm_86 card; None for another maker's."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() else None


def missing_reason() -> str | None:
    """Why the kernels cannot run here."""
    device = _card()
    if device is None:
        return "JAX sees no GPU; install the driver and `jax[cuda13]`, or `jax[cuda12]` for an older driver"
    if (_capability(device) or 0) < 80:
        return f"the GPU kernels need an NVIDIA card of compute capability 8.0 or more, not the {device.device_kind}"
    return None


def card_tuning() -> Tuning:
    """The table's entry for the card that is present, with the tuner's tiles if it has been run."""
    device = _card()
    assert device is not None
    tuning = replace(tuning_for(_capability(device) or 80, device.core_count), device=gpu_records.describe(device))
    tuned = gpu_records.read("tiles", tuning.device) or {}
    try:
        return replace(tuning, decode=Tile(*map(int, tuned["decode"])), prefill=Tile(*map(int, tuned["prefill"])))
    except (KeyError, TypeError, ValueError):
        return tuning


def _judge(check: Callable[[], gpu_checks.Outcome]) -> dict[str, Any]:
    try:
        # In a thread of its own, the case runs now and is not swept into whatever the caller is tracing.
        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(check).result()
    except Exception as error:  # a compiler can fail in any way
        fault = f"does not run ({type(error).__name__}: {str(error).strip()[:300]})"
        return {"fault": fault, "lasting": any(name in str(error) for name in _FATAL)}
    fault = f"disagrees with the reference ({outcome.error:.3g} times the allowed error)"
    return {"fault": None if outcome.passed else fault, "lasting": True, "same_bits": outcome.same_bits}


@cache
def _is_trusted(kernel: str, check: Callable[..., gpu_checks.Outcome], case: tuple[Any, ...], tuning: Tuning) -> bool:
    """Checks a kernel on first use. A failure to run is tried again by the next process: memory may have been short."""
    if tuning.device is None:
        return True
    verdict = gpu_records.read(kernel, tuning)
    if verdict is None or "fault" not in verdict:
        verdict = _judge(partial(check, *case, tuning))
        if verdict["lasting"]:
            gpu_records.write(verdict, kernel, tuning)
    if verdict["fault"]:
        warn_once(f"On the {tuning.device}, the {kernel} {verdict['fault']}, {_SLOWER}")
    elif not verdict.get("same_bits"):
        warn_once(f"On the {tuning.device}, results of the {kernel} depend on the batch in their last bits")
    return not verdict["fault"]


def _linear(tuning: Tuning, x: jax.Array, weights: tuple[StackedWeight, ...], *rest: Any) -> tuple[jax.Array, ...]:
    formats = dict.fromkeys(bank.format for weight in weights for bank in weight.banks)
    if all(_is_trusted(f"{f.name} matmul kernel", gpu_checks.check_matmul, (f,), tuning) for f in formats):
        return gpu_matmul.linear(x, weights, *rest, tuning=tuning)
    return REFERENCE.linear(x, weights, *rest)


def _rms_norm(tuning: Tuning, *arguments: Any) -> jax.Array:
    """The matmul's check covers this kernel's code too, since it normalizes its input."""
    if _is_trusted(f"{Q8_0.name} matmul kernel", gpu_checks.check_matmul, (Q8_0,), tuning):
        return gpu_rows.rms_norm(*arguments, tuning=tuning)
    return REFERENCE.rms_norm(*arguments)


def _attention(tuning: Tuning, q: jax.Array, new: Any, pool: PagePool, batch: RaggedBatch, *rest: Any) -> Any:
    group, dim = q.shape[1] // pool.kv_heads, pool.head_dim
    kernel = f"{pool.format.name} attention kernel for groups of {group} heads of size {dim}"
    if dim > gpu_attention.MAX_HEAD_DIM:
        warn_once(f"The GPU attention kernel takes heads of up to {gpu_attention.MAX_HEAD_DIM}, not {dim}, {_SLOWER}")
    elif _is_trusted(kernel, gpu_checks.check_attention, (pool.format, group, dim), tuning):
        return gpu_attention.attention(q, new, pool, batch, *rest, tuning=tuning)
    return REFERENCE.attention(q, new, pool, batch, *rest)


def _embed(tokens: jax.Array, table: QuantArray, count: jax.Array) -> jax.Array:
    """`rowwise_reference.embed`, expanding one row for each token and not its whole tile."""
    known = (tokens >= 0) & (tokens < table.rows)
    tile, row = jnp.divmod(jnp.where(known, tokens, 0), table.tile_rows)
    planes = [plane[0, tile, :, row][:, :, None] for plane in table.planes]
    rows = gpu_layout.GpuTiles().dequantize(table.format, planes)[:, : table.columns]
    return jnp.where(known[:, None], rows, jnp.nan)


def kernels(tuning: Tuning, guard: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Kernels:
    """`guard` wraps each op that is a Pallas kernel."""
    linear, attention, rms_norm = (guard(partial(op, tuning)) for op in (_linear, _attention, _rms_norm))
    return Kernels("gpu", gpu_layout.repack, linear, attention, rms_norm, REFERENCE.rope, _embed)
