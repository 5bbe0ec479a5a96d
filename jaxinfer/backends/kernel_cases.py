"""Small cases on which any back end's kernel is compared with the reference, and its decode with its prefill.

The kernel runs on JAX's default device. The reference runs on the CPU, unless JAX was started without one.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool, abstract_pool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS, CacheFormat
from jaxinfer.formulas import Gate
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.quant.array import Norm, StackedWeight, abstract_array
from jaxinfer.quant.blocks import FLOAT_TYPES
from jaxinfer.quant.formats import MXFP4, Format

_FEW, _MANY = 3, 37  # tokens that every back end treats as decode, and as prefill
_LENGTHS = 4 * PAGE_TOKENS + 9, PAGE_TOKENS + 5  # of the sequences that attend
_PACKING_LIMIT = 1.05  # of the reference's own error in quantizing a page


class Agreement(NamedTuple):
    error: float  # as `distance` measures it; infinite if the kernel wrote the cache wrongly
    same_bits: bool  # in a small batch as in a large one


def distance(got: Any, want: Any) -> float:
    """The worst row's root-mean-square error, over that of all values."""
    difference = np.asarray(got, np.float64) - np.asarray(want)
    return float(np.sqrt((difference**2).mean(-1).max() / (np.asarray(want, np.float64) ** 2).mean()))


