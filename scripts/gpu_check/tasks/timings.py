"""Single kernels' speed. Everything compiles before its turn on the card."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from build_random_model import Shape
from jax import lax

from gpu_check.shapes import ALL_SHAPES
from gpu_check.tasks.variants import Variant
from gpu_check.worker import Events, Result, Turn
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.kernel_cases import random_weight
from jaxinfer.backends.kernels import Kernels
from jaxinfer.backends.timing import best_seconds
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, CacheFormat
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.ops import RaggedBatch
from jaxinfer.quant.array import StackedWeight
from jaxinfer.quant.formats import FORMATS, Format

Call = Callable[[], Any]
_LAYERS = 16  # enough not to fit the L2 cache
_LAUNCHES = 128  # in one program, which hides the time to dispatch it
_READS = 16  # queued at once, for the same reason


def _sizes(variant: Variant) -> tuple[int, int]:
    """Layers and launches."""
    return (2, 2) if variant.interpreted else (_LAYERS, _LAUNCHES)


def _compiled(call: Call) -> Call:
    jax.block_until_ready(call())
    return call


def _plain_read(variant: Variant) -> tuple[Call, int]:
    """A call that only reads, and its bytes. The card's bandwidth is measured with it."""
    data, total = jnp.ones(1 << (20 if variant.interpreted else 28), jnp.int32), jax.jit(jnp.sum)
    return _compiled(lambda: [total(data) for _ in range(_READS)]), _READS * data.nbytes


def _rate(seconds: float, size: int, bandwidth: float) -> str:
    return f"{seconds * 1e6:.1f} µs, {size / seconds / bandwidth:.0%}"


def _weight_stack(kernels: Kernels, format: Format, layers: int, rows: int, columns: int) -> StackedWeight:
    (bank,) = random_weight(format, kernels, 1, rows, columns).banks
    return StackedWeight((jax.tree.map(lambda plane: jnp.repeat(plane, layers, 0), bank),), (tuple(range(layers)),))


def _products(kernels: Kernels, launches: int, x: jax.Array, weight: StackedWeight) -> jax.Array:
    def add(launch: jax.Array, total: jax.Array) -> jax.Array:
        return kernels.linear(x, (weight,), launch % weight.layers, jnp.int32(len(x)), None, total, False)[0]

    return lax.fori_loop(0, launches, add, jnp.zeros((len(x), weight.rows), jnp.float32))


def matmul(variant: Variant, shape: str, formats: list[str]) -> Events:
    kernels, (layers, launches) = variant.backend().kernels, _sizes(variant)
    rows, columns = ALL_SHAPES[shape].width, ALL_SHAPES[shape].ffn_width
    names = [name for name in formats if name in ("Q4_K", "Q6_K", "IQ4_XS", "IQ2_XXS")] or formats[:1]
    weights = {name: _weight_stack(kernels, FORMATS[name], layers, rows, columns) for name in names}
    dense = [jax.random.normal(key, (rows, columns), jnp.float16) for key in jax.random.split(jax.random.key(0), 4)]
    ours = jax.jit(partial(_products, kernels, launches))
    theirs = jax.jit(lambda inputs, dense: [jnp.dot(x, dense[i % len(dense)].T) for i, x in enumerate(inputs)])
    cases = []  # tokens, column, program, its launches, and the bytes that one reads
    for tokens in (1,) if variant.interpreted else (1, 8, 16, 32, 512):
        x = jax.random.normal(jax.random.key(1), (tokens, columns))
        for name, weight in weights.items():
            size = rows * FORMATS[name].row_bytes(columns)
            cases.append((tokens, name, _compiled(partial(ours, x, weight)), launches, size))
        inputs = [(x + i).astype(jnp.float16) for i in range(2 * layers)]
        cases.append(
            (tokens, "XLA's dense f16", _compiled(partial(theirs, inputs, dense)), 2 * layers, dense[0].nbytes)
        )
    read, read_bytes = _plain_read(variant)
    yield Turn()
    bandwidth = read_bytes / best_seconds(read)
    for tokens, column, call, count, size in cases:
        text = _rate(best_seconds(call) / count, size, bandwidth)
        yield Result("matmul", f"{tokens} tokens", column, text)
    yield Result("matmul", "100% is a plain read", names[0], f"{bandwidth / 1e9:,.0f} GB/s")


def _decoder(kernels: Kernels, sizes: Shape, layers: int, format: CacheFormat, pages: int, launches: int) -> Any:
    """A function of the depth that attends for one token. The time does not depend on what the pages hold."""
    pool = jax.tree.map(
        jnp.ones_like, abstract_pool(PageGeometry(sizes.kv_heads, sizes.head_dim), layers, format, pages, 1)
    )
    q, k = (jnp.ones((1, heads, sizes.head_dim)) for heads in (sizes.heads, sizes.kv_heads))
    table = np.random.default_rng(0).permutation(pages)[None]

    @partial(jax.jit, donate_argnums=0)
    def run(pool: Any, depth: jax.Array) -> Any:
        batch = RaggedBatch(*(jnp.asarray(field, jnp.int32) for field in ([0, 1], [depth], table, [0])))

        def attend(launch: jax.Array, state: Any) -> Any:
            return kernels.attention(state[0], (k, k), state[1], batch, launch % layers, None, 0.1)[::2]

        return lax.fori_loop(0, launches, attend, (q, pool))

    def decode(depth: int) -> jax.Array:
        nonlocal pool
        out, pool = run(pool, depth)
        return out

    return decode


def attention(variant: Variant, shape: str, caches: list[str]) -> Events:
    kernels, (layers, launches), sizes = variant.backend().kernels, _sizes(variant), ALL_SHAPES[shape]
    geometry = PageGeometry(sizes.kv_heads, sizes.head_dim)
    depths, cases = (130,) if variant.interpreted else (512, 2048, 8192, 32768), []
    for format in (CACHE_FORMATS[name] for name in caches):
        decode = _decoder(kernels, sizes, layers, format, format.pages_for(max(depths) + 1), launches)
        cases += [(format, depth, _compiled(partial(decode, depth))) for depth in depths]
    read, read_bytes = _plain_read(variant)
    yield Turn()
    bandwidth = read_bytes / best_seconds(read)
    for format, depth, call in cases:
        text = _rate(best_seconds(call) / launches, depth * format.slot_bytes(geometry) // PAGE_TOKENS, bandwidth)
        yield Result("attention", f"Depth {depth}", format.name, text)
    yield Result("attention", "100% is a plain read", caches[0], f"{bandwidth / 1e9:,.0f} GB/s")


def tiles(variant: Variant, shape: str) -> Events:
    """The tuner keeps its result for later runs on this card."""
    from jaxinfer.backends.gpu import tuner as gpu_tuner

    before, sizes = choose_backend(variant.as_users_get_it()).tuning, ALL_SHAPES[shape]
    yield Turn()
    after = gpu_tuner.tune(before, _sizes(variant)[0], sizes.width, sizes.ffn_width, 33 if variant.interpreted else 512)
    for step in ("decode", "prefill"):
        yield Result("tiles", step, "Before", str(getattr(before, step)))
        yield Result("tiles", step, "After", str(getattr(after, step)))
