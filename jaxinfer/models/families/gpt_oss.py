"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a short window in every other layer."""

from dataclasses import replace

from jaxinfer.config import ModelConfig
from jaxinfer.formulas import CLAMP_LIMIT, CLAMP_SLOPE, Gate
from jaxinfer.models.expert_settings import Sizes, experts_to_gguf, sizes_from_gguf, sizes_from_hf, with_experts
from jaxinfer.models.parts.experts import Experts
from jaxinfer.models.rope_scaling import Rope, rope_from_gguf
from jaxinfer.models.settings import Settings, all_but_every
from jaxinfer.models.spec import ATTENTION_BIAS, Family
from jaxinfer.quant.formats import MXFP4


def _with_layers(config: ModelConfig, sizes: Sizes, window: int) -> ModelConfig:
    windows = (window if windowed else None for windowed in all_but_every(2, config.layers))
    layers = tuple(config.layer_specs[0].changed({"window": own}) for own in windows)
    config = replace(config, layer_specs=layers, sliding_window=window)
    return with_experts(config, Experts(*sizes, gate=Gate.CLAMPED, biased=True))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    sizes, usual = sizes_from_hf(config, settings), all_but_every(2, config.layers)
    if settings.layer_types("sliding_attention", usual) != usual:
        raise settings.unsupported("layer_types", "the layers with a window must be the even ones")
    settings.require("experts_per_token", sizes[1])
    settings.require("swiglu_limit", CLAMP_LIMIT)
    settings.require("swiglu_alpha", CLAMP_SLOPE)
    settings.ignore("initial_context_length")  # RoPE's settings repeat it
    return _with_layers(config, sizes, settings.integer("sliding_window"))


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    keys.integer("attention.head_count_kv", 1)  # the same in every layer
    keys.require("attention.sliding_window_pattern", 2)
    return _with_layers(config, sizes_from_gguf(config, keys), keys.integer("attention.sliding_window"))


def _rope_from_gguf(keys: Settings, context: int, divisors: tuple[float, ...] | None) -> Rope:
    """The model does not round the ends of YaRN's blend. Older files have no key to say so."""
    rope = rope_from_gguf(keys, context, divisors)
    return replace(rope, yarn=rope.yarn and replace(rope.yarn, truncate=keys.flag("rope.scaling.yarn_truncate")))


GPT_OSS = Family(
    architecture="gpt-oss",
    model_types=("gpt_oss",),
    layers_differ=True,
    attention={"sinks": True},
    biases_by_flag=ATTENTION_BIAS,
    hf_names={"ffn_gate_inp": "mlp.router.weight"},
    gguf_names={"ffn_norm": "post_attention_norm.weight"},
    interleaves_experts=True,
    released_format=MXFP4,
    hf_defaults={
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
    },
    rope_from_gguf=_rope_from_gguf,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=experts_to_gguf,
)
