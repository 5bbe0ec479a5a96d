"""The GPU back ends. On a real card, each kernel must first agree with the reference.

"gpu" takes the Triton lowering where the card and JAX have it, and otherwise Mosaic GPU, which "mosaic" always takes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.backends import device_records
from jaxinfer.backends.first_use import SLOWER, is_trusted
from jaxinfer.backends.gpu import checks as gpu_checks
from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.backends.reference.rowwise import turned
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.errors import warn_once
from jaxinfer.pallas.tiles import MAX_HEAD_DIM, Tile, Tuning, tuning_for
from jaxinfer.quant import gpu_layout
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.formats import Q8_0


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


def _multiplies(tuning: Tuning, *weights: StackedWeight) -> bool:
    formats = dict.fromkeys(bank.format for weight in weights for bank in weight.banks)
    return all(is_trusted(f"{f.name} matmul kernel", gpu_checks.check_matmul, (f,), tuning) for f in formats)


def _fed(tuning: Tuning, feeds: StackedWeight | None) -> tuple[StackedWeight, ...]:
    """A kernel's last argument. The reference could not read what a kernel prepares for the next."""
    return (feeds,) if feeds is not None and _multiplies(tuning, feeds) else ()


def _linear(
    tuning: Tuning,
    x: Any,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: bool,
    feeds: StackedWeight | None = None,
) -> tuple[Any, ...]:
    arguments = x, weights, layer, count, norm, residual, gated
    if _multiplies(tuning, *weights):
        return gpu_checks.unchecked(tuning).linear(*arguments, *_fed(tuning, feeds))
    return REFERENCE.linear(*arguments)


def _rms_norm(tuning: Tuning, *arguments: Any) -> jax.Array:
    """The matmul's check covers this kernel's code too, since it normalizes its input."""
    if is_trusted(f"{Q8_0.name} matmul kernel", gpu_checks.check_matmul, (Q8_0,), tuning):
        return gpu_checks.unchecked(tuning).rms_norm(*arguments)
    return REFERENCE.rms_norm(*arguments)


def _attention(
    tuning: Tuning,
    q: jax.Array,
    new: Any,
    pool: PagePool,
    batch: RaggedBatch,
    slot: Any,
    window: int | None,
    scale: float,
    angles: tuple[jax.Array, jax.Array] | None = None,
    feeds: StackedWeight | None = None,
) -> Any:
    group, dim, widest = q.shape[1] // pool.kv_heads, pool.head_dim, MAX_HEAD_DIM[tuning.lowering]
    kernel = f"{pool.format.name} attention kernel for groups of {group} heads of size {dim}"
    if dim > widest:
        warn_once(f"The GPU attention kernel takes heads of up to {widest}, not {dim}, {SLOWER}")
    elif is_trusted(kernel, gpu_checks.check_attention, (pool.format, group, dim), tuning):
        kernels = gpu_checks.unchecked(tuning)
        fused = (angles, *_fed(tuning, feeds)) if kernels.fuses_neighbours else ()
        return kernels.attention(q, new, pool, batch, slot, window, scale, *fused)
    if angles is not None:
        q, new = turned(REFERENCE.rope, q, new, angles, batch.count)
    return REFERENCE.attention(q, new, pool, batch, sum(jax.tree.leaves(slot)), window, scale)


def _embed(tokens: jax.Array, table: QuantArray, count: jax.Array) -> jax.Array:
    """`rowwise_reference.embed`, expanding one row for each token and not its whole tile."""
    known = (tokens >= 0) & (tokens < table.rows)
    tile, row = jnp.divmod(jnp.where(known, tokens, 0), table.tile_rows)
    planes = [plane[0, tile, :, row][:, :, None] for plane in table.planes]
    rows = gpu_layout.GpuTiles().dequantize(table.format, planes)[:, : table.columns]
    return jnp.where(known[:, None], rows, jnp.nan)


def kernels(name: str, tuning: Tuning | None, guard: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Kernels:
    """`guard` wraps each op that is a Pallas kernel."""
    tuning = tuning or default_tuning(name)
    linear, attention, rms_norm = (guard(partial(op, tuning)) for op in (_linear, _attention, _rms_norm))
    return gpu_checks.unchecked(tuning)._replace(linear=linear, attention=attention, rms_norm=rms_norm, embed=_embed)
