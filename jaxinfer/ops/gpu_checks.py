"""Small cases on which a GPU kernel is compared with the reference, and its decode tiles with its prefill tiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config import PAGE_TOKENS, CacheFormat, ModelConfig
from jaxinfer.ops import attention_reference, matmul_reference
from jaxinfer.ops.first_use import Outcome
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.pallas import gpu_attention, gpu_matmul
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.quant import gpu_layout, kv_codec
from jaxinfer.quant.array import Norm, StackedWeight, abstract_array
from jaxinfer.quant.blocks import FLOAT_TYPES
from jaxinfer.quant.formats import BF16, Q4_K, Q5_K, Q6_K, Format
from jaxinfer.quant.kv import PagePool, abstract_pool

_F16_LIMIT = 4 * 2.0**-11  # a few roundings of each operand
_BF16_LIMIT = 2.0**-8
_PACKING_LIMIT = 1.05  # of the reference's own error in quantizing a page


def _distance(got: jax.Array, want: jax.Array) -> float:
    """The worst row's root-mean-square error, over that of all values."""
    difference = np.asarray(got, np.float64) - np.asarray(want)
    return float(np.sqrt((difference**2).mean(-1).max() / (np.asarray(want, np.float64) ** 2).mean()))


def random_rows(format: Format, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """GGUF rows with every bit random, but for finite scales."""
    if not format.quantized:
        return (0.05 * rng.standard_normal((rows, columns), np.float32)).astype(FLOAT_TYPES[format]).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // format.block_values, format.block_bytes), np.uint8)
    halves = rng.uniform(1e-4, 1e-3, (*blocks.shape[:2], 2 if format in (Q4_K, Q5_K) else 1)).astype(np.float16)
    start = format.block_bytes - 2 if format == Q6_K else 0
    blocks[..., start : start + 2 * halves.shape[-1]] = halves.view(np.uint8)
    return blocks.reshape(rows, -1)


def random_weight(format: Format, layers: int, rows: int, columns: int, rng: np.random.Generator) -> StackedWeight:
    bank = abstract_array(format, "gpu", layers, rows, columns)
    planes = [np.empty(plane.shape, plane.dtype) for plane in bank.planes]
    for layer in range(layers):
        gpu_layout.repack(format, random_rows(format, rows, columns, rng), [plane[layer] for plane in planes])
    return StackedWeight((bank.replace(planes=tuple(map(jnp.asarray, planes))),), (tuple(range(layers)),))


def check_matmul(format: Format, tuning: Tuning) -> Outcome:
    """Ragged in rows and tokens, and long enough for its sums to be split."""
    rng, tokens, rows, columns = np.random.default_rng(0), DECODE_TOKENS + 5, 200, 1024
    weight = random_weight(format, 2, rows, columns, rng)
    x, residual = rng.standard_normal((tokens, columns), np.float32), rng.standard_normal((tokens, rows), np.float32)
    norm = Norm(jnp.asarray(rng.uniform(1, 3, (2, columns)), jnp.float32), 1e-5)

    def run(linear: Callable[..., Any], count: int) -> jax.Array:
        def call(x: jax.Array, weight: StackedWeight, residual: jax.Array) -> jax.Array:
            return linear(x, (weight,), jnp.int32(1), jnp.int32(count), norm, residual, False)[0]

        return jax.jit(call)(x[:count], weight, residual[:count])

    kernel = partial(gpu_matmul.linear, tuning=tuning)
    want, many, few = run(matmul_reference.linear, tokens), run(kernel, tokens), run(kernel, 3)
    error = _distance(np.concatenate([many, few]), np.concatenate([want, want[:3]]))  # type: ignore[arg-type]
    return Outcome(error / (_BF16_LIMIT if format == BF16 else _F16_LIMIT), np.array_equal(many[:3], few))


def _packing_error(pool: PagePool, keys: np.ndarray, values: np.ndarray, page: int) -> float:
    """How well a page holds these rows [64, Hkv, D], against the reference's packing of them."""
    exact = kv_codec.to_f16(jnp.asarray(keys.transpose(1, 2, 0))), kv_codec.to_f16(jnp.asarray(values.swapaxes(0, 1)))
    if not pool.format.quantized:
        return 0.0 if all(map(np.array_equal, exact, (pool.keys[page, 1], pool.values[page, 1]))) else np.inf

    @jax.jit
    def errors(pool: PagePool) -> jax.Array:
        stored = kv_codec.PackedPage(*(plane[page, 1] for plane in jax.tree.leaves(pool)[:4]))
        pages = stored, kv_codec.pack_page(*exact, jnp.bool_(False), pool.format)
        rotated = kv_codec.hadamard(keys).transpose(1, 2, 0), kv_codec.hadamard(values).swapaxes(0, 1)  # type: ignore[arg-type]
        pairs = [zip(kv_codec.unpack_page(packed, pool.format), rotated, strict=True) for packed in pages]
        return jnp.array([[jnp.linalg.norm(got - want) for got, want in pair] for pair in pairs])

    ours, theirs = np.asarray(errors(pool))
    return float((ours / theirs).max()) / _PACKING_LIMIT


def check_attention(format: CacheFormat, group: int, dim: int, tuning: Tuning) -> Outcome:
    """A prompt of several pages at once, and then its last tokens again as a decode step would run them."""
    rng, tokens, last, heads = np.random.default_rng(0), 4 * PAGE_TOKENS + 9, 3, 2
    config = ModelConfig("check", 1, 1, 1, 2, heads * group, heads, dim, tokens, 0.0, ())
    table = rng.permutation(format.pages_for(tokens)).astype(np.int32)
    empty = jax.tree.map(lambda plane: np.zeros(plane.shape, plane.dtype), abstract_pool(config, format, len(table), 1))
    q, k, v = (rng.standard_normal((tokens, count, dim), np.float32) for count in (heads * group, heads, heads))

    def run(attention: Callable[..., Any], pool: PagePool, begin: int) -> tuple[jax.Array, jax.Array, PagePool]:
        batch = RaggedBatch(*(jnp.asarray(x, jnp.int32) for x in ([0, tokens - begin], [begin], table[None], [0])))
        call = jax.jit(partial(attention, window=None, scale=dim**-0.5))
        return call(q[begin:], (k[begin:], v[begin:]), pool, batch, jnp.int32(1))

    kernel = partial(gpu_attention.attention, tuning=tuning)
    many, _, pool = run(kernel, empty, 0)
    few = run(kernel, pool, tokens - last)[0]
    # The reference reads the kernel's pages, since a tie in rounding may give the two packers different codes.
    want = run(attention_reference.attention, pool, tokens - last)[0]
    second = slice(PAGE_TOKENS, 2 * PAGE_TOKENS)
    packing = _packing_error(pool, k[second], v[second], table[format.sink_pages + 1])
    errors = [_distance(got, want) / _F16_LIMIT for got in (many[-last:], few)]
    return Outcome(float(np.max([*errors, packing if not packing <= 1 else 0])), np.array_equal(many[-last:], few))
