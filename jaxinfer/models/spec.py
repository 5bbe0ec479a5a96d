"""A model as its settings describe it: the config, and the name and shape of every tensor."""

from dataclasses import dataclass
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.models.family import Family
from jaxinfer.models.rope_scaling import Rope

# Far above any dense model, and low enough that no index in a kernel overflows.
LIMITS = {
    "vocab_size": 1 << 21,
    "width": 1 << 16,
    "ffn_width": 1 << 18,
    "layers": 512,
    "heads": 512,
    "kv_heads": 512,
    "head_dim": 512,
}
MAX_CONTEXT = 1 << 24  # float32 holds every position below this
MAX_MATRIX_VALUES = (1 << 32) - 1

# Each layer's modules: GGUF's name, Hugging Face's name.
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_OTHER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "input_layernorm_2",
    "post_ffw_norm": "post_attention_layernorm_2",
}
_HF_MODULES = _LAYER_MODULES | _OTHER_MODULES


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    config: ModelConfig
    rope: Rope
    extra_roles: tuple[str, ...]  # beyond Llama's
    tied: bool

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model uses, by its GGUF name."""
        config = self.config
        shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (config.vocab_size, config.width)}
        roles = [f"{module}.weight" for module in _LAYER_MODULES] + list(self.extra_roles)
        layer = {role: _role_shape(role, config) for role in roles}
        shapes |= {f"blk.{index}.{role}": shape for index in range(config.layers) for role, shape in layer.items()}
        shapes["output_norm.weight"] = (config.width,)
        return shapes if self.tied else shapes | {"output.weight": (config.vocab_size, config.width)}

    def interleaved_in_gguf(self, name: str) -> bool:
        return self.family.interleaved_in_gguf and name.split(".")[-2] in ("attn_q", "attn_k")


def build_config(family: Family, rope: Rope, window: int | None, where: str, **fields: Any) -> ModelConfig:
    """Checks what no single setting shows, and resolves RoPE."""
    heads, kv_heads, head_dim = fields["heads"], fields["kv_heads"], fields["head_dim"]
    if head_dim % 2:
        raise UnsupportedError(f"{where} has the head size {head_dim}; RoPE needs an even one")
    if heads % kv_heads:
        raise ModelError(f"{where} has {heads} query heads, which {kv_heads} key and value heads do not divide")
    if max(fields["vocab_size"], fields["ffn_width"], heads * head_dim) * fields["width"] > MAX_MATRIX_VALUES:
        raise UnsupportedError(f"{where} describes a matrix of more than {MAX_MATRIX_VALUES:,} values")
    fields["context"] = min(rope.context(fields["context"]), MAX_CONTEXT)
    return ModelConfig(
        architecture=family.architecture,
        rope_frequencies=rope.frequencies(head_dim),
        rope_magnitude=rope.magnitude,
        sliding_window=window if window and window < fields["context"] else None,
        **fields,
    )


def hf_name(name: str) -> str:
    """`model.layers.0.self_attn.q_proj.weight` for `blk.0.attn_q.weight`."""
    *layer, module, kind = name.split(".")
    return (f"model.layers.{layer[1]}." if layer else "") + f"{_HF_MODULES[module]}.{kind}"


def _role_shape(role: str, config: ModelConfig) -> tuple[int, ...]:
    module, kind = role.split(".")
    if module.endswith("norm"):
        return (config.head_dim if module in ("attn_q_norm", "attn_k_norm") else config.width,)
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    matrix = {
        "attn_q": (queries, config.width),
        "attn_k": (keys, config.width),
        "attn_v": (keys, config.width),
        "attn_output": (config.width, queries),
        "ffn_gate": (config.ffn_width, config.width),
        "ffn_up": (config.ffn_width, config.width),
        "ffn_down": (config.width, config.ffn_width),
    }[module]
    return matrix if kind == "weight" else matrix[:1]
