"""LFM2 and LFM2.5: mostly short convolutions, and Qwen3's attention in a few layers."""

import math
from dataclasses import replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.models.parts.short_conv import ShortConv
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import LIMITS, Family
from jaxinfer.ops.recurrent import MAX_TAPS

# Training settings, and second names for sizes, which transformers does not read either.
_INERT = r"""
    block_(dim|norm_eps|_name_mlp|.*_init(_scale)?) | conv_(dim.*|use_xavier_init) | num_heads | theta
    | (block_)?(ffn_te_autocast|ffn_use_quantized_params|sequence_parallel_norm_across_tp)
"""


def _with_convolutions(config: ModelConfig, settings: Settings, taps_key: str, chosen: list[bool]) -> ModelConfig:
    conv = ShortConv(config.width, settings.integer(taps_key, 3, minimum=2, maximum=MAX_TAPS))
    layers = (replace(spec, mixer=conv) if chosen[i] else spec for i, spec in enumerate(config.layer_specs))
    return replace(config, layer_specs=tuple(layers))


def _hf_sizes(settings: Settings) -> dict[str, Any]:
    width = settings.integer("block_ff_dim", settings.integer("intermediate_size"), maximum=LIMITS["ffn_width"])
    multiplier = settings.number("block_ffn_dim_multiplier", 1.0, minimum=0.01, maximum=4)
    multiple = settings.integer("block_multiple_of", 256, maximum=4096)
    if settings.flag("block_auto_adjust_ff_dim", True):  # the stated width is that of a network without a gate
        width = max(1, math.ceil(int(multiplier * (2 * width // 3)) / multiple)) * multiple
    return {"ffn_width": width, "norm_eps": settings.number("norm_eps", 1e-5, maximum=1)}


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.ignore(_INERT)
    for key in ("block_use_swiglu", "use_pos_enc"):
        settings.require(key, True)
    attending = settings.get("full_attn_idxs", list(range(config.layers)))
    if not isinstance(attending, list):
        raise settings.invalid("full_attn_idxs", "a list of layers")
    chosen = settings.layer_types("conv", [layer not in attending for layer in range(config.layers)])
    return _with_convolutions(config, settings, "conv_L_cache", chosen)


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    keys.refuse_set(["attention.sliding_window"])
    keys.integer("feed_forward_length")  # the same in every layer
    kv_heads = keys.per_layer("attention.head_count_kv", config.layers, minimum=0, maximum=LIMITS["kv_heads"])
    if set(kv_heads) - {0, config.kv_heads}:
        raise keys.unsupported("attention.head_count_kv", "it must be the same in every attention layer")
    return _with_convolutions(config, keys, "shortconv.l_cache", [heads == 0 for heads in kv_heads])


def _to_gguf(config: ModelConfig) -> dict[str, Any]:
    mixers = [spec.mixer for spec in config.layer_specs]
    return {
        "attention.head_count_kv": [0 if isinstance(mixer, ShortConv) else config.kv_heads for mixer in mixers],
        "shortconv.l_cache": next((mixer.taps for mixer in mixers if isinstance(mixer, ShortConv)), 3),
    }


LFM2 = Family(
    architecture="lfm2",
    model_types=("lfm2",),
    layers_differ=True,
    attention={"qk_norm": True},
    hf_names={
        "attn_norm": "operator_norm.weight",
        "attn_q_norm": "self_attn.q_layernorm.weight",
        "attn_k_norm": "self_attn.k_layernorm.weight",
        "attn_output": "self_attn.out_proj.weight",
        "ffn_norm": "ffn_norm.weight",
        "ffn_gate": "feed_forward.w1.weight",
        "ffn_down": "feed_forward.w2.weight",
        "ffn_up": "feed_forward.w3.weight",
        "output_norm": "model.embedding_norm.weight",
    },
    gguf_names={
        "conv_in": "shortconv.in_proj.weight",
        "conv_filters": "shortconv.conv.weight",
        "conv_out": "shortconv.out_proj.weight",
        "output_norm": "token_embd_norm.weight",
    },
    hf_defaults={
        "intermediate_size": 12288,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    hf_sizes=_hf_sizes,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)
