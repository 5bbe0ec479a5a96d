"""RoPE's frequencies under each kind of scaling, as config.json and GGUF describe them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxinfer.errors import warn_once
from jaxinfer.models.settings import Settings

_MAX_FACTOR = 1e6
STILL = float(np.float32(1e30))  # the divisor by which a GGUF says that a pair does not turn


@dataclass(frozen=True)
class Yarn:
    """Pairs that turn `beta_fast` times in the original context stay as they are; at `beta_slow` they are scaled."""

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class Rope:
    theta: float
    factor: float = 1.0  # divides every frequency, or under YaRN only the slow ones
    yarn: Yarn | None = None
    divisors: tuple[float, ...] | None = None  # one per pair: Llama 3's scaling, GGUF's `rope_freqs`
    attention_factor: float = 1.0  # on top of YaRN's own
    dimensions: int | None = None  # partial RoPE: only this many at the head's front turn, as if they were the head

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        head_dim, divisors = self.dimensions or head_dim, np.asarray(self.divisors or 1.0)
        frequencies = np.where(divisors == STILL, 0, _plain_frequencies(self.theta, head_dim) / divisors)
        scaled_share = self._yarn_ramp(self.yarn, head_dim) if self.yarn else 1.0
        return tuple((frequencies * (1 - scaled_share + scaled_share / self.factor)).tolist())

    @property
    def magnitude(self) -> float:
        return self.attention_factor * (_yarn_magnitude(self.factor) if self.yarn else 1.0)

    def context(self, stated: int) -> int:
        """Switching YaRN on lengthens the context, though model cards leave the stated one as it was."""
        return max(stated, int(self.yarn.original_context * self.factor)) if self.yarn else stated

    def _yarn_ramp(self, yarn: Yarn, head_dim: int) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            return head_dim * math.log(yarn.original_context / (times * 2 * math.pi)) / (2 * math.log(self.theta))

        low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        return np.clip((np.arange(head_dim // 2) - low) / max(high - low, 0.001), 0, 1)


def rope_from_hf(
    config: Settings, head_dim: int, context: int, newer: Settings | None = None, own_keys: str = ""
) -> Rope:
    """Older configs have `rope_theta` beside `rope_scaling`; newer ones nest both in `rope_parameters`.

    A family may give `newer` in that section's place. `own_keys` matches the keys that the family has dealt with.
    """
    newer, older = newer or config.section("rope_parameters"), config.section("rope_scaling")
    theta = _theta(older, "rope_theta", _theta(newer, "rope_theta", _theta(config, "rope_theta", 10000.0)))
    for settings in (config, newer, older):
        if not re.fullmatch(own_keys, "partial_rotary_factor"):
            settings.require("partial_rotary_factor", 1.0)
    kinds = [settings.get("rope_type", settings.get("type", "default")) for settings in (newer, older)]
    scaling, kind = (older, kinds[1]) if kinds[1] != "default" or "factor" in older else (newer, kinds[0])
    if kinds[0] not in ("default", kind):
        raise config.invalid("rope_scaling", "absent or the same as rope_parameters")

    # transformers lets a value at the top of the file overrule the one in the section.
    original_key = "original_max_position_embeddings"
    original = config.integer(original_key, scaling.integer(original_key, 8192 if kind == "llama3" else context))
    if kind == "default":
        scaling.require("factor", 1.0)
        rope = Rope(theta)
    elif kind == "linear":
        rope = Rope(theta, _factor(scaling, "factor"))
    elif kind == "llama3":
        rope = Rope(theta, divisors=_llama3_divisors(scaling, theta, head_dim, original))
    elif kind == "yarn":
        factor = _factor(scaling, "factor", context / original if context > original else None)
        rope = _with_stated_magnitude(Rope(theta, factor, _yarn(scaling, original, "")), scaling)
        scaling.require("extrapolation_factor", 1.0)
    else:
        key = "rope_type" if "rope_type" in scaling else "type"
        raise scaling.unsupported(key, "the RoPE scalings are linear, llama3 and yarn")
    scaling.ignore(f"finetuned|{own_keys}")
    scaling.refuse_unread()
    return rope


def rope_from_gguf(keys: Settings, context: int, divisors: tuple[float, ...] | None, mscale: bool = False) -> Rope:
    """With `mscale`, YaRN's log multiplier counts, as it does in llama.cpp for some architectures."""
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type", "the RoPE scalings are none, linear and yarn")
    stated = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.get(key)]  # zero means unset
    factor = _factor(keys, stated[0]) if stated and kind != "none" else 1.0
    original = keys.integer("rope.scaling.original_context_length", 0, minimum=0) or context
    rope = Rope(
        _theta(keys, "rope.freq_base", 10000.0),
        factor,
        _yarn(keys, original, "rope.scaling.yarn_") if kind == "yarn" else None,
        divisors,
        keys.number("rope.scaling.attn_factor", 1.0, maximum=100),
    )
    keys.require("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    # The converter fills yarn_attn_factor from a setting that replaces the magnitude or from one that multiplies it,
    # so a reader cannot know which is meant.
    unused = ["rope.scaling.yarn_attn_factor", "rope.scaling.yarn_log_multiplier"]
    if mscale and rope.yarn:
        divisor = _yarn_magnitude(factor, keys.number(unused.pop(), 0, minimum=0, maximum=100))
        rope = replace(rope, attention_factor=float(np.float32(rope.attention_factor / divisor)))
    _ignore_magnitudes(keys, unused, rope, "llama.cpp")
    return rope


def rope_to_gguf(rope: Rope) -> dict[str, Any]:
    """The keys that `rope_from_gguf` reads; `divisors` travel as a tensor."""
    keys: dict[str, Any] = {"rope.freq_base": rope.theta}
    if rope.yarn or rope.factor != 1:
        keys |= {"rope.scaling.type": "yarn" if rope.yarn else "linear", "rope.scaling.factor": rope.factor}
    if rope.yarn:
        keys["rope.scaling.original_context_length"] = rope.yarn.original_context
        keys |= {f"rope.scaling.yarn_{key}": getattr(rope.yarn, key) for key in ("beta_fast", "beta_slow", "truncate")}
    if rope.dimensions:
        keys["rope.dimension_count"] = rope.dimensions
    if rope.attention_factor != 1:
        keys["rope.scaling.attn_factor"] = rope.attention_factor
    return keys


def _theta(settings: Settings, key: str, default: float) -> float:
    return settings.number(key, default, minimum=2)


def _factor(settings: Settings, key: str, default: float | None = None) -> float:
    return settings.number(key, default, minimum=1 / _MAX_FACTOR, maximum=_MAX_FACTOR)


def _plain_frequencies(theta: float, head_dim: int) -> np.ndarray:
    return theta ** (-np.arange(0, head_dim, 2) / head_dim)


def _yarn(settings: Settings, original_context: int, prefix: str) -> Yarn:
    fast = settings.number(f"{prefix}beta_fast", Yarn.beta_fast)
    slow = settings.number(f"{prefix}beta_slow", Yarn.beta_slow)
    return Yarn(original_context, fast, slow, settings.flag(f"{prefix}truncate", True))


def _yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1.0))


