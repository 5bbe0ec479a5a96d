"""Gemma 3: five layers with a window to each global one, a norm on each part's output, and a GELU gate."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.models.executor import Rotation
from jaxinfer.models.rope_scaling import Rope, rope_from_hf
from jaxinfer.models.settings import Settings, all_but_every
from jaxinfer.models.spec import Family
from jaxinfer.ops.linear import Gate

_PATTERN, _THETA = "attention.sliding_window_pattern", "rope.freq_base_swa"
_LAYERS_OF_27B = 62


def _with_windows(
    config: ModelConfig, settings: Settings, chosen: list[bool], window: int, theta: float
) -> ModelConfig:
    """Layers with a window have a plain RoPE of their own. Both formats name the cap on the logits alike."""
    local = {"window": window, "rope": Rotation(Rope(theta).frequencies(config.head_dim))}
    layer = config.layer_specs[0].changed({"window": None})
    return replace(
        config,
        layer_specs=tuple(layer.changed(local) if windowed else layer for windowed in chosen),
        sliding_window=window if any(chosen) else None,
        window_rope_theta=theta,
        embedding_scale=math.sqrt(config.width),
        logit_cap=settings.number("final_logit_softcapping", 0, minimum=0, maximum=1e6) or None,
    )


def windows_from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require("use_bidirectional_attention", False, "vision")
    usual = all_but_every(settings.integer("sliding_window_pattern", 6), config.layers)
    chosen = settings.layer_types("sliding_attention", usual)
    rope = settings.section("rope_parameters").section("sliding_attention")
    theta = rope.number("rope_theta", settings.number("rope_local_base_freq", 1e4, minimum=2), minimum=2)
    rope.require("rope_type", "default")
    rope.refuse_unread()
    return _with_windows(config, settings, chosen, settings.integer("sliding_window") if any(chosen) else 0, theta)


def windows_from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    window = keys.integer("attention.sliding_window", 0, minimum=0)
    if isinstance(keys.get(_PATTERN), list):
        chosen = list(map(bool, keys.per_layer(_PATTERN, config.layers, minimum=0, maximum=1)))
    else:
        chosen = all_but_every(keys.integer(_PATTERN, 6), config.layers)
    chosen = [windowed and window > 0 for windowed in chosen]
    return _with_windows(config, keys, chosen, window, keys.number(_THETA, 1e4, minimum=2))


def windows_to_gguf(config: ModelConfig) -> dict[str, Any]:
    keys = {_PATTERN: [bool(spec.mixer.window) for spec in config.layer_specs], _THETA: config.window_rope_theta}
    return keys | ({"final_logit_softcapping": config.logit_cap} if config.logit_cap else {})


def global_rope_settings(settings: Settings) -> Settings:
    by_layer_type = settings.section("rope_parameters")
    rope = by_layer_type.section("full_attention")
    by_layer_type.ignore("sliding_attention")
    by_layer_type.refuse_unread()
    return rope


def _rope_from_hf(settings: Settings, head_dim: int, context: int) -> Rope:
    return rope_from_hf(settings, head_dim, context, global_rope_settings(settings))


def _with_scale(config: ModelConfig, scale: float) -> ModelConfig:
    return replace(config, layer_specs=tuple(spec.changed({"scale": scale}) for spec in config.layer_specs))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    scale = float(np.float32(settings.number("query_pre_attn_scalar", 256, minimum=1) ** -0.5))  # as a GGUF holds it
    return _with_scale(windows_from_hf(config, settings), scale)


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    for key in ("attention.head_count_kv", "feed_forward_length"):
        keys.integer(key, 1)  # the same in every layer
    # llama.cpp's files have no key for the scale, and it knows the one model that differs by its depth.
    size = config.width // config.heads if config.layers == _LAYERS_OF_27B else config.head_dim
    return _with_scale(windows_from_gguf(config, keys), keys.number("attention.scale", max(size, 1) ** -0.5))


GEMMA3 = Family(
    architecture="gemma3",
    model_types=("gemma3_text",),
    layers_differ=True,
    activations=("gelu_pytorch_tanh", "geglu"),
    attention={"qk_norm": True, "output_norm": True},
    ffn={"output_norm": True, "gate": Gate.GELU},
    hf_names={
        "post_attention_norm": "post_attention_layernorm.weight",
        "ffn_norm": "pre_feedforward_layernorm.weight",
        "post_ffw_norm": "post_feedforward_layernorm.weight",
    },
    rewrite=lambda config, role: (lambda weight: weight + 1) if role.endswith("_norm") else None,
    hf_defaults={
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    },
    rope_from_hf=_rope_from_hf,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=lambda config: windows_to_gguf(config) | {"attention.scale": config.layer_specs[0].mixer.scale},
)
