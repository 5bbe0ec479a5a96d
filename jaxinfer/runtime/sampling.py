"""The compiled sampler. A row's result depends on its own logits, settings and position, and on nothing else."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.grammar.choice import MAX_STEPS, check_token_ids, random_key
from jaxinfer.grammar.masks import mask_words
from jaxinfer.runtime import filters
from jaxinfer.runtime.sampling_batch import Integers, Reals, SamplingBatch, bias_arrays, penalty_window, settings_row
from jaxinfer.runtime.selection import BLOCK, fraction_sum, largest, padded, pick, when
from jaxinfer.sampling_params import MAX_TOP_LOGPROBS, SamplingParams

Rows = Callable[[jax.Array], jax.Array]  # takes the rows in hand out of an array that has all of them
T = TypeVar("T")


class SamplerState(NamedTuple):
    """What a scan carries from token to token, for at most MAX_STEPS of them."""

    steps: jax.Array  # int32 [R], tokens drawn since the batch was packed
    recent: jax.Array  # int32 [R, MAX_STEPS], those tokens
    mu: jax.Array  # float32 [R], mirostat's threshold


class Sampled(NamedTuple):
    tokens: jax.Array  # int32 [R], always a valid id
    failed: jax.Array  # bool [R]: the logits hold NaN or +inf, or no token is allowed
    logprob: jax.Array  # float32 [R]; this and the next two are the model's own, and 0 unless the row asked
    top_tokens: jax.Array  # int32 [R, MAX_TOP_LOGPROBS]
    top_logprobs: jax.Array  # float32 [R, MAX_TOP_LOGPROBS]
    mu: jax.Array  # float32 [R]


def start_state(batch: SamplingBatch) -> SamplerState:
    rows = len(batch.integers)
    mu = jnp.asarray(batch.reals)[:, Reals._fields.index("mu")]
    return SamplerState(jnp.zeros(rows, jnp.int32), jnp.zeros((rows, MAX_STEPS), jnp.int32), mu)


@partial(jax.jit, static_argnames="by_row")
def sample_step(
    logits: jax.Array,
    batch: SamplingBatch,
    state: SamplerState,
    live: jax.Array | None = None,
    *,
    by_row: bool | None = None,
) -> tuple[Sampled, SamplerState]:
    """Draws a token for each row of float32 [R, V] logits that is live in `batch` and in `live`, bool [R].

    `by_row` visits the live rows one by one, so that the others cost nothing; it is the default on a CPU. An
    accelerator takes all rows at once.
    """
    active = batch.integers[:, Integers._fields.index("live")] != 0
    active = active if live is None else active & live
    count = len(logits)
    idle = Sampled(jnp.zeros(count, jnp.int32), jnp.zeros(count, bool), *_no_logprobs(count), state.mu)
    sampled = _for_rows(lambda rows: _sample_rows(rows, logits, batch, state, active), active, idle, by_row)
    recent = jnp.where(lax.iota(jnp.int32, MAX_STEPS) == state.steps[:, None], sampled.tokens[:, None], state.recent)
    return sampled, SamplerState(state.steps + active, recent, sampled.mu)


@partial(jax.jit, static_argnames="by_row")
def token_logprobs(
    logits: jax.Array, targets: jax.Array, count: jax.Array | int, *, by_row: bool | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For the first `count` rows of float32 [T, V]: `Sampled`'s three logprob fields for `targets`, int32 [T]."""
    active = lax.iota(jnp.int32, len(logits)) < count
    targets = jnp.clip(targets, 0, logits.shape[1] - 1)[:, None]
    return _for_rows(lambda rows: _logprobs(rows(logits), rows(targets)), active, _no_logprobs(len(logits)), by_row)


