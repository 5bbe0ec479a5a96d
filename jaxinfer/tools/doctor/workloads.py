"""Each op at the sizes of an 8B model, as shapes: to see which kernel it takes, to compile it, and to time it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.storage import host_zeros
from jaxinfer.backends.timing import best_seconds
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS, CacheFormat
from jaxinfer.formulas import DeltaWeights, ExpertWeights, Gate, Routing
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.quant.array import Norm, StackedWeight, abstract_array
from jaxinfer.quant.formats import Q4_K, Format
from jaxinfer.sampling.batch import SamplingBatch, constant_batch
from jaxinfer.sampling.sampler import sample_step, start_state
from jaxinfer.sampling_params import SamplingParams

WIDTH, KV_HEADS, GROUP, HEAD_DIM, VOCABULARY = 4096, 8, 4, 128, 128_256
DEPTH, PREFILL_TOKENS, TAPS = 8192, 512, 4
EXPERTS, USED, EXPERT_SHAPE = 32, 8, (512, 1024)  # a small model's, so that one layer fits the timed bytes
_FILLER = 0x3C  # as any float type's bytes, it makes an ordinary number


class Work(NamedTuple):
    function: Callable[..., Any]  # returns its first argument anew, so that can be donated
    arguments: tuple[Any, ...]  # shapes, but for the arrays whose values matter
    bytes_moved: int


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _repeated(step: Callable[..., Any], times: int, bytes_each: int, *arguments: Any) -> Work:
    """`step(index, state, *rest)` in a loop, as a model's layers run."""

    def loop(state: Any, *rest: Any) -> Any:
        return lax.fori_loop(0, times, lambda index, state: step(jnp.int32(index), state, *rest), state)

    return Work(loop, arguments, times * bytes_each)


