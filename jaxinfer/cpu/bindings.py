"""Calls the C++ kernels. The `src/*ffi.cpp` files are the other side, and check every size again."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.cpu import library
from jaxinfer.errors import UnsupportedError
from jaxinfer.formulas import Adapted, DeltaWeights, ExpertWeights, Gate, Routing
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight
from jaxinfer.quant.blocks import grid_words
from jaxinfer.quant.formats import FORMATS, Format
from jaxinfer.quant.plain_blocks import plain_rows

TILE_ROWS = 16
OPS = (  # of `Kernels`
    *("linear", "attention", "rms_norm", "rope", "embed"),
    *("sigmoid_gate", "gelu_gate", "soft_cap", "causal_conv", "gated_delta", "route", "experts"),
)


@cache
def register() -> None:
    for name in (*OPS, "zeros", "draw", "logprobs"):
        handler = jax.ffi.pycapsule(getattr(library.require(), f"jaxinfer_{name}"))
        jax.ffi.register_ffi_target(f"jaxinfer_{name}", handler, platform="cpu")
    for format in FORMATS.values():
        if format.grid:
            words = grid_words(format)
            entries = ctypes.c_void_p(words.ctypes.data), ctypes.c_int64(len(words))
            if not library.require().jaxinfer_set_grid(format.ggml_type, *entries):
                raise UnsupportedError(f"the C++ kernels' grid of {format.name} has another size; reinstall jaxinfer")


def _call(name: str, results: Any, **options: Any) -> Any:
    register()
    return jax.ffi.ffi_call(f"jaxinfer_{name}", results, **options)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _described(weights: Sequence[StackedWeight]) -> tuple[list[int], list[jax.Array]]:
    """The numbers and the operands that `src/recipe.h` reads."""
    recipe: list[int] = []
    operands: list[jax.Array] = []
    for weight in weights:
        recipe += [weight.rows, len(weight.banks), weight.bias is not None]
        for bank, indices in zip(weight.banks, weight.indices, strict=True):
            recipe += [bank.format.ggml_type, *indices]
            operands += bank.planes
        if weight.bias is not None:
            operands.append(weight.bias)
    return recipe, operands


def linear(
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: Gate,
    feeds: StackedWeight | None = None,
    adapted: Adapted | None = None,
    *,
    threads: int,
) -> tuple[jax.Array, ...]:
    terms, chosen = adapted or ((None,) * len(weights), None)
    recipe = [norm is not None, residual is not None, adapted is not None, gated, weights[0].layers]
    operands = [array for array in (norm and norm.weight, residual, chosen) if array is not None]
    for weight, term in zip(weights, terms, strict=True):
        numbers, arrays = _described([weight])
        recipe += [*numbers, term is not None]
        operands += [*arrays, *(term or ())]
    results = [_floats(len(x), weight.rows) for weight in weights[: 1 if gated else None]]
    eps = np.float32(norm.eps if norm else 0)
    call = _call("linear", results)
    return tuple(
        call(x, layer, count, *operands, recipe=np.array(recipe, np.int32), eps=eps, threads=np.int32(threads))
    )


def route(logits: jax.Array, used: int, count: jax.Array, *, threads: int) -> Routing:
    results = jax.ShapeDtypeStruct((len(logits), used), jnp.int32), _floats(len(logits), used)
    return Routing(*_call("route", results)(logits, jnp.int32(count), threads=np.int32(threads)))


def experts(
    x: jax.Array,
    routing: Routing,
    weights: ExpertWeights,
    layer: jax.Array,
    count: jax.Array,
    gate: Gate,
    *,
    threads: int,
) -> jax.Array:
    recipe, arrays = _described(weights)
    numbers = np.array([gate, weights.gate.layers, weights.ffn_width, *recipe], np.int32)
    call = _call("experts", _floats(*x.shape))
    return call(x, *routing, layer, jnp.int32(count), *arrays, recipe=numbers, threads=np.int32(threads))


def attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array] | None,
    pool: PagePool,
    batch: RaggedBatch,
    slot: Any,
    window: int | None,
    scale: float,
    angles: tuple[jax.Array, jax.Array] | None = None,
    feeds: StackedWeight | None = None,
    *,
    threads: int,
) -> tuple[jax.Array, jax.Array, PagePool]:
    planes, structure = jax.tree.flatten(pool)
    numbers = sum(jax.tree.leaves(slot)), batch.starts, batch.past, batch.pages, batch.tails
    no_angles = [np.zeros((len(q), 0), np.float32)] * 2
    operands = [q, *(jnp.asarray(array, jnp.int32) for array in numbers), *(angles or no_angles)]
    written = planes if new else []
    results = [_floats(*q.shape), _floats(*q.shape[:2]), *(jax.ShapeDtypeStruct(p.shape, p.dtype) for p in written)]
    in_place = {len(operands) + i: 2 + i for i in range(len(written))}
    out, log_total, *written = _call("attention", results, input_output_aliases=in_place)(
        *operands,
        *planes,
        *(new or ()),
        key_bits=np.int32(pool.format.key_bits),
        value_bits=np.int32(pool.format.value_bits),
        window=np.int32(min(window or 0, np.iinfo(np.int32).max)),
        scale=np.float32(scale),
        threads=np.int32(threads),
    )
    return out, log_total, jax.tree.unflatten(structure, written) if new else pool


def rms_norm(x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array, *, threads: int) -> jax.Array:
    call = _call("rms_norm", _floats(*x.shape))
    return call(x, norm.weight, layer, count, eps=np.float32(norm.eps), threads=np.int32(threads))


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array, count: jax.Array, *, threads: int) -> jax.Array:
    """Not in place: XLA would first copy x, padding and all, out of the results of `linear`."""
    return _call("rope", _floats(*x.shape))(x, cos, sin, count, threads=np.int32(threads))


def embed(tokens: jax.Array, table: QuantArray, count: jax.Array, *, threads: int) -> jax.Array:
    call = _call("embed", _floats(len(tokens), table.columns))
    format, rows = np.int32(table.format.ggml_type), np.int32(table.rows)
    return call(tokens, table.planes[0], count, format=format, rows=rows, threads=np.int32(threads))


def sigmoid_gate(x: jax.Array, gate: jax.Array, count: jax.Array, *, threads: int) -> jax.Array:
    return _call("sigmoid_gate", _floats(*x.shape))(x, gate, jnp.int32(count), threads=np.int32(threads))


def gelu_gate(x: jax.Array, gate: jax.Array, count: jax.Array, *, threads: int) -> jax.Array:
    return _call("gelu_gate", _floats(*x.shape))(x, gate, jnp.int32(count), threads=np.int32(threads))


def gate(kind: Gate, gate: jax.Array, up: jax.Array, count: jax.Array, *, threads: int) -> jax.Array:
    if kind == Gate.GELU:
        return gelu_gate(up, gate, count, threads=threads)
    return up * sigmoid_gate(gate, gate, count, threads=threads)


def soft_cap(x: jax.Array, cap: float, count: jax.Array, *, threads: int) -> jax.Array:
    call = _call("soft_cap", _floats(*x.shape), input_output_aliases={0: 0})
    return call(x, jnp.int32(count), cap=np.float32(cap), threads=np.int32(threads))


def _with_rows(name: str, shape: tuple[int, ...], rows: jax.Array, slot: Any, batch: RaggedBatch) -> Any:
    """A call that gives a result of this shape, and updates `rows` in place."""
    call = _call(name, (_floats(*shape), _floats(*rows.shape)), input_output_aliases={0: 1})
    return partial(call, rows, jnp.int32(sum(jax.tree.leaves(slot))), batch.starts, batch.past, batch.tails)


def causal_conv(
    x: jax.Array,
    taps: jax.Array,
    layer: jax.Array,
    history: jax.Array,
    slot: Any,
    batch: RaggedBatch,
    silu: bool,
    *,
    threads: int,
) -> tuple[jax.Array, jax.Array]:
    call = _with_rows("causal_conv", x.shape, history, slot, batch)
    return tuple(call(layer, x, taps, silu=np.bool_(silu), threads=np.int32(threads)))


def gated_delta(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    alpha: jax.Array,
    weights: DeltaWeights,
    layer: jax.Array,
    state: jax.Array,
    slot: Any,
    batch: RaggedBatch,
    *,
    threads: int,
) -> tuple[jax.Array, jax.Array]:
    call = _with_rows("gated_delta", gate.shape, state, slot, batch)
    operands = layer, qkv, gate, beta, alpha, weights.decay, weights.dt_bias, weights.norm.weight
    return tuple(call(*operands, eps=np.float32(weights.norm.eps), threads=np.int32(threads)))


def draw(logits: jax.Array, active: jax.Array, *settings: jax.Array, threads: int) -> Sequence[jax.Array]:
    """Tokens, failures and mirostat thresholds, each [R]. `settings` are the batch's arrays, then the state's."""
    results = [jax.ShapeDtypeStruct(active.shape, dtype) for dtype in (np.int32, np.bool_, np.float32)]
    return _call("draw", results, vmap_method="sequential")(logits, active, *settings, threads=np.int32(threads))


def logprobs(logits: jax.Array, active: jax.Array, tokens: jax.Array, top: int, *, threads: int) -> Sequence[jax.Array]:
    """Each token's logprob [R], and the `top` likeliest tokens and their logprobs [R, top]."""
    rows = len(logits)
    results = [_floats(rows), jax.ShapeDtypeStruct((rows, top), np.int32), _floats(rows, top)]
    return _call("logprobs", results, vmap_method="sequential")(logits, active, tokens, threads=np.int32(threads))


def untouched_zeros(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
    """Zeros that XLA owns, so they can be donated, and that take no memory until they are written."""
    return _call("zeros", jax.ShapeDtypeStruct(shape, dtype), has_side_effect=True)()


def repack(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    """GGUF rows, uint8 [N, row bytes], into tiles of the "cpu" layout."""
    rows, (tiles,) = np.ascontiguousarray(plain_rows(format, rows)), planes
    blocks = rows.shape[1] // format.plain_bytes
    if (
        tiles.shape != (-(-len(rows) // TILE_ROWS), TILE_ROWS * blocks * format.held_bytes)
        or not tiles.flags.c_contiguous
    ):
        raise ValueError(f"{rows.shape} bytes of rows do not fill tiles of shape {tiles.shape}")
    library.require().jaxinfer_repack(
        ctypes.c_int32(format.ggml_type),
        ctypes.c_void_p(rows.ctypes.data),
        ctypes.c_int64(len(rows)),
        ctypes.c_int64(blocks),
        ctypes.c_void_p(tiles.ctypes.data),
    )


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
