"""A model as its settings describe it: its family, its config, and the name and shape of every tensor."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.layer_spec import ROWS, LayerSpec, Tensor, matrix, norm
from jaxinfer.models.executor import Rotation
from jaxinfer.models.parts.attention import QKV, Attention
from jaxinfer.models.parts.dense import Dense
from jaxinfer.models.rope_scaling import Rope, rope_from_gguf, rope_from_hf
from jaxinfer.models.settings import GgufSettings, Settings
from jaxinfer.quant.formats import Format

MAX_LOOPS = 64

ATTENTION_BIAS = {"attention_bias": (*QKV, "attn_output")}
LLAMA_BIASES = {**ATTENTION_BIAS, "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}
# Far above any model, and low enough that no index in a kernel overflows.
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
LAYER_TABLE = "per_layer_token_embd.weight"
ADAPTER_TENSOR = "adapters.weight"  # no file has it: in a memory plan, it stands for a layer's LoRA adapters

Rewrite = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Family:
    """How some models differ from a plain Llama. A role is a weight's GGUF name without `blk.N.` and `.weight`."""

    architecture: str  # GGUF's general.architecture
    model_types: tuple[str, ...]  # config.json's model_type
    interleaved_in_gguf: bool = False  # its GGUFs reorder query and key rows so that RoPE pairs neighbours
    runs_in_llama_cpp: bool = True
    layers_differ: bool = False  # its own hooks read `layer_types`, the window and GGUF's lists by layer
    activations: tuple[str, ...] = ("silu", "swish", "swiglu")  # the names that settings may give its gate

    attention: Mapping[str, Any] = field(default_factory=dict)  # settings of every layer's `Attention`
    ffn: Mapping[str, Any] = field(default_factory=dict)  # and of its `Dense`
    biases_by_flag: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # config.json's flags, and their roles

    # By role, a tensor's name after the layer's number, where it is not the part's own or the role's.
    hf_names: Mapping[str, str] = field(default_factory=dict)
    gguf_names: Mapping[str, str] = field(default_factory=dict)
    # Its folders fuse the experts' gate and up row by row, and hold them transposed or as MXFP4.
    interleaves_experts: bool = False
    # A quantized type in which some weights were released. They keep it in its float and its quantized files alike.
    released_format: Format | None = None
    # A pattern for the names of tensors that are known not to matter, in either format.
    unused_tensors: Callable[[ModelConfig], str] = lambda config: ""
    # For a role, what llama.cpp's converter does to the whole of a folder's tensor, if anything.
    rewrite: Callable[[ModelConfig, str], Rewrite | None] = lambda config, role: None

    hf_defaults: Mapping[str, Any] = field(default_factory=dict)
    hf_sizes: Callable[[Settings], dict[str, Any]] = lambda settings: {}  # config fields that it states in its own way
    rope_from_hf: Callable[[Settings, int, int], Rope] = rope_from_hf
    rope_from_gguf: Callable[[Settings, int, tuple[float, ...] | None], Rope] = rope_from_gguf
    # These apply the family's own settings, from config.json or GGUF keys, to a config whose layers are all alike.
    from_hf: Callable[[ModelConfig, Settings], ModelConfig] = lambda config, settings: config
    from_gguf: Callable[[ModelConfig, GgufSettings], ModelConfig] = lambda config, keys: config
    to_gguf: Callable[[ModelConfig], dict[str, Any]] = lambda config: {}


def loops_from_gguf(config: ModelConfig, keys: Settings) -> ModelConfig:
    loops = keys.integer("num_loops", 1, maximum=MAX_LOOPS)
    return replace(config, num_loops=loops, norm_between_loops=not keys.flag("skip_loop_final_norm"))


