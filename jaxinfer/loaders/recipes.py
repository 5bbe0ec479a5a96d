"""Which format each matrix gets under a `quantize` setting. The mixes are llama.cpp's, so sizes match its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.models.parts.experts import ROUTER_ROLES
from jaxinfer.models.registry import family_of_architecture
from jaxinfer.models.spec import LAYER_TABLE, role_of
from jaxinfer.quant.formats import F16, F32, IQ4_NL, IQ4_XS, Q3_K, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Format

# What a format becomes in rows that are no multiple of 256.
_NARROW_ROWS = {Q3_K: Q4_0, IQ4_XS: IQ4_NL, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}


def _is_as_released(config: ModelConfig, info: TensorInfo) -> bool:
    return info.format == family_of_architecture(config.architecture, "the model").released_format


def was_quantized(config: ModelConfig, tensors: Mapping[str, TensorInfo]) -> bool:
    return any(info.format.quantized and not _is_as_released(config, info) for info in tensors.values())


@dataclass(frozen=True)
class Recipe:
    name: str
    file_type: int  # GGUF's label for the mix
    usual: Format
    output: Format
    # The format of a layer's matrix, from its role and layer, if it gets more bits than usual.
    upgrade: Callable[[str, int, ModelConfig], Format | None] = lambda role, layer, config: None
    narrow_rows: Mapping[Format, Format] = field(default_factory=_NARROW_ROWS.copy)

    def format_for(self, name: str, columns: int, config: ModelConfig, tied: bool) -> Format:
        chosen = self.usual
        if name in (("token_embd.weight", LAYER_TABLE) if tied else ("output.weight",)):
            chosen = self.output
        elif name == "per_layer_model_proj.weight":
            chosen = F16
        elif role_of(name) in ROUTER_ROLES:  # a small error there would choose other experts
            return F32
        elif name.startswith("blk."):
            _, layer, role, _ = name.replace("attn_qkv", "attn_v").split(".")  # a DeltaNet's values are in that one
            chosen = self.upgrade(role.removesuffix("_exps").removesuffix("_shexp"), int(layer), config) or chosen
        return next(f for f in (chosen, self.narrow_rows.get(chosen, F16), F16) if columns % f.block_values == 0)

    def applied(self, config: ModelConfig, tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """The tensors that it would give from the float model."""
        tied = "output.weight" not in tensors
        return {
            name: replace(info, format=self.format_for(name, info.shape[1], config, tied))
            if len(info.shape) == 2 and not _is_as_released(config, info)
            else info
            for name, info in tensors.items()
        }


def _layer_count(role: str, config: ModelConfig) -> int:
    """llama.cpp counts every pass for ffn_down alone."""
    return config.layers * (config.num_loops if role == "ffn_down" else 1)


def _half_in_q6_k(role: str, layer: int, config: ModelConfig) -> Format | None:
    """The first and last eighth of the layers, and every third one between."""
    layers = _layer_count(role, config)
    sensitive = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return Q6_K if sensitive and role in ("attn_v", "ffn_down") else None


def _iq4_xs_upgrade(role: str, layer: int, config: ModelConfig) -> Format | None:
    if role == "attn_v" and config.heads >= 4 * config.kv_heads:  # the matrix is small then
        return Q5_K
    return Q5_K if role == "ffn_down" and layer < _layer_count(role, config) // 8 else None


def _q3_k_m_upgrade(role: str, layer: int, config: ModelConfig) -> Format | None:
    first_layers = {"attn_v": 2, "ffn_down": _layer_count(role, config) // 16, "attn_output": 0}
    if role not in first_layers:
        return None
    return Q5_K if layer < first_layers[role] else Q4_K


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("q3_k_m", 12, Q3_K, Q6_K, _q3_k_m_upgrade),
        Recipe("iq4_xs", 30, IQ4_XS, Q6_K, _iq4_xs_upgrade),
        Recipe("q4_0", 2, Q4_0, Q6_K),
        Recipe("q4_k_m", 15, Q4_K, Q6_K, _half_in_q6_k),
        Recipe("q5_k_m", 17, Q5_K, Q6_K, _half_in_q6_k, _NARROW_ROWS | {Q5_K: Q8_0}),  # a TPU has no Q5_1 kernel
        Recipe("q6_k", 18, Q6_K, Q6_K),
        Recipe("q8_0", 7, Q8_0, Q8_0),
        Recipe("f16", 1, F16, F16),
    )
}


def find_recipe(quantize: str | None) -> Recipe | None:
    key = str(quantize).strip().lower()
    if key != "none" and key not in RECIPES:
        raise InputError(f"quantize={quantize!r} is not known; choose one of {', '.join(RECIPES)}")
    return RECIPES.get(key)
