"""Ministral 3: Llama whose queries grow with the position, beyond the context that it was first trained on."""

from dataclasses import replace
from functools import partial
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.models.parts.attention import Temperature
from jaxinfer.models.rope_scaling import rope_from_gguf, rope_from_hf
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import Family


def _with_temperature(config: ModelConfig, settings: Settings, rate_key: str, period_key: str) -> ModelConfig:
    if not (rate := settings.number(rate_key, 0, minimum=0, maximum=10)):
        return config
    mixer = {"temperature": Temperature(rate, settings.integer(period_key, maximum=1 << 30))}
    return replace(config, layer_specs=tuple(spec.changed(mixer) for spec in config.layer_specs))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    rope = settings.section("rope_parameters")
    return _with_temperature(config, rope, "llama_4_scaling_beta", "original_max_position_embeddings")


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    return _with_temperature(config, keys, "attention.temperature_scale", "rope.scaling.original_context_length")


def _to_gguf(config: ModelConfig) -> dict[str, Any]:
    if not (temperature := config.layer_specs[0].mixer.temperature):
        return {}
    return {"attention.temperature_scale": temperature.rate, "rope.scaling.original_context_length": temperature.period}


MISTRAL3 = Family(
    architecture="mistral3",
    model_types=("ministral3",),
    interleaved_in_gguf=True,
    hf_defaults={"head_dim": 128, "max_position_embeddings": 262144, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    rope_from_hf=partial(rope_from_hf, own_keys="llama_4_scaling_beta|max_position_embeddings"),
    rope_from_gguf=partial(rope_from_gguf, mscale=True),
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)