def _with_stated_magnitude(rope: Rope, scaling: Settings) -> Rope:
    """As in transformers: `attention_factor`, or else the ratio of the two mscales, replaces YaRN's own magnitude."""
    unused: tuple[str, ...]
    mscales = ("mscale", "mscale_all_dim")
    above, below = (scaling.number(key, 0, minimum=0, maximum=100) for key in mscales)
    if "attention_factor" in scaling:
        magnitude, unused = scaling.number("attention_factor", maximum=100), mscales
    elif above and below:
        magnitude, unused = _yarn_magnitude(rope.factor, above) / _yarn_magnitude(rope.factor, below), ()
    else:
        magnitude, unused = rope.magnitude, mscales
    rope = replace(rope, attention_factor=float(np.float32(magnitude / rope.magnitude)))
    _ignore_magnitudes(scaling, ("attn_factor", *unused), rope, "transformers")
    return rope


def _ignore_magnitudes(settings: Settings, keys: Sequence[str], rope: Rope, reference: str) -> None:
    for key in keys:
        if settings.get(key):
            warn_once(
                f"{settings.quote(key)}, which is ignored, as in {reference}; RoPE's magnitude is {rope.magnitude:.3f}"
            )


def _llama3_divisors(scaling: Settings, theta: float, head_dim: int, original_context: int) -> tuple[float, ...]:
    factor = _factor(scaling, "factor")
    low, high = scaling.number("low_freq_factor", 1.0), scaling.number("high_freq_factor", 4.0)
    if high <= low:
        raise scaling.invalid("high_freq_factor", "above low_freq_factor")
    turns = original_context * _plain_frequencies(theta, head_dim) / (2 * math.pi)
    kept_share = np.clip((turns - low) / (high - low), 0, 1)
    return tuple((1 / ((1 - kept_share) / factor + kept_share)).astype(np.float32).tolist())
