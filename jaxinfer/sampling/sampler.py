"""The compiled sampler. A row's result depends on its own logits, settings and position, and on nothing else."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cpu import bindings, library
from jaxinfer.cpu.threads import available_threads
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.grammar.choice import MAX_STEPS, check_token_ids
from jaxinfer.sampling import reference as sampling_reference
from jaxinfer.sampling.batch import Integers, Reals, SamplerState, SamplingBatch, constant_batch, penalty_window
from jaxinfer.sampling_params import MAX_TOP_LOGPROBS, SamplingParams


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


@partial(jax.jit, static_argnames="backend")
def sample_step(
    logits: jax.Array,
    batch: SamplingBatch,
    state: SamplerState,
    live: jax.Array | None = None,
    *,
    backend: Backend | None = None,
) -> tuple[Sampled, SamplerState]:
    """Draws a token for each row of float32 [R, V] logits that is live in `batch` and in `live`, bool [R]."""
    settings = Integers(*batch.integers.T)
    active = settings.live != 0 if live is None else (settings.live != 0) & live
    if threads := _kernel_threads(backend):
        tokens, failed, mu = bindings.draw(logits, active, *batch, *state, threads=threads)
    else:
        tokens, failed, mu = sampling_reference.draw(logits, active, batch, state)
    logprob, top_tokens, top_logprobs = _logprobs(logits, active & (settings.wants_logprobs != 0), tokens, backend)
    recent = jnp.where(lax.iota(jnp.int32, MAX_STEPS) == state.steps[:, None], tokens[:, None], state.recent)
    return Sampled(tokens, failed, logprob, top_tokens, top_logprobs, mu), SamplerState(
        state.steps + active, recent, mu
    )


@partial(jax.jit, static_argnames="backend")
def token_logprobs(
    logits: jax.Array, targets: jax.Array, count: jax.Array | int, *, backend: Backend | None = None
) -> tuple[jax.Array, ...]:
    """For the first `count` rows of float32 [T, V]: `Sampled`'s three logprob fields for `targets`, int32 [T]."""
    return _logprobs(logits, lax.iota(jnp.int32, len(logits)) < count, targets, backend)


def _kernel_threads(backend: Backend | None) -> int | None:
    """The threads for the C++ sampler, or None if XLA is to sample. Without a back end, the default device decides."""
    if backend is not None:
        return backend.threads if backend.name == "cpu" else None
    return available_threads() if jax.default_backend() == "cpu" and library.load() else None


def _logprobs(
    logits: jax.Array, active: jax.Array, tokens: jax.Array, backend: Backend | None
) -> tuple[jax.Array, ...]:
    if threads := _kernel_threads(backend):
        return tuple(bindings.logprobs(logits, active, tokens, MAX_TOP_LOGPROBS, threads=threads))
    return sampling_reference.logprobs(logits, active, tokens, MAX_TOP_LOGPROBS)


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
    batch = constant_batch(each, choice, vocab_size)
    integers = jnp.asarray(batch.integers)
    for name, value in (("position", positions), ("prompt_length", 0 if prompt_lengths is None else prompt_lengths)):
        column = jnp.asarray(value, jnp.int32)
        if column.shape not in ((), (1,), (count,)):
            raise InputError(f"{name}s must be a scalar or have shape [{count}], not {column.shape}")
        integers = integers.at[:, Integers._fields.index(name)].set(column)
    batch = batch._replace(
        integers=integers, history=batch.history if tokens is None else jnp.asarray(tokens, jnp.int32)
    )
    sampled, _ = sample_step(lax.stop_gradient(jnp.asarray(logits, jnp.float32)), batch, start_state(batch))
    return jnp.where(sampled.failed, -1, sampled.tokens)


def _for_sample(
    given: SamplingParams, defaults: Mapping[str, Any] | None, vocab_size: int, has_tokens: bool, has_lengths: bool
) -> SamplingParams:
    params = given.resolved(defaults)
    check_token_ids(params, vocab_size)
    stateful = {"mirostat", "min_tokens", "json_schema", "regex", "choices", "tool_choice", "thinking_budget"}
    if asked := sorted(stateful & params.to_dict().keys()):
        raise UnsupportedError(f"sample keeps no state between tokens, so it cannot follow {asked[0]}; use LLM")
    if params.lora is not None:
        raise InputError("only an LLM has adapters by name; outside one, use `model.with_lora(adapter)`")
    if given.seed is None and params.temperature:
        raise InputError("sample is a pure function, so it needs SamplingParams(seed=...) or temperature=0")
    if penalty_window(params) and not has_tokens:
        raise InputError("penalties need the tokens so far; pass them to sample as tokens=")
    if (params.presence_penalty or params.frequency_penalty) and not has_lengths:
        raise InputError("presence and frequency penalties leave out the prompt; pass prompt_lengths= to sample")
    return params
