"""The functional layer's generation loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.errors import InputError
from jaxinfer.models.decoder import Cache, Decoder, checked_rows, last_logits
from jaxinfer.sampling.batch import penalty_window
from jaxinfer.sampling.sampler import sample
from jaxinfer.sampling_params import SamplingParams

NO_TOKEN = -1


def decode(
    model: Decoder,
    tokens: jax.Array,
    cache: Cache,
    params: SamplingParams | Sequence[SamplingParams],
    steps: int | None = None,
    *,
    lengths: jax.Array | None = None,
    eos_ids: Sequence[int] = (),
    defaults: Mapping[str, Any] | None = None,
) -> tuple[jax.Array, Cache]:
    """Appends `tokens` [B, T] to the cache, then samples in one `lax.scan`: int32 [B, steps], and the cache.

    The tokens are those of `LLM.generate`. Row b of the prompt has `lengths[b]` tokens, at least one. A row ends after
    `max_tokens` or one of `eos_ids` and its `stop_token_ids`, or when the cache overflows, and the rest of it is -1.
    Its last token is not in the cache, so pass that in to go on. `steps` defaults to `max_tokens`, and `defaults` is
    as for `sample`. Under `jax.jit`, `params` and `steps` are constants.
    """
    tokens, counts = checked_rows(tokens, cache, lengths)
    rows = len(tokens)
    each = [params] * rows if isinstance(params, SamplingParams) else params
    if not isinstance(each, Sequence) or len(each) != rows or not all(isinstance(p, SamplingParams) for p in each):
        raise InputError(f"params must be a SamplingParams, or a list with one for each of the cache's {rows} rows")
    steps = max(p.max_tokens or 0 for p in each) if steps is None else steps
    if type(steps) is not int or steps < 1:
        raise InputError("decode needs a fixed number of steps; pass steps=, at least 1, or set max_tokens")
    if any(p.stop or p.n > 1 for p in each):
        raise InputError("decode knows no text and draws one choice, so `stop` and `n` need LLM.generate")
    limits = jnp.asarray([p.max_tokens or steps for p in each])
    enders = [[*p.stop_token_ids, *(() if p.ignore_eos else eos_ids), NO_TOKEN] for p in each]
    end_tokens = jnp.asarray([ids + [NO_TOKEN] * (max(map(len, enders)) - len(ids)) for ids in enders])
    row = jnp.arange(rows)

    past = cache.lengths
    logits, cache = last_logits(model, tokens, counts, cache)
    prompt_lengths, history = cache.lengths, None
    if any(penalty_window(p.resolved(defaults)) for p in each):  # they see this call's tokens only
        places = past[:, None] + jnp.arange(tokens.shape[1])
        history = jnp.full((rows, cache.context + 1), NO_TOKEN).at[row[:, None], places].set(tokens, mode="drop")

    def draw(logits: jax.Array, cache: Cache, history: Any, live: jax.Array) -> tuple[jax.Array, Any]:
        drawn = sample(logits, each, cache.lengths, history, prompt_lengths=prompt_lengths, defaults=defaults)
        drawn = jnp.where(live, drawn, NO_TOKEN)
        return drawn, None if history is None else history.at[row, cache.lengths].set(drawn)

    def step(carry: tuple[jax.Array, Any, Cache], index: jax.Array) -> tuple[tuple[jax.Array, Any, Cache], jax.Array]:
        last, history, cache = carry
        live = (index < limits) & ~(last[:, None] == end_tokens).any(-1)
        logits, cache = last_logits(model, jnp.maximum(last, 0)[:, None], live.astype(jnp.int32), cache)
        drawn, history = draw(logits, cache, history, live)
        return (drawn, history, cache), drawn

    first, history = draw(logits, cache, history, counts > 0)
    (_, _, cache), rest = lax.scan(step, (first, history, cache), jnp.arange(1, steps))
    return jnp.concatenate([first[:, None], rest.T], axis=1), cache
