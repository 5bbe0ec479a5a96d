"""Qwen3.5 and its successors: three gated DeltaNet layers to each layer of gated attention, with partial RoPE.

The mixtures add a shared expert to the routed ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError
from jaxinfer.models.expert_settings import experts_to_gguf, sizes_from_gguf, sizes_from_hf, with_experts
from jaxinfer.models.parts.delta_net import DeltaNet
from jaxinfer.models.parts.experts import Experts
from jaxinfer.models.rope_scaling import Rope, rope_from_gguf, rope_from_hf
from jaxinfer.models.settings import Settings, all_but_every
from jaxinfer.models.spec import LIMITS, Family, Rewrite
from jaxinfer.ops.recurrent import MAX_TAPS

# The keys for a `DeltaNet`'s fields. GGUF borrows Mamba's.
_HF_KEYS = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_conv_kernel_dim")
_GGUF_KEYS = ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.conv_kernel")
_MAX_HEAD_DIM = 256
_SHARED_WIDTH_KEY = "expert_shared_feed_forward_length"


def _delta_net(settings: Settings, keys: tuple[str, ...]) -> DeltaNet:
    key_heads, value_heads = (settings.integer(key, maximum=LIMITS["heads"]) for key in keys[:2])
    if value_heads % key_heads:
        raise settings.invalid(keys[1], f"a multiple of the {key_heads} key heads")
    head_dim = settings.integer(keys[2], maximum=_MAX_HEAD_DIM)
    return DeltaNet(key_heads, value_heads, head_dim, settings.integer(keys[3], minimum=2, maximum=MAX_TAPS))


def _with_delta_nets(config: ModelConfig, net: DeltaNet, chosen: list[bool], where: str) -> ModelConfig:
    if not any(chosen):
        raise ModelError(f"{where} has no linear attention layer, which every Qwen3.5 has")
    layer = config.layer_specs[0]
    layers = tuple(replace(layer, mixer=net) if is_delta else layer for is_delta in chosen)
    return replace(config, layers=len(layers), layer_specs=layers)


def _net_of(config: ModelConfig) -> DeltaNet:
    return next(part for part in config.parts if isinstance(part, DeltaNet))


def _rope_from_hf(settings: Settings, head_dim: int, context: int) -> Rope:
    """M-RoPE deals the pairs out to time, height and width, which are all one position in text."""
    key = "partial_rotary_factor"
    share = settings.section("rope_parameters").number(key, settings.number(key, 0.25, maximum=1), maximum=1)
    rope = rope_from_hf(settings, max(2, int(head_dim * share)), context, own_keys=f"{key}|mrope_.*")
    return replace(rope, dimensions=max(2, int(head_dim * share)))


def _rope_from_gguf(keys: Settings, context: int, divisors: tuple[float, ...] | None) -> Rope:
    return replace(rope_from_gguf(keys, context, divisors), dimensions=keys.integer("rope.dimension_count"))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    net = _delta_net(settings, _HF_KEYS)
    settings.require("linear_value_head_dim", net.head_dim)
    settings.require("attn_output_gate", True)
    settings.require("output_gate_type", "swish", "silu")
    settings.ignore("mtp_.* | mamba_ssm_dtype")
    usual = all_but_every(settings.integer("full_attention_interval", 4), config.layers)
    return _with_delta_nets(config, net, settings.layer_types("linear_attention", usual), settings.where)


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    net = _delta_net(keys, _GGUF_KEYS)
    keys.require("ssm.inner_size", net.value_heads * net.head_dim)
    keys.require("ssm.v_head_reordered", True)
    keys.refuse_set(["attention.sliding_window"])
    keys.ignore(r"rope\.(dimension_sections|mrope_.*) | mrope_sections")
    keys.ignore(r"vision\..* | .*_token_id")  # of the image encoder in Ollama's files
    layers = config.layers - keys.integer("nextn_predict_layers", 0, minimum=0, maximum=config.layers - 1)
    usual = all_but_every(keys.integer("full_attention_interval", 4), layers)
    chosen = keys.per_layer("attention.recurrent_layers", layers, usual, minimum=0, maximum=1)
    return _with_delta_nets(config, net, list(map(bool, chosen)), keys.where)


def _to_gguf(config: ModelConfig) -> dict[str, Any]:
    net, pairs = _net_of(config), len(config.rope_frequencies)
    return {
        **dict(zip(_GGUF_KEYS, (net.key_heads, net.value_heads, net.head_dim, net.taps), strict=True)),
        "ssm.inner_size": net.value_heads * net.head_dim,
        "attention.recurrent_layers": [spec.mixer == net for spec in config.layer_specs],
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


def _rewrite(config: ModelConfig, role: str) -> Rewrite | None:
    """In a folder, norms multiply by 1 + w, the decay is a logarithm, and a key head's value heads are neighbours."""
    net = _net_of(config)
    heads = np.arange(net.value_heads).reshape(net.key_heads, -1).T.ravel()
    values = (heads[:, None] * net.head_dim + np.arange(net.head_dim)).ravel()
    first_value = net.channels - len(values)
    channels = np.concatenate([np.arange(first_value), first_value + values])
    rewrites: dict[str, Rewrite | None] = {
        "attn_qkv": lambda matrix: matrix[channels],
        "attn_gate": lambda matrix: matrix[values],
        "ssm_beta": lambda matrix: matrix[heads],
        "ssm_alpha": lambda matrix: matrix[heads],
        "ssm_conv1d": lambda taps: taps.reshape(-1, net.taps)[channels].ravel(),
        "ssm_a": lambda logarithms: -np.exp(logarithms[heads]),
        "ssm_dt": lambda biases: biases[heads],
        "ssm_norm": None,
        "ssm_out": lambda matrix: matrix[:, values],
    }
    return rewrites.get(role, (lambda weight: weight + 1) if role.endswith("_norm") else None)


QWEN35 = Family(
    architecture="qwen35",
    model_types=("qwen3_5_text",),
    layers_differ=True,
    attention={"qk_norm": True, "gated": True},
    gguf_names={"ffn_norm": "post_attention_norm.weight", "ssm_a": "ssm_a", "ssm_dt": "ssm_dt.bias"},
    unused_tensors=lambda config: r"(model\.)?mtp\..*",  # a block that drafts further tokens
    rewrite=_rewrite,
    hf_defaults={
        **dict(zip(_HF_KEYS, (16, 32, 128, 4), strict=True)),
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
    },
    rope_from_hf=_rope_from_hf,
    rope_from_gguf=_rope_from_gguf,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)


def _experts_from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require("norm_topk_prob", True)
    shared_width = settings.integer("shared_expert_intermediate_size", maximum=LIMITS["ffn_width"])
    return with_experts(_from_hf(config, settings), Experts(*sizes_from_hf(config, settings), shared_width))


def _experts_from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    shared_width = keys.integer(_SHARED_WIDTH_KEY, config.ffn_width, maximum=LIMITS["ffn_width"])
    return with_experts(_from_gguf(config, keys), Experts(*sizes_from_gguf(config, keys), shared_width))


def _experts_to_gguf(config: ModelConfig) -> dict[str, Any]:
    return _to_gguf(config) | experts_to_gguf(config) | {_SHARED_WIDTH_KEY: config.layer_specs[0].ffn.shared_width}


QWEN35_MOE = replace(
    QWEN35,
    architecture="qwen35moe",
    model_types=("qwen3_5_moe_text",),
    hf_defaults={**QWEN35.hf_defaults, "num_key_value_heads": 2},
    from_hf=_experts_from_hf,
    from_gguf=_experts_from_gguf,
    to_gguf=_experts_to_gguf,
)
