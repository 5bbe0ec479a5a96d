"""Attention's last kernel: it merges the parts in order, writes the next matmul's operand, and appends to the tails."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.pool import PagePool
from jaxinfer.pallas import softmax, unpack
from jaxinfer.pallas.softmax import Softmax
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.pallas.triton import page_codec, pages
from jaxinfer.pallas.triton.calls import Ref, iota, launch, load, store
from jaxinfer.pallas.triton.operands import Operand
from jaxinfer.pallas.triton.schedule import Schedule
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.gpu_layout import STEP


class _Inputs(NamedTuple):
    parts: Softmax
    new: tuple[Ref, Ref] | None  # what goes into the tails
    schedule: Schedule
    slot: list[Ref]  # int32 [1] terms


class _Outputs(NamedTuple):
    result: Any  # float32 [T * H, D], or an `Operand`
    log_total: Ref  # float32 [T * H]
    tails: tuple[Ref, Ref] | None


class _Plan(NamedTuple):
    rows: int  # a program's heads, counting through the tokens
    heads: int
    dim: int
    is_rotated: bool


def _merged(plan: _Plan, refs: _Inputs, rows: jax.Array) -> tuple[Softmax, jax.Array]:
    """The whole softmax of each of `rows` [R, 1], with channels along the last axis, and whether the row is live."""
    token, is_live = pages.read_tokens(refs.schedule, lax.div(rows, plan.heads))
    count, channels = refs.parts.peak.shape[0] - 1, iota((1, refs.parts.weighted.shape[2]), 1)

    def read(part: int, written: jax.Array) -> Softmax:
        peak, total = (load(plane, (part, rows), written) for plane in refs.parts[:2])
        weighted = load(refs.parts.weighted, (part, rows, channels), written & (channels < plan.dim))
        return Softmax(jnp.where(written, peak, softmax.NO_PEAK), total, weighted)

    is_written = [is_live & (lax.rem(part + count - token.first_part, count) < token.parts) for part in range(count)]
    paged = reduce(softmax.merge, map(read, range(count), is_written))
    if plan.is_rotated:
        paged = paged._replace(weighted=page_codec.hadamard(paged.weighted, plan.dim, unpack.PAGE_UNIT))
    return softmax.merge(paged, read(count, is_live)), is_live


def _kernel(plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, outputs: _Outputs) -> None:
    first, count = ids[0] * plan.rows, refs.schedule.counts[2]
    rows = first + iota((plan.rows, 1), 0)

    @pl.when(first < count * plan.heads)
    def _() -> None:
        state, is_live = _merged(plan, refs, rows)
        result, log_total = softmax.finish(state)
        store(outputs.log_total, (rows,), log_total, is_live)
        channels = iota(result.shape, 1)
        if not isinstance(outputs.result, Operand):
            return store(outputs.result, (rows, channels), result, is_live & (channels < plan.dim))
        blocks, steps = result.reshape(-1, STEP), plan.heads * plan.dim // STEP
        numbers = ids[0] * len(blocks) + iota(blocks.shape, 0)
        outputs.result.write(blocks, lax.div(numbers, steps), lax.rem(numbers, steps), numbers < count * steps)

    if isinstance(outputs.result, Operand):
        outputs.result.reset_arrivals(ids)
    if refs.new is not None and outputs.tails is not None:
        _append(plan, ids, refs, refs.new, outputs.tails)


def _append(
    plan: _Plan, ids: tuple[jax.Array, ...], refs: _Inputs, new: tuple[Ref, Ref], tails: tuple[Ref, Ref]
) -> None:
    """The programs take these rows in the opposite order, so that in decode no program has both jobs."""
    first = (pl.cdiv(refs.parts.peak.shape[1], plan.rows) - 1 - ids[0]) * plan.rows
    live_rows = refs.schedule.counts[2] * tails[0].shape[2]
    rows = first + iota((plan.rows, 1), 0)

    @pl.when(first < live_rows)
    def _() -> None:
        values = [load(source, (rows, iota((1, source.shape[1]), 1)), rows < live_rows) for source in new]
        pages.append(tails, values, refs.schedule, pages.read_slot(refs.slot, tails[0]), rows)


def merge(
    parts: Softmax,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    schedule: Schedule,
    slot: list[jax.Array],
    feeds: StackedWeight | None,
    tuning: Tuning,
) -> tuple[jax.Array | Operand, jax.Array, PagePool]:
    """The result is [T, H, D], or the operand of the weight that it `feeds` if heads make whole blocks of one."""
    (_, rows, padded), tokens, dim = parts.weighted.shape, len(schedule.tokens), pool.head_dim
    heads, warps = rows // tokens, max(padded // STEP, 1) if tokens <= DECODE_TOKENS else 4
    plan = _Plan(
        max(STEP // padded, 1) if tokens <= DECODE_TOKENS else 2048 // padded, heads, dim, pool.format.quantized
    )
    result: Any = jax.ShapeDtypeStruct((rows, dim), jnp.float32)
    if feeds is not None and dim == padded and heads * dim % STEP == 0:
        result = Operand.abstract(tokens, heads * dim, feeds.banks)
    appends = new is not None and pool.format.quantized
    result, log_total, tails = launch(
        "merge_parts",
        partial(_kernel, plan),
        (-(-rows // plan.rows),),
        _Inputs(parts, new if appends else None, schedule, slot),
        _Outputs(result, jax.ShapeDtypeStruct((rows,), jnp.float32), pages.open_planes(pool) if appends else None),
        interpret=tuning.interpret,
        warps=warps,
    )
    pool = pool.replace(tail_keys=tails[0], tail_values=tails[1]) if appends else pool
    result = result if isinstance(result, Operand) else result.reshape(tokens, heads, dim)
    return result, log_total.reshape(tokens, heads), pool
