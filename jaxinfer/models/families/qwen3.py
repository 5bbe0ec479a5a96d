"""Qwen3: an RMS norm over each query and key head. It comes dense or with experts."""

from dataclasses import replace

from jaxinfer.config import ModelConfig
from jaxinfer.models.expert_settings import experts_to_gguf, sizes_from_gguf, sizes_from_hf, with_experts
from jaxinfer.models.families.qwen2 import QWEN2
from jaxinfer.models.parts.experts import Experts
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import ATTENTION_BIAS, Family

QWEN3 = Family(
    architecture="qwen3",
    model_types=("qwen3",),
    attention={"qk_norm": True},
    biases_by_flag=ATTENTION_BIAS,
    hf_defaults={**QWEN2.hf_defaults, "head_dim": 128},
)


def _experts_from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    if not settings.flag("norm_topk_prob"):
        raise settings.unsupported("norm_topk_prob", "the shares of the chosen experts must add up to 1")
    settings.require("decoder_sparse_step", 1)
    settings.require("use_qk_norm", True)
    return with_experts(config, Experts(*sizes_from_hf(config, settings)))


QWEN3_MOE = replace(
    QWEN3,
    architecture="qwen3moe",
    model_types=("qwen3_moe",),
    hf_defaults={**QWEN2.hf_defaults, "num_key_value_heads": 4},
    from_hf=_experts_from_hf,
    from_gguf=lambda config, keys: with_experts(config, Experts(*sizes_from_gguf(config, keys))),
    to_gguf=experts_to_gguf,
)
