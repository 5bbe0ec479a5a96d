"""The GPU back ends.

"gpu" takes the Triton lowering where the card and JAX have it, and otherwise Mosaic GPU, which "mosaic" always takes.
"""

from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.backends import device_records
from jaxinfer.backends.kernels import Kernels, with_rope
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.pallas.tiles import MAX_HEAD_DIM, Tile, Tuning, tuning_for
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.array import QuantArray
from jaxinfer.quant.formats import BF16


def _card() -> jax.Device | None:
    try:
        return jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        return None


def _capability(device: jax.Device) -> int | None:
    """86 for an sm_86 card; None for another maker's."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() else None


def missing_reason(name: str) -> str | None:
    """Why the kernels cannot run here."""
    device = _card()
    if device is None:
        return "JAX sees no GPU; install the driver and `jax[cuda13]`, or `jax[cuda12]` for an older driver"
    if (_capability(device) or 0) < 75:
        return f"the GPU kernels need an NVIDIA card of compute capability 7.5 or more, not the {device.device_kind}"
    return None


def lowering_for(name: str) -> str:
    """The lowering that a back end takes, if the card allows it."""
    return "triton" if "mosaic" not in name and find_spec("jax.experimental.pallas.triton") else "mosaic"


def default_tuning(name: str) -> Tuning:
    """For a typical card, where none is present."""
    return Tuning(interpret=name.startswith("interpret"), lowering=lowering_for(name))


def device_tuning(name: str) -> Tuning:
    """The table's entry for the card that is present, with the tuner's tiles if it has been run."""
    device = _card()
    assert device is not None
    tuning = tuning_for(_capability(device) or 80, device.core_count, lowering_for(name))
    tuning = replace(tuning, device=device_records.describe(device))
    tuned = device_records.read("tiles", tuning.device) or {}
    try:
        return replace(tuning, decode=Tile(*map(int, tuned["decode"])), prefill=Tile(*map(int, tuned["prefill"])))
    except (KeyError, TypeError, ValueError):
        return tuning


def _embed(tokens: jax.Array, table: QuantArray, count: jax.Array) -> jax.Array:
    """`rowwise_reference.embed`, expanding one row for each token and not its whole tile."""
    known = (tokens >= 0) & (tokens < table.rows)
    tile, row = jnp.divmod(jnp.where(known, tokens, 0), table.tile_rows)
    planes = [plane[0, tile, :, row][:, :, None] for plane in table.planes]
    rows = gpu_layout.GpuTiles().dequantize(table.format, planes)[:, : table.columns]
    return jnp.where(known[:, None], rows, jnp.nan)


def _attention_limit(widest: int, q: jax.Array, pool: PagePool, batch: RaggedBatch) -> str | None:
    return f"takes heads of up to {widest}, not {pool.head_dim}" if pool.head_dim > widest else None


@cache
def unchecked(tuning: Tuning) -> Kernels:
    """The kernels with no check on first use. A lowering is imported only if it is used, since a JAX may lack one."""
    ops: dict[str, Any]
    if tuning.lowering == "mosaic":
        from jaxinfer.backends.gpu import mosaic

        ops = {name: partial(getattr(mosaic, name), tuning=tuning) for name in ("linear", "rms_norm", "schedule")}
        ops["attention"] = with_rope(partial(mosaic.attention, tuning=tuning))
    else:
        from jaxinfer.pallas.triton import attention, convolve, delta, elementwise, low_rank, matmul, operands, schedule
        from jaxinfer.pallas.triton.experts import grouped, route

        ops = {"linear": matmul.linear, "attention": attention.attention, "rms_norm": operands.rms_norm}
        ops |= {"schedule": schedule.schedule, "causal_conv": convolve.causal_conv, "gated_delta": delta.gated_delta}
        ops |= {name: getattr(elementwise, name) for name in ("sigmoid_gate", "gelu_gate", "gate", "soft_cap")}
        ops |= {"route": route.route, "experts": grouped.experts, "add_low_rank": low_rank.add_low_rank}
        ops = {name: partial(op, tuning=tuning) for name, op in ops.items()}
    return Kernels(
        layout="gpu",
        repack=gpu_layout.repack,
        embed=_embed,
        attention_limit=partial(_attention_limit, MAX_HEAD_DIM[tuning.lowering]),
        tolerance=lambda format: 2.0**-8 if format == BF16 else 4 * 2.0**-11,  # a few roundings of each operand
        **ops,
    )
