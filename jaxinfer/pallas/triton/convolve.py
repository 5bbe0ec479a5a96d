"""The causal convolution. A program takes a block of channels through one sequence, so it alone has their history."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import (
    Ref,
    barrier,
    for_each,
    iota,
    launch,
    load,
    power_of_two,
    rounded_product,
    store,
)
from jaxinfer.pallas.triton.elementwise import times_sigmoid
from jaxinfer.pallas.triton.rows import RowBatch

_TOKENS, _CHANNELS = 16, 64  # of a tile


class _Inputs(NamedTuple):
    x: Ref
    taps: Ref
    layer: Ref  # int32 [1]
    batch: RowBatch


def _kernel(silu: bool, interpret: bool, ids: tuple[jax.Array, ...], refs: _Inputs, outputs: tuple[Ref, Ref]) -> None:
    (block, sequence), (result, history) = ids, outputs
    span, kept = refs.batch.span(sequence, refs.x.shape[0], history), history.shape[2]
    channels = block * _CHANNELS + iota((1, _CHANNELS), 1)
    is_channel = channels < refs.x.shape[1]

    def inputs(tokens: jax.Array) -> jax.Array:
        """Those before the span's first token come from the history."""
        is_new = tokens >= span.first
        new = load(refs.x, (tokens, channels), is_channel & is_new & (tokens < span.end))
        old = load(history, (*span.place, tokens - span.first + kept, channels), is_channel & ~is_new & span.has_past)
        return jnp.where(is_new, new, old)

    @pl.when(span.first < span.end)
    def _() -> None:
        layer = jnp.clip(refs.layer[0], 0, refs.taps.shape[0] - 1)
        taps = [load(refs.taps, (layer, channels, jnp.int32(tap)), is_channel) for tap in range(kept + 1)]

        def filter_tile(first: jax.Array) -> None:
            tokens = first + iota((_TOKENS, 1), 0)
            terms = [rounded_product(inputs(tokens - kept + i), tap, interpret=interpret) for i, tap in enumerate(taps)]
            y = reduce(jnp.add, terms)
            store(result, (tokens, channels), times_sigmoid(y, y) if silu else y, is_channel & (tokens < span.end))

        for_each(span.first, span.end, _TOKENS, filter_tile)
        entries = iota((power_of_two(kept), 1), 0)
        newest = inputs(span.end - kept + entries)
        barrier(interpret=interpret)  # other warps may still need the entries that this one replaces
        store(history, (*span.place, entries, channels), newest, is_channel & (entries < kept))


def causal_conv(
    x: jax.Array,
    taps: jax.Array,
    layer: jax.Array,
    history: jax.Array,
    slot: Any,
    batch: RaggedBatch,
    silu: bool,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array]:
    """`ops.recurrent.causal_conv`."""
    return launch(
        "causal_conv",
        partial(_kernel, silu, tuning.interpret),
        (-(-x.shape[1] // _CHANNELS), len(batch.past)),
        _Inputs(x, taps, layer.reshape(1), RowBatch.of(batch, slot)),
        (jax.ShapeDtypeStruct(x.shape, x.dtype), history),
        interpret=tuning.interpret,
    )
