"""The settings that every mixture of experts has, in config.json and in a GGUF."""

from dataclasses import replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.errors import UnsupportedError
from jaxinfer.formulas import EXPERT_ROW_MULTIPLE
from jaxinfer.models.parts.experts import Experts
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import LIMITS

MAX_EXPERTS, MAX_USED = 1024, 32
Sizes = tuple[int, int, int]  # the first fields of `Experts`: their number, how many a token uses, and one's width


def _sizes(config: ModelConfig, settings: Settings, experts_key: str, used_key: str, width_key: str) -> Sizes:
    experts = settings.integer(experts_key, maximum=MAX_EXPERTS)
    used = settings.integer(used_key, maximum=min(experts, MAX_USED))
    ffn_width = settings.integer(width_key, config.ffn_width, maximum=LIMITS["ffn_width"])
    if ffn_width % EXPERT_ROW_MULTIPLE or config.width % EXPERT_ROW_MULTIPLE:
        raise UnsupportedError(
            f"{settings.where} has experts of {ffn_width} by {config.width}; the kernels need both sides to be "
            f"multiples of {EXPERT_ROW_MULTIPLE}"
        )
    return experts, used, ffn_width


def sizes_from_hf(config: ModelConfig, settings: Settings, used_key: str = "num_experts_per_tok") -> Sizes:
    settings.ignore("output_router_logits | router_aux_loss_coef")
    experts_key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    width_key = "expert_intermediate_size" if "expert_intermediate_size" in settings else "moe_intermediate_size"
    sizes = _sizes(config, settings, experts_key, used_key, width_key)
    settings.require("num_experts", sizes[0])
    return sizes


def sizes_from_gguf(config: ModelConfig, keys: Settings) -> Sizes:
    keys.require("norm_top_k_prob", True)  # only Ollama writes it
    return _sizes(config, keys, "expert_count", "expert_used_count", "expert_feed_forward_length")


def with_experts(config: ModelConfig, part: Experts) -> ModelConfig:
    return replace(config, layer_specs=tuple(replace(spec, ffn=part) for spec in config.layer_specs))


def experts_to_gguf(config: ModelConfig) -> dict[str, Any]:
    part = config.layer_specs[0].ffn
    return {"expert_count": part.experts, "expert_used_count": part.used, "expert_feed_forward_length": part.ffn_width}