def sample(
    logits: jax.Array,
    params: SamplingParams | Sequence[SamplingParams],
    positions: jax.Array | int,
    tokens: jax.Array | None = None,
    *,
    prompt_lengths: jax.Array | int | None = None,
    choice: int = 0,
    defaults: Mapping[str, Any] | None = None,
) -> jax.Array:
    """The tokens, int32 [B], that `LLM.generate` draws from `logits`, float [B, V]. A row with NaN gives -1.

    It works inside `jax.jit` and `lax.scan`, where `params` (one, or one per row) is a constant. `positions`,
    int32 [B] or a scalar, counts the tokens before the one being drawn, prompt included. Penalties need those
    tokens in `tokens`, int32 [B, C], and presence and frequency also need `prompt_lengths`. `choice` picks one of
    the `n` choices, and `defaults` are the model's recommended values. Stopping is left to the caller.
    """
    if jnp.ndim(logits) != 2:
        raise InputError(f"sample takes logits of shape [batch, vocabulary], not {jnp.shape(logits)}; try [:, -1]")
    count, vocab_size = logits.shape
    each = [params] * count if isinstance(params, SamplingParams) else list(params)
    if len(each) != count:
        raise InputError(f"there are {count} rows of logits and {len(each)} SamplingParams; give one, or one per row")
    if tokens is not None and (jnp.ndim(tokens) != 2 or len(tokens) != count):
        raise InputError(f"tokens must have shape [{count}, length], not {jnp.shape(tokens)}")
    each = [_for_sample(p, defaults, vocab_size, tokens is not None, prompt_lengths is not None) for p in each]
    settings = [settings_row(p, random_key(p.seed or 0, choice), 0, 0, 0.0, masked=False) for p in each]
    integers = jnp.asarray(np.array([row for row, _ in settings], np.int32))
    for name, value in (("position", positions), ("prompt_length", 0 if prompt_lengths is None else prompt_lengths)):
        column = jnp.asarray(value, jnp.int32)
        if column.shape not in ((), (1,), (count,)):
            raise InputError(f"{name}s must be a scalar or have shape [{count}], not {column.shape}")
        integers = integers.at[:, Integers._fields.index(name)].set(column)
    batch = SamplingBatch(
        integers,
        np.array([row for _, row in settings], np.float32),
        jnp.zeros((count, mask_words(vocab_size)), jnp.uint32),
        *bias_arrays(each, count),
        jnp.zeros((count, 1), jnp.int32) if tokens is None else jnp.asarray(tokens, jnp.int32),
    )
    sampled, _ = sample_step(jnp.asarray(logits, jnp.float32), batch, start_state(batch))
    return jnp.where(sampled.failed, -1, sampled.tokens)


def _for_sample(
    given: SamplingParams, defaults: Mapping[str, Any] | None, vocab_size: int, has_tokens: bool, has_lengths: bool
) -> SamplingParams:
    params = given.resolved(defaults)
    check_token_ids(params, vocab_size)
    stateful = {"mirostat", "min_tokens", "json_schema", "regex", "choices", "tool_choice", "thinking_budget"}
    if asked := sorted(stateful & params.to_dict().keys()):
        raise UnsupportedError(f"sample keeps no state between tokens, so it cannot follow {asked[0]}; use LLM")
    if given.seed is None and params.temperature:
        raise InputError("sample is a pure function, so it needs SamplingParams(seed=...) or temperature=0")
    if penalty_window(params) and not has_tokens:
        raise InputError("penalties need the tokens so far; pass them to sample as tokens=")
    if (params.presence_penalty or params.frequency_penalty) and not has_lengths:
        raise InputError("presence and frequency penalties leave out the prompt; pass prompt_lengths= to sample")
    return params


def _for_rows(compute: Callable[[Rows], T], active: jax.Array, idle: T, by_row: bool | None) -> T:
    """`compute`'s arrays in the active rows, and `idle`'s in the others."""
    if not (jax.default_backend() == "cpu" if by_row is None else by_row):
        merge = jax.vmap(jnp.where)
        return jax.tree.map(lambda new, old: merge(active, new, old), compute(lambda array: array), idle)
    index = lax.iota(jnp.int32, len(active))

    def visit(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        row, results = carry
        new = compute(lambda array: lax.dynamic_slice_in_dim(array, row, 1, allow_negative_indices=False))
        write = partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0, allow_negative_indices=False)
        return following(row), jax.tree.map(write, results, new)

    def following(row: jax.Array | int) -> jax.Array:
        return jnp.where(active & (index > row), index, len(active)).min()

    return lax.while_loop(lambda carry: carry[0] < len(active), visit, (following(-1), idle))[1]


