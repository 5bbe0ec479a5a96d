"""How one family of models differs from a plain Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.models.settings import Settings

MAX_LOOPS = 64

QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
ATTENTION_BIASES = (*QKV_BIASES, "attn_output.bias")
FFN_BIASES = ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")
QK_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")
OUTPUT_NORMS = ("post_attention_norm.weight", "post_ffw_norm.weight")


@dataclass(frozen=True)
class Family:
    """A role is a layer's tensor, named as in GGUF without `blk.N.`."""

    architecture: str  # GGUF's general.architecture
    model_types: tuple[str, ...]  # config.json's model_type
    interleaved_in_gguf: bool = False  # its GGUFs reorder query and key rows so that RoPE pairs neighbours
    runs_in_llama_cpp: bool = True

    roles: tuple[str, ...] = ()  # beyond Llama's, always there
    roles_by_flag: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # there if config.json sets the flag
    unused_tensors: tuple[str, ...] = ()  # Hugging Face tensors that are known not to matter

    hf_defaults: Mapping[str, Any] = field(default_factory=dict)
    # The ModelConfig fields that only this family sets, read from config.json or GGUF keys, and written to GGUF keys.
    from_hf: Callable[[Settings], dict[str, Any]] = lambda config: {}
    from_gguf: Callable[[Settings], dict[str, Any]] = lambda keys: {}
    to_gguf: Callable[[ModelConfig], dict[str, Any]] = lambda config: {}


def loops_from_gguf(keys: Settings) -> dict[str, Any]:
    return {
        "num_loops": keys.integer("num_loops", 1, maximum=MAX_LOOPS),
        "norm_between_loops": not keys.flag("skip_loop_final_norm"),
    }


def loops_to_gguf(config: ModelConfig) -> dict[str, Any]:
    return {"num_loops": config.num_loops, "skip_loop_final_norm": not config.norm_between_loops}
