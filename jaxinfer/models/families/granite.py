"""Granite: Llama with factors on the embedding, the attention scores, each part's output and the logits.

It comes dense or with experts.
"""

from dataclasses import replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.models.expert_settings import experts_to_gguf, sizes_from_gguf, sizes_from_hf, with_experts
from jaxinfer.models.parts.experts import Experts
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import ATTENTION_BIAS, LLAMA_BIASES, Family

_HF_KEYS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_GGUF_KEYS = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")


def _scaled(config: ModelConfig, embedding: float, attention: float, residual: float, logits: float) -> ModelConfig:
    output = {"residual_scale": residual}
    layers = tuple(spec.changed(mixer={"scale": attention, **output}, ffn=output) for spec in config.layer_specs)
    return replace(config, layer_specs=layers, embedding_scale=embedding, logit_divisor=logits)


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    return _scaled(config, *(settings.number(key, 1.0) for key in _HF_KEYS))


def _from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    keys.require("rope.scaling.finetuned", True)  # in this family, false switches RoPE off
    # Dense Granite 4 keeps its hybrid relatives' settings. Layers that used them would have tensors that are refused.
    keys.ignore(r"ssm\..* | expert_shared_feed_forward_length")
    defaults = 1.0, config.head_dim**-0.5, 1.0, None
    return _scaled(config, *map(keys.number, _GGUF_KEYS, defaults))


def _to_gguf(config: ModelConfig) -> dict[str, Any]:
    attention = config.layer_specs[0].mixer
    values = config.embedding_scale, attention.scale, attention.residual_scale, config.logit_divisor
    return dict(zip(_GGUF_KEYS, values, strict=True))


GRANITE = Family(
    architecture="granite",
    model_types=("granite",),
    interleaved_in_gguf=True,
    biases_by_flag=LLAMA_BIASES,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)


GRANITE_MOE = replace(
    GRANITE,
    architecture="granitemoe",
    model_types=("granitemoe",),
    biases_by_flag=ATTENTION_BIAS,
    hf_names={
        "ffn_gate_inp": "block_sparse_moe.router.layer.weight",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear.weight",
        "ffn_down_exps": "block_sparse_moe.output_linear.weight",
    },
    from_hf=lambda config, keys: _from_hf(with_experts(config, Experts(*sizes_from_hf(config, keys))), keys),
    from_gguf=lambda config, keys: _from_gguf(with_experts(config, Experts(*sizes_from_gguf(config, keys))), keys),
    to_gguf=lambda config: _to_gguf(config) | experts_to_gguf(config),
)