def _sample_rows(
    rows: Rows, logits: jax.Array, batch: SamplingBatch, state: SamplerState, active: jax.Array
) -> Sampled:
    integers = Integers(*jnp.split(rows(batch.integers), len(Integers._fields), axis=1))
    reals = Reals(*jnp.split(rows(batch.reals), len(Reals._fields), axis=1))._replace(mu=rows(state.mu)[:, None])
    live, steps = rows(active)[:, None], rows(state.steps)[:, None]
    integers = integers._replace(live=live)

    def adjusted() -> jax.Array:
        values = padded(rows(logits))
        biases = jnp.where(integers.biased != 0, rows(batch.bias_values), 0)
        values = values.at[_row_index(values), rows(batch.bias_tokens)].add(biases, mode="promise_in_bounds")
        values = when(
            live & (integers.penalty_window > 0),
            lambda values: _penalized(values, rows(batch.history), rows(state.recent), steps, integers, reals),
            values,
        )
        return _without_nan(_masked(values, rows(batch.allowed), integers.masked != 0))

    adjusts = live & ((integers.masked | integers.biased | integers.penalty_window) != 0)
    values = lax.cond(adjusts.any(), adjusted, lambda: _without_nan(padded(rows(logits))))
    uniform = _uniform(integers.key_low, integers.key_high, integers.position + steps)
    (token, probability), failed = filters.draw(values, integers, reals, uniform, logits.shape[1])
    token = jnp.where(failed, 0, jnp.clip(token, 0, logits.shape[1] - 1))
    mu = jnp.where(integers.mirostat != 0, _next_mu(probability, reals), reals.mu)

    wanted = live & (integers.wants_logprobs != 0)

    def report(nothing: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(map(partial(jax.vmap(jnp.where), wanted[:, 0]), _logprobs(rows(logits), token), nothing))

    logprob, top_tokens, top_logprobs = when(wanted, report, _no_logprobs(len(token)))
    return Sampled(token[:, 0], failed[:, 0], logprob, top_tokens, top_logprobs, mu[:, 0])


def _row_index(values: jax.Array) -> jax.Array:
    return lax.iota(jnp.int32, len(values))[:, None]


def _without_nan(logits: jax.Array) -> jax.Array:
    """NaN becomes +inf, which every back end's maximum is sure to find."""
    return jnp.where(jnp.isnan(logits), jnp.inf, logits)


def _masked(logits: jax.Array, allowed: jax.Array, masked: jax.Array) -> jax.Array:
    words = jnp.where(
        masked, jnp.pad(allowed, [(0, 0), (0, logits.shape[1] // BLOCK - allowed.shape[1])]), ~np.uint32(0)
    )
    bits = words[:, :, None] >> lax.iota(jnp.uint32, BLOCK) & 1
    blocks = logits.reshape(bits.shape)
    return jnp.where(bits != 0, blocks, blocks - jnp.inf).reshape(logits.shape)  # a forbidden NaN still shows


def _penalized(
    logits: jax.Array, history: jax.Array, recent: jax.Array, steps: jax.Array, integers: Integers, reals: Reals
) -> jax.Array:
    size = logits.shape[1]
    counts = jnp.zeros((len(logits), 2 * size), jnp.int32)  # in the prompt, then in the output
    end = integers.position + steps
    for tokens, first, last in ((history, 0, integers.position), (recent, integers.position, end)):
        places = first + lax.iota(jnp.int32, tokens.shape[1])
        seen = (places < last) & (end - places <= integers.penalty_window) & (tokens >= 0) & (tokens < size)
        columns = jnp.where(seen, tokens + size * (places >= integers.prompt_length), 2 * size)
        counts = counts.at[_row_index(logits), columns].add(1, mode="drop")
    in_prompt, in_output = counts[:, :size], counts[:, size:]
    scaled = jnp.where(logits > 0, logits / reals.repetition_penalty, logits * reals.repetition_penalty)
    # The selects keep each product apart from its sum, which a compiler may otherwise fuse for some shapes only.
    frequency = jnp.where(in_output > 0, in_output * reals.frequency_penalty, 0)
    presence = jnp.where(in_output > 0, reals.presence_penalty, 0)
    return jnp.where(in_prompt + in_output > 0, scaled, logits) - frequency - presence


def _next_mu(probability: jax.Array, reals: Reals) -> jax.Array:
    def on_grid(bits: jax.Array) -> jax.Array:  # so that sums are exact, with or without a fused multiply-add
        return jnp.round(bits * 2.0**16) / 2.0**16

    return reals.mu - on_grid(reals.mirostat_eta * (on_grid(-jnp.log2(probability)) - reals.mirostat_tau))


def _uniform(key_low: jax.Array, key_high: jax.Array, position: jax.Array) -> jax.Array:
    """A number in [0, 1) from a keyed hash of the position: no JAX version or PRNG setting changes it."""
    bits = position.astype(jnp.uint32)
    for key in (key_low, key_high, key_low):
        bits += key.astype(jnp.uint32)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer
            bits = (bits ^ bits >> shift) * np.uint32(factor)
        bits ^= bits >> 16
    return (bits >> 8).astype(jnp.float32) / 2**24


def _logprobs(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    values, top_tokens = largest(_without_nan(padded(logits)), MAX_TOP_LOGPROBS)
    peak = values[:, :1]
    log_total = jnp.where(jnp.isfinite(peak), jnp.log(fraction_sum(jnp.exp(logits - peak))), jnp.nan)
    logprobs = jnp.concatenate([pick(logits, tokens), values], axis=1) - peak - log_total
    return logprobs[:, 0], jnp.minimum(top_tokens, logits.shape[1] - 1), logprobs[:, 1:]


def _no_logprobs(count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    shape = (count, MAX_TOP_LOGPROBS)
    return jnp.zeros(count, jnp.float32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
