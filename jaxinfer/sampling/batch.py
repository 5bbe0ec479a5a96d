"""Every row's sampling settings as arrays of fixed shapes, so that no setting causes a compilation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.grammar.choice import ChoiceSampler, random_key
from jaxinfer.grammar.masks import mask_words
from jaxinfer.sampling_params import MAX_LOGIT_BIASES, SamplingParams

NO_LIMIT = 2**31 - 1
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_LEAST_REPETITION_PENALTY = 1e-20  # the same; at this one, the likeliest repeated token already always wins


class Integers(NamedTuple):
    """The columns of `SamplingBatch.integers`."""

    live: Any
    key_low: Any
    key_high: Any
    position: Any  # of the first token to draw
    prompt_length: Any
    top_k: Any
    mirostat: Any
    penalty_window: Any  # 0 without penalties
    masked: Any
    biased: Any
    wants_logprobs: Any


class Reals(NamedTuple):
    """The columns of `SamplingBatch.reals`."""

    temperature: Any
    filter_temperature: Any
    top_p: Any
    min_p: Any
    typical_p: Any
    tail_free_z: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    mirostat_tau: Any
    mirostat_eta: Any
    mu: Any


class SamplingBatch(NamedTuple):
    """Settings share two arrays because each array costs a transfer. The others are read only for rows that ask."""

    integers: Any  # int32 [R, len(Integers)]
    reals: Any  # float32 [R, len(Reals)]
    allowed: Any  # uint32 [R, ceil(V / 32)], token masks
    bias_tokens: Any  # int32 [R, MAX_LOGIT_BIASES]
    bias_values: Any  # float32 [R, MAX_LOGIT_BIASES], 0 when unused
    history: Any  # int32 [R, context], the tokens before `position`


class SamplerState(NamedTuple):
    """What a scan carries from token to token, for at most MAX_STEPS of them."""

    steps: jax.Array  # int32 [R], tokens drawn since the batch was packed
    recent: jax.Array  # int32 [R, MAX_STEPS], those tokens
    mu: jax.Array  # float32 [R], mirostat's threshold


def penalty_window(params: SamplingParams) -> int:
    if params.repetition_penalty == 1 and not params.presence_penalty and not params.frequency_penalty:
        return 0
    return NO_LIMIT if params.penalty_window is None or params.penalty_window < 0 else params.penalty_window


def settings_row(
    params: SamplingParams, key: np.ndarray, position: int, prompt_length: int, mu: float, masked: bool
) -> tuple[Integers, Reals]:
    """One row for resolved `params`. Greedy becomes top-1, and filters that do not apply become neutral."""
    assert params.temperature is not None and params.top_k is not None and params.repetition_penalty is not None
    greedy = params.temperature < _GREEDY_BELOW or (params.top_p == 0 and not params.mirostat)
    temperature = 1.0 if greedy else params.temperature
    filtered = not greedy and not params.mirostat
    integers = Integers(
        live=1,
        key_low=key[0],
        key_high=key[1],
        position=position,
        prompt_length=prompt_length,
        top_k=1 if greedy else params.top_k if filtered and params.top_k > 0 else NO_LIMIT,
        mirostat=0 if greedy else params.mirostat,
        penalty_window=penalty_window(params),
        masked=masked,
        biased=params.logit_bias is not None,
        wants_logprobs=params.logprobs is not None,
    )
    reals = Reals(
        temperature=temperature,
        filter_temperature=1.0 if filtered and params.temperature_last else temperature,
        top_p=params.top_p if filtered else 1.0,
        min_p=params.min_p if filtered else 0.0,
        typical_p=params.typical_p if filtered else 1.0,
        tail_free_z=params.tail_free_z if filtered else 1.0,
        repetition_penalty=max(params.repetition_penalty, _LEAST_REPETITION_PENALTY),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        mirostat_tau=params.mirostat_tau,
        mirostat_eta=params.mirostat_eta,
        mu=mu,
    )
    return integers, reals


def bias_arrays(params: Sequence[SamplingParams | None], rows: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, values = np.zeros((rows, MAX_LOGIT_BIASES), np.int32), np.zeros((rows, MAX_LOGIT_BIASES), np.float32)
    for row, bias in enumerate(p and p.logit_bias for p in params):
        if bias:
            tokens[row, : len(bias)], values[row, : len(bias)] = list(bias), list(bias.values())
    return tokens, values


def constant_batch(params: Sequence[SamplingParams], choice: int, vocab_size: int) -> SamplingBatch:
    """For resolved settings at position 0, without masks or history."""
    rows = [settings_row(each, random_key(each.seed or 0, choice), 0, 0, 0.0, masked=False) for each in params]
    integers, reals = np.array([row for row, _ in rows], np.int32), np.array([row for _, row in rows], np.float32)
    allowed, history = np.zeros((len(rows), mask_words(vocab_size)), np.uint32), np.zeros((len(rows), 1), np.int32)
    return SamplingBatch(integers, reals, allowed, *bias_arrays(params, len(rows)), history)


class SamplingPacker:
    """Builds batches. Arrays that no row needs are zeros that stay on `device`, a JAX device or sharding."""

    def __init__(self, vocab_size: int, context: int, device: Any = None) -> None:
        self.vocab_size, self.context, self.device = vocab_size, context, device
        self._unused: dict[int, SamplingBatch] = {}

    def abstract(self, rows: int) -> SamplingBatch:
        def array(columns: int, dtype: type) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, columns), dtype)

        return SamplingBatch(
            integers=array(len(Integers._fields), np.int32),
            reals=array(len(Reals._fields), np.float32),
            allowed=array(mask_words(self.vocab_size), np.uint32),
            bias_tokens=array(MAX_LOGIT_BIASES, np.int32),
            bias_values=array(MAX_LOGIT_BIASES, np.float32),
            history=array(self.context, np.int32),
        )

    def pack(
        self, samplers: Sequence[ChoiceSampler | None], rows: int, drafts: Sequence[Sequence[int]] | None = None
    ) -> SamplingBatch:
        """Row i draws for `samplers[i]`, as if `drafts[i]` had been accepted. None and the padding draw nothing."""
        if rows not in self._unused:
            self._unused[rows] = jax.device_put(SamplingBatch(*map(_aligned_zeros, self.abstract(rows))), self.device)
        unused = self._unused[rows]
        filled: dict[str, np.ndarray] = {}

        def array(name: str) -> np.ndarray:
            if name not in filled:
                filled[name] = _aligned_zeros(getattr(unused, name))
            return filled[name]

        for row, sampler in enumerate(samplers):
            if sampler is None:
                continue
            draft, prompt_length = drafts[row] if drafts else (), len(sampler.prompt_ids)
            position = prompt_length + len(sampler.generated) + len(draft)
            mask = sampler.mask(len(draft))
            settings = settings_row(sampler.params, sampler.key, position, prompt_length, sampler.mu, mask is not None)
            array("integers")[row], array("reals")[row] = settings
            if mask is not None:
                array("allowed")[row] = mask
            if window := min(settings[0].penalty_window, position):
                tokens = [*sampler.prompt_ids[-window:], *sampler.generated[-window:], *draft][-window:]
                room = array("history")[row, position - window : position]
                room[:] = tokens[: len(room)]
        if any(sampler and sampler.params.logit_bias for sampler in samplers):
            filled["bias_tokens"], filled["bias_values"] = bias_arrays(
                [s.params if s else None for s in samplers], rows
            )
        return unused._replace(**filled)


def _aligned_zeros(like: Any) -> np.ndarray:
    """JAX's CPU client adopts a 64-byte-aligned array without a copy, so untouched pages cost nothing."""
    size = like.size * like.dtype.itemsize
    buffer = np.zeros(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(like.dtype).reshape(like.shape)