def matmul(format: Format, backend: Backend, tokens: int, size: int) -> Work:
    each = WIDTH * format.row_bytes(WIDTH)
    layers = max(size // each, 2)
    bank = abstract_array(format, backend.kernels.layout, layers, WIDTH, WIDTH)

    def step(layer: jax.Array, total: jax.Array, x: jax.Array, weight: StackedWeight) -> jax.Array:
        return backend.kernels.linear(x, (weight,), layer, jnp.int32(tokens), None, total, False)[0]

    x = _floats(tokens, WIDTH)
    return _repeated(step, layers, each, x, x, StackedWeight((bank,), (tuple(range(layers)),)))


def attention(format: CacheFormat, backend: Backend, tokens: int, size: int) -> Work:
    geometry = PageGeometry(KV_HEADS, HEAD_DIM)
    each, pages = DEPTH * (format.slot_bytes(geometry) // PAGE_TOKENS), format.pages_for(DEPTH + tokens)
    layers, table = max(size // each, 2), np.random.default_rng(0).permutation(pages)[None]
    fields: list[Any] = [np.asarray(field, np.int32) for field in ([0, tokens], [DEPTH], table, [0])]

    def step(slot: jax.Array, state: Any, k: jax.Array, batch: RaggedBatch) -> Any:
        return backend.kernels.attention(state[0], (k, k), state[1], batch, slot, None, HEAD_DIM**-0.5)[::2]

    state = _floats(tokens, KV_HEADS * GROUP, HEAD_DIM), abstract_pool(geometry, layers, format, pages, 1)
    return _repeated(step, layers, each, state, _floats(tokens, KV_HEADS, HEAD_DIM), RaggedBatch(*fields))


def _over_activations(step: Callable[..., Any], size: int, x: Any, *rest: Any) -> Work:
    each = 2 * 4 * WIDTH * x.shape[0]  # read and written
    return _repeated(step, max(size // each, 2), each, x, *rest)


def rms_norm(backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, x: jax.Array, norm: Norm) -> jax.Array:
        return backend.kernels.rms_norm(x, norm, jnp.int32(0), jnp.int32(tokens))

    return _over_activations(step, size, _floats(tokens, WIDTH), Norm(_floats(1, WIDTH), 1e-5))


def rope(backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, x: jax.Array, cos: jax.Array) -> jax.Array:
        return backend.kernels.rope(x, cos, cos, jnp.int32(tokens))

    cos = np.full((tokens, HEAD_DIM // 2), 0.5**0.5, np.float32)  # a true turn, or x would dwindle to denormals
    return _over_activations(step, size, _floats(tokens, WIDTH // HEAD_DIM, HEAD_DIM), cos)


def _gate(name: str, backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, x: jax.Array, gate: jax.Array) -> jax.Array:
        return getattr(backend.kernels, name)(x, gate, jnp.int32(tokens))

    x, each = _floats(tokens, WIDTH), 3 * 4 * WIDTH * tokens
    return _repeated(step, max(size // each, 2), each, x, x)


sigmoid_gate, gelu_gate = partial(_gate, "sigmoid_gate"), partial(_gate, "gelu_gate")


def soft_cap(backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, x: jax.Array) -> jax.Array:
        return backend.kernels.soft_cap(x, 30.0, jnp.int32(tokens))

    return _over_activations(step, size, _floats(tokens, WIDTH))


def _one_sequence(tokens: int) -> RaggedBatch:
    fields: list[Any] = [np.asarray(field, np.int32) for field in ([0, tokens], [DEPTH], [[0]], [0])]
    return RaggedBatch(*fields)


def causal_conv(backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, state: Any, taps: jax.Array, batch: RaggedBatch) -> Any:
        return backend.kernels.causal_conv(state[0], taps, jnp.int32(0), state[1], jnp.int32(0), batch, True)

    state, each = (_floats(tokens, WIDTH), _floats(1, 1, TAPS - 1, WIDTH)), 2 * 4 * WIDTH * tokens
    return _repeated(step, max(size // each, 2), each, state, _floats(1, WIDTH, TAPS), _one_sequence(tokens))


def gated_delta(backend: Backend, tokens: int, size: int) -> Work:
    heads = WIDTH // HEAD_DIM
    each = 2 * 4 * heads * HEAD_DIM**2  # the state, read and written
    layers = max(size // each, 2)

    def step(slot: jax.Array, state: Any, qkv: Any, beta: Any, weights: DeltaWeights, batch: RaggedBatch) -> Any:
        return backend.kernels.gated_delta(qkv, state[0], beta, beta, weights, jnp.int32(0), state[1], slot, batch)

    state = _floats(tokens, WIDTH), _floats(1, layers, heads, HEAD_DIM, HEAD_DIM)
    decay: Any = np.full((1, heads), -0.01, np.float32)
    weights = DeltaWeights(decay, _floats(1, heads), Norm(_floats(1, HEAD_DIM), 1e-6))
    inputs = _floats(tokens, 2 * WIDTH), _floats(tokens, heads)
    return _repeated(step, layers, each, state, *inputs, weights, _one_sequence(tokens))


def route(backend: Backend, tokens: int, size: int) -> Work:
    def step(_: jax.Array, logits: jax.Array) -> jax.Array:
        chosen, shares = backend.kernels.route(logits, USED, jnp.int32(tokens))
        return logits.at[:, :USED].set(chosen * shares)

    return _repeated(step, 16, 4 * tokens * (EXPERTS + 2 * USED), _floats(tokens, EXPERTS))


def experts(backend: Backend, tokens: int, size: int) -> Work:
    """The bytes are those of one token's experts. Steps take a layer's experts in turn, so none is in a cache."""
    (ffn_width, width), turns = EXPERT_SHAPE, EXPERTS // USED
    each = 3 * USED * ffn_width * Q4_K.row_bytes(width)
    layers = max(size // (turns * each), 1)

    def stacked(rows: int, columns: int) -> StackedWeight:
        bank = abstract_array(Q4_K, backend.kernels.layout, layers, EXPERTS * rows, columns)
        return StackedWeight((bank,), (tuple(range(layers)),))

    def step(index: jax.Array, total: jax.Array, x: jax.Array, shares: jax.Array, weights: ExpertWeights) -> jax.Array:
        chosen = (index * USED + jnp.arange(shares.size, dtype=jnp.int32).reshape(shares.shape)) % EXPERTS
        routing, count = Routing(chosen, shares), jnp.int32(tokens)
        return total + backend.kernels.experts(x, routing, weights, index // turns, count, Gate.SILU)

    weights = ExpertWeights(stacked(ffn_width, width), stacked(ffn_width, width), stacked(width, ffn_width))
    x = _floats(tokens, width)
    return _repeated(step, layers * turns, each, x, x, _floats(tokens, USED), weights)


def embed(backend: Backend, tokens: int, size: int) -> Work:
    def look_up(_: jax.Array, ids: jax.Array, table: Any) -> jax.Array:
        return backend.kernels.embed(ids, table, jnp.int32(tokens))

    table = abstract_array(Q4_K, backend.kernels.layout, 1, WIDTH, WIDTH)
    ids = np.random.default_rng(0).integers(0, WIDTH, tokens, np.int32)
    return Work(look_up, (_floats(tokens, WIDTH), ids, table), tokens * (4 * WIDTH + Q4_K.row_bytes(WIDTH)))


def sampling_batch(rows: int, vocabulary: int) -> SamplingBatch:
    """Greedy rows, and rows with the default filters. All ask for logprobs."""
    each = [SamplingParams(temperature=0.8 if row % 4 else 0, logprobs=1, seed=row).resolved() for row in range(rows)]
    return constant_batch(each, 0, vocabulary)


def sample(backend: Backend, tokens: int, size: int) -> Work:
    def draw(logits: jax.Array, batch: SamplingBatch) -> jax.Array:
        drawn = sample_step(logits, batch, start_state(batch), backend=backend)[0]
        return logits.at[jnp.arange(len(logits)), drawn.tokens].add(-1.0)

    rows = min(tokens, 16)
    logits = 3 * np.random.default_rng(0).standard_normal((rows, VOCABULARY), np.float32)
    return Work(draw, (logits, sampling_batch(rows, VOCABULARY)), logits.nbytes)


def bytes_per_second(work: Work, device: jax.Device) -> float:
    def filled(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = host_zeros(leaf)  # type: ignore[arg-type]
            leaf.view(np.uint8).fill(_FILLER)
        return jax.device_put(leaf, device, may_alias=True)

    state, *rest = jax.tree.map(filled, work.arguments)
    program = jax.jit(work.function, donate_argnums=0, keep_unused=True)

    def run() -> Any:
        nonlocal state
        state = program(state, *rest)
        return state

    return work.bytes_moved / best_seconds(run, rounds=3)