def random_rows(format: Format, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """GGUF rows with every bit random, but for finite scales."""
    if not format.quantized:
        return (0.05 * rng.standard_normal((rows, columns), np.float32)).astype(FLOAT_TYPES[format]).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // format.block_values, format.block_bytes), np.uint8)
    if format == MXFP4:
        blocks[..., 0] = rng.integers(115, 119, blocks.shape[:2])  # the exponent of its factor
    else:
        factors = rng.uniform(1e-4, 1e-3, (*blocks.shape[:2], format.factor_count)).astype(np.float16)
        blocks[..., format.factors_at : format.factors_at + 2 * format.factor_count] = factors.view(np.uint8)
    return blocks.reshape(rows, -1)


def random_weight(format: Format, kernels: Kernels, layers: int, rows: int, columns: int) -> StackedWeight:
    """In the layout of `kernels`, as NumPy arrays. The values are the same in every layout."""
    rng, bank = np.random.default_rng(0), abstract_array(format, kernels.layout, layers, rows, columns)
    planes = [np.zeros(plane.shape, plane.dtype) for plane in bank.planes]
    for layer in range(layers):
        kernels.repack(format, random_rows(format, rows, columns, rng), [plane[layer] for plane in planes])
    return StackedWeight((bank.replace(planes=tuple(planes)),), (tuple(range(layers)),))


def host_device() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def run_case(case: Callable[..., Any], op: Callable[..., Any], *arguments: Any) -> Any:
    """`case(op, *arguments)`, compiled, as NumPy arrays."""
    return jax.device_get(jax.jit(case, static_argnums=0)(op, *arguments))


def run_reference(case: Callable[..., Any], op: Callable[..., Any], *arguments: Any) -> Any:
    """`run_case` on the CPU. A case is small, so optimizing its program would take far longer than it saves."""
    host = host_device()
    options = {"xla_backend_optimization_level": 0} if host else None
    program = jax.jit(case, static_argnums=0, compiler_options=options)
    return jax.device_get(program(op, *jax.device_put(arguments, host)))


def _project(
    gated: Gate, linear: Callable[..., Any], x: jax.Array, weights: list[StackedWeight], norm: Any, residual: Any
) -> Any:
    *gate, last = weights
    layer, count = jnp.int32(1), jnp.int32(len(x))
    if gate:
        up = gate[0].replace(indices=((1, 0),))  # the other layer's matrix
        (x,), norm = linear(x, (*gate, up), layer, count, norm, None, gated, feeds=last), None
    return linear(x, (last,), layer, count, norm, residual, Gate.NONE)[0]


def compare_matmul(format: Format, kernels: Kernels, gated: Gate = Gate.NONE) -> Agreement:
    """Ragged in rows and tokens, long enough for split sums, and repacked. If `gated`, a gated launch feeds it."""
    rng, rows, columns = np.random.default_rng(1), 200, 1024
    x, residual = (0.1 * rng.standard_normal((_MANY, length), np.float32) for length in (columns, rows))
    norm = Norm(rng.uniform(1, 3, (2, columns)).astype(np.float32), 1e-5)  # type: ignore[arg-type]
    shapes = [(256, columns), (rows, 256)] if gated else [(rows, columns)]
    plain, packed = ([random_weight(format, owner, 2, *shape) for shape in shapes] for owner in (REFERENCE, kernels))
    project = partial(_project, gated)
    want = run_reference(project, REFERENCE.linear, x, plain, norm, residual)
    many, few = (run_case(project, kernels.linear, x[:n], packed, norm, residual[:n]) for n in (_MANY, _FEW))
    error = distance(np.concatenate([many, few]), np.concatenate([want, want[:_FEW]]))
    return Agreement(error, np.array_equal(many[:_FEW], few))


def _packing_errors(
    pack: Callable[..., Any], pool: PagePool, page: jax.Array, keys: jax.Array, values: jax.Array
) -> jax.Array:
    """[the pool's page, the reference's packing] by [keys, values], for the rows [64, Hkv, D]."""
    stored = kv_codec.PackedPage(*(plane[page, 1] for plane in jax.tree.leaves(pool)[:4]))
    exact = kv_codec.to_f16(keys.transpose(1, 2, 0)), kv_codec.to_f16(values.swapaxes(0, 1))
    pages = stored, pack(*exact, jnp.bool_(False), pool.format)
    rotated = kv_codec.hadamard(keys).transpose(1, 2, 0), kv_codec.hadamard(values).swapaxes(0, 1)
    pairs = [zip(kv_codec.unpack_page(packed, pool.format), rotated, strict=True) for packed in pages]
    return jnp.array([[jnp.linalg.norm(got - want) for got, want in pair] for pair in pairs])


def _is_well_stored(pool: PagePool, page: int, keys: np.ndarray, values: np.ndarray) -> bool:
    if pool.format.quantized:
        ours, theirs = run_reference(_packing_errors, kv_codec.pack_page, pool, page, keys, values)
        return bool((ours <= _PACKING_LIMIT * theirs).all())
    exact = keys.transpose(1, 2, 0).astype(np.float16), values.swapaxes(0, 1).astype(np.float16)
    return all(map(np.array_equal, exact, (pool.keys[page, 1], pool.values[page, 1])))


def _attend(attention: Callable[..., Any], q: Any, new: Any, pool: PagePool, batch: RaggedBatch, angles: Any) -> Any:
    return attention(q, new, pool, batch, jnp.int32(1), None, q.shape[-1] ** -0.5, angles=angles)[::2]


class _Run(NamedTuple):
    """Some consecutive tokens of one of the case's sequences."""

    sequence: int
    begin: int
    end: int
    tail: int

    @property
    def rows(self) -> np.ndarray:
        return sum(_LENGTHS[: self.sequence]) + np.arange(self.begin, self.end)


def compare_attention(format: CacheFormat, group: int, dim: int, kernels: Kernels) -> Agreement:
    """Two prompts of several pages at once, and then their last tokens again as a decode step would run them."""
    rng, heads, (first, second) = np.random.default_rng(0), 2, _LENGTHS
    prefill = [_Run(0, 0, first, 0), _Run(1, 0, second, 1)]
    # A decode step has a row for each token, and that picks its tiles.
    decode = [_Run(0, first - 2, first, 0), _Run(1, second - 1, second, 1), _Run(1, 0, 0, 2)]
    # The reference completes no page and so reads the kernel's, since a tie may give two packers different codes.
    edges = [(sequence, begin) for sequence, length in enumerate(_LENGTHS) for begin in range(0, length, PAGE_TOKENS)]
    most = PAGE_TOKENS - format.quantized
    pieces = [_Run(s, begin, min(begin + most, _LENGTHS[s]), i) for i, (s, begin) in enumerate(edges)]

    tables = rng.permutation(2 * format.pages_for(first)).reshape(2, -1)
    shapes = abstract_pool(PageGeometry(heads, dim), 2, format, tables.size, len(pieces))
    q, k, v = (rng.standard_normal((first + second, n, dim), np.float32) for n in (heads * group, heads, heads))
    turns = rng.uniform(0, 2 * np.pi, (first + second, dim // 2)).astype(np.float32)
    cos, sin = np.cos(turns), np.sin(turns)

    def attend(run: Callable[..., Any], owner: Kernels, pool: PagePool, runs: list[_Run]) -> tuple[Any, Any, PagePool]:
        sequences, begins, ends, tails = np.array(runs).T
        fields: list[Any] = [
            x.astype(np.int32) for x in (np.cumsum([0, *(ends - begins)]), begins, tables[sequences], tails)
        ]
        rows = np.concatenate([each.rows for each in runs])
        new, angles = (k[rows], v[rows]), (cos[rows], sin[rows])
        out, pool = run(_attend, owner.attention, q[rows], new, pool, RaggedBatch(*fields), angles)
        return rows, out.reshape(len(rows), -1), pool

    _, many, pool = attend(run_case, kernels, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), prefill)
    decoded, few, _ = attend(run_case, kernels, pool, decode)
    known, want, _ = attend(run_reference, REFERENCE, pool, pieces)
    sizes = np.sqrt((want**2).mean(1, keepdims=True))  # an early token averages fewer values, so it is larger
    last = np.searchsorted(known, decoded)
    errors = distance(many[known] / sizes, want / sizes), distance(few / sizes[last], want[last] / sizes[last])
    page = slice(PAGE_TOKENS, 2 * PAGE_TOKENS)
    keys = run_reference(operator.call, REFERENCE.rope, k[page], cos[page], sin[page], PAGE_TOKENS)
    is_sound = np.isfinite(many).all() and _is_well_stored(pool, int(tables[0, format.sink_pages + 1]), keys, v[page])
    return Agreement(float(np.max(errors)) if is_sound else np.inf, np.array_equal(many[decoded], few))