def loops_to_gguf(config: ModelConfig) -> dict[str, Any]:
    return {"num_loops": config.num_loops, "skip_loop_final_norm": not config.norm_between_loops}


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    config: ModelConfig
    rope: Rope
    tied: bool

    def __post_init__(self) -> None:
        if not self.config.pools:
            raise UnsupportedError(f"this {self.config.architecture} model has no attention layer; it needs one")
        for name, tensor in self.tensors.items():
            if math.prod(tensor.shape) > MAX_MATRIX_VALUES:
                raise UnsupportedError(f"this model's {name} is a matrix of more than {MAX_MATRIX_VALUES:,} values")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor._replace(hf_name=_renamed(name, self.family.hf_names, "model.layers.") or tensor.hf_name)
            for name, tensor in self.declared().items()
        }

    def declared(self) -> dict[str, Tensor]:
        return declared_tensors(self.config, self.tied)

    def gguf_name(self, name: str) -> str:
        return _renamed(name, self.family.gguf_names, "blk.") or name

    def is_unused(self, name: str) -> bool:
        return bool(name and re.fullmatch(self.family.unused_tensors(self.config), name))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def interleaved_head(self, name: str) -> int | None:
        """The head size, if this family's GGUFs reorder the tensor's rows within each head."""
        return self.tensors[name].rope_head if self.family.interleaved_in_gguf else None


def role_of(name: str) -> str:
    return name.split(".")[-2]


def _renamed(name: str, names: Mapping[str, str], layer_prefix: str) -> str | None:
    own = names.get(role_of(name))
    if own and name.endswith(".bias"):
        own = own.replace(".weight", ".bias")
    return f"{layer_prefix}{name.split('.')[1]}.{own}" if own and name.startswith("blk.") else own


def declared_tensors(config: ModelConfig, tied: bool = False) -> dict[str, Tensor]:
    """Every tensor that the model uses, by its GGUF name and with its whole Hugging Face name."""
    table = config.vocab_size, config.width
    tensors = matrix("token_embd", "model.embed_tokens", table, ROWS)
    if all_layers := config.layers * config.layer_input_width:
        tensors[LAYER_TABLE] = Tensor("model.embed_tokens_per_layer.weight", (config.vocab_size, all_layers))
        tensors["per_layer_model_proj.weight"] = Tensor(
            "model.per_layer_model_projection.weight", (all_layers, config.width)
        )
        tensors |= norm("per_layer_proj_norm", "model.per_layer_projection_norm", config.layer_input_width)
    for layer, spec in enumerate(config.layer_specs):
        for part in spec:
            for name, tensor in part.tensors(config.width).items():
                tensors[f"blk.{layer}.{name}"] = tensor._replace(hf_name=f"model.layers.{layer}.{tensor.hf_name}")
    tensors |= norm("output_norm", "model.norm", config.width)
    return tensors if tied else tensors | matrix("output", "lm_head", table, ROWS)


def build_config(
    family: Family, rope: Rope, window: int | None, biases: Collection[str], where: str, **fields: Any
) -> ModelConfig:
    """Checks what no single setting shows, resolves RoPE, and makes every layer alike. `biases` are roles."""
    heads, kv_heads, head_dim = fields["heads"], fields["kv_heads"], fields["head_dim"]
    check_heads(heads, kv_heads, head_dim, where)
    if (turning := rope.dimensions or head_dim) % 2 or turning > head_dim:
        raise ModelError(f"{where} has RoPE turn {turning} dimensions; it must be an even number up to {head_dim}")
    fields["context"] = min(rope.context(fields["context"]), MAX_CONTEXT)
    window = window if window and window < fields["context"] else None
    rotation = Rotation(rope.frequencies(head_dim), rope.magnitude, (head_dim - turning) // 2)
    attention = Attention(heads, kv_heads, head_dim, rotation, window, **_with_biases(family.attention, biases, "attn"))
    layer = LayerSpec(attention, Dense(fields["ffn_width"], **_with_biases(family.ffn, biases, "ffn")))
    fields |= {"rope_frequencies": rotation.frequencies, "rope_magnitude": rotation.magnitude}
    return ModelConfig(family.architecture, sliding_window=window, layer_specs=(layer,) * fields["layers"], **fields)


def check_heads(heads: int, kv_heads: int, head_dim: int, where: str) -> None:
    if head_dim % 2:
        raise UnsupportedError(f"{where} has the head size {head_dim}; RoPE needs an even one")
    if heads % kv_heads:
        raise ModelError(f"{where} has {heads} query heads, which {kv_heads} key and value heads do not divide")


def _with_biases(settings: Mapping[str, Any], roles: Collection[str], prefix: str) -> dict[str, Any]:
    return {"biases": tuple(role for role in roles if role.startswith(prefix)), **settings}
