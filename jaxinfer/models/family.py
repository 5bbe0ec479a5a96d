"""How one family of models differs from a plain Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.models.parts.attention import QKV
from jaxinfer.models.settings import Settings

MAX_LOOPS = 64

ATTENTION_BIAS = {"attention_bias": (*QKV, "attn_output")}
LLAMA_BIASES = {**ATTENTION_BIAS, "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


@dataclass(frozen=True)
class Family:
    """A role is a layer's weight, named as in GGUF without `blk.N.` and `.weight`."""

    architecture: str  # GGUF's general.architecture
    model_types: tuple[str, ...]  # config.json's model_type
    interleaved_in_gguf: bool = False  # its GGUFs reorder query and key rows so that RoPE pairs neighbours
    runs_in_llama_cpp: bool = True

    attention: Mapping[str, Any] = field(default_factory=dict)  # settings of every layer's `Attention`
    ffn: Mapping[str, Any] = field(default_factory=dict)  # and of its `Dense`
    biases_by_flag: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # config.json's flags, and their roles
    unused_tensors: tuple[str, ...] = ()  # Hugging Face tensors that are known not to matter

    hf_defaults: Mapping[str, Any] = field(default_factory=dict)
    # These apply the family's own settings, from config.json or GGUF keys, to a config whose layers are all alike.
    from_hf: Callable[[ModelConfig, Settings], ModelConfig] = lambda config, settings: config
    from_gguf: Callable[[ModelConfig, Settings], ModelConfig] = lambda config, keys: config
    to_gguf: Callable[[ModelConfig], dict[str, Any]] = lambda config: {}


def loops_from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    loops = keys.integer("num_loops", 1, maximum=MAX_LOOPS)
    return replace(config, num_loops=loops, norm_between_loops=not keys.flag("skip_loop_final_norm"))


def loops_to_gguf(config: ModelConfig) -> dict[str, Any]:
    return {"num_loops": config.num_loops, "skip_loop_final_norm": not config.norm_between_loops}
