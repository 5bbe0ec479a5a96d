"""Gemma 4: Gemma 3 with larger heads in its global layers, shared caches, per-layer embeddings or experts."""

from dataclasses import replace
from typing import Any, NamedTuple

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError
from jaxinfer.models.executor import Rotation
from jaxinfer.models.expert_settings import Sizes, experts_to_gguf, sizes_from_gguf, sizes_from_hf
from jaxinfer.models.families.gemma3 import (
    GEMMA3,
    global_rope_settings,
    windows_from_gguf,
    windows_from_hf,
    windows_to_gguf,
)
from jaxinfer.models.parts.closing import Closing
from jaxinfer.models.parts.experts import ExpertsBesideDense
from jaxinfer.models.rope_scaling import STILL, Rope
from jaxinfer.models.settings import GgufSettings, Settings
from jaxinfer.models.spec import LIMITS, check_heads

_WINDOW_HEAD_KEYS = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_MAX_INPUT_WIDTH = 4096


class _Sizes(NamedTuple):
    """The config's own head size is the global layers'."""

    window_head_dim: int
    kv_heads: list[int]
    ffn_widths: list[int]
    keys_as_values: list[bool]
    borrowing_layers: int  # the last ones
    input_width: int
    experts: Sizes | None


def _with_sizes(config: ModelConfig, sizes: _Sizes, where: str) -> ModelConfig:
    window_rope = Rotation(Rope(config.window_rope_theta or 1e4).frequencies(sizes.window_head_dim))
    layers = []
    for i, spec in enumerate(config.layer_specs):
        mixer = {"head_dim": sizes.window_head_dim, "rope": window_rope} if spec.mixer.window else {}
        mixer |= {"kv_heads": sizes.kv_heads[i], "keys_as_values": sizes.keys_as_values[i]}
        spec = spec.changed(mixer, {"ffn_width": sizes.ffn_widths[i]})
        check_heads(config.heads, spec.mixer.kv_heads, spec.mixer.head_dim, where)
        ffn = ExpertsBesideDense(*sizes.experts, sizes.ffn_widths[i], spec.ffn.gate) if sizes.experts else spec.ffn
        layers.append(replace(spec, ffn=ffn, closing=Closing(sizes.input_width)))

    owners = config.layers - sizes.borrowing_layers
    lenders = {spec.mixer.geometry: i for i, spec in enumerate(layers[:owners])}  # the last of each kind
    for i in range(owners, config.layers):
        if (lender := lenders.get(layers[i].mixer.geometry)) is None:
            raise ModelError(f"{where} has layer {i} share a cache, but no earlier layer keeps one of its kind")
        layers[lender] = layers[lender].changed({"sharing": "lends"})
        layers[i] = layers[i].changed({"sharing": "borrows", "keys_as_values": False})
    return replace(config, layer_specs=tuple(layers), layer_input_width=sizes.input_width)


def _global_heads(settings: Settings) -> tuple[int, int]:
    """Their number for keys and their size. Newer configs repeat both for each global layer."""
    kv_heads = settings.integer("num_key_value_heads", maximum=LIMITS["kv_heads"])
    fewer = settings.integer("num_global_key_value_heads", kv_heads, maximum=LIMITS["kv_heads"])
    head_dim = settings.integer("global_head_dim", 512, maximum=LIMITS["head_dim"])
    if "per_layer_config" not in settings:
        return fewer if settings.flag("attention_k_eq_v") else kv_heads, head_dim
    by_layer, found = settings.section("per_layer_config"), set()
    head_dim = settings.integer("head_dim")
    for layer in map(by_layer.section, settings.get("per_layer_config")):
        count = layer.integer("num_key_value_heads", kv_heads, maximum=LIMITS["kv_heads"])
        found.add((count, layer.integer("head_dim", head_dim, maximum=LIMITS["head_dim"])))
        layer.refuse_unread()
    if len(found) > 1:
        raise settings.unsupported("per_layer_config", "it must be the same for every global layer")
    return found.pop() if found else (kv_heads, head_dim)


def _rope_from_hf(settings: Settings, head_dim: int, context: int) -> Rope:
    """Only the fastest pairs turn, at the frequencies that they have in the whole head."""
    rope = global_rope_settings(settings)
    rope.require("rope_type", "proportional")
    turning = int(rope.number("partial_rotary_factor", 0.25, maximum=1) * head_dim / 2)
    theta = rope.number("rope_theta", 1e6, minimum=2)
    rope.refuse_unread()
    return Rope(theta, divisors=(1.0,) * turning + (STILL,) * (head_dim // 2 - turning))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    experts = sizes_from_hf(config, settings, "top_k_experts") if settings.flag("enable_moe_block") else None
    settings.ignore("num_experts | top_k_experts | (moe|expert)_intermediate_size")
    config = windows_from_hf(config, settings)
    is_global = [not spec.mixer.window for spec in config.layer_specs]
    listed = {str(layer).lstrip("0") or "0" for layer in settings.get("per_layer_config", {})}
    if listed and listed != {str(layer) for layer in range(config.layers) if is_global[layer]}:
        raise settings.unsupported("per_layer_config", "it must list the global layers and no others")
    if not is_global[-1]:
        raise settings.invalid("layer_types", "a list that ends in 'full_attention'")
    usual_width = 256 if settings.get("model_type") == "gemma4_text" else 0  # the unified models have none
    input_width = settings.integer("hidden_size_per_layer_input", usual_width, minimum=0, maximum=_MAX_INPUT_WIDTH)
    if settings.get("vocab_size_per_layer_input") and input_width:
        settings.require("vocab_size_per_layer_input", config.vocab_size)
    borrowing = settings.integer("num_kv_shared_layers", 0, minimum=0, maximum=config.layers - 1)
    doubled = borrowing if settings.flag("use_double_wide_mlp") else 0
    global_kv_heads, keys_as_values = _global_heads(settings)[0], settings.flag("attention_k_eq_v")
    sizes = _Sizes(
        settings.integer("head_dim"),
        [global_kv_heads if layer else config.kv_heads for layer in is_global],
        [config.ffn_width] * (config.layers - doubled) + [2 * config.ffn_width] * doubled,
        [keys_as_values and layer for layer in is_global],
        borrowing,
        input_width,
        experts,
    )
    return _with_sizes(config, sizes, settings.where)


def _from_gguf(config: ModelConfig, keys: GgufSettings) -> ModelConfig:
    keys.ignore(r"(vision|audio)\..*")  # of the encoders in Ollama's files
    head_dim = keys.integer(_WINDOW_HEAD_KEYS[0], maximum=LIMITS["head_dim"])
    for key in _WINDOW_HEAD_KEYS[1:]:
        keys.require(key, head_dim)
    sizes = _Sizes(
        head_dim,
        keys.per_layer("attention.head_count_kv", config.layers, config.heads, maximum=LIMITS["kv_heads"]),
        keys.per_layer("feed_forward_length", config.layers, maximum=LIMITS["ffn_width"]),
        [f"blk.{layer}.attn_v.weight" not in keys.tensors for layer in range(config.layers)],
        keys.integer("attention.shared_kv_layers", 0, minimum=0, maximum=config.layers - 1),
        keys.integer("embedding_length_per_layer_input", 0, minimum=0, maximum=_MAX_INPUT_WIDTH),
        sizes_from_gguf(config, keys) if keys.get("expert_count") else None,
    )
    return _with_sizes(windows_from_gguf(config, keys), sizes, keys.where)


def _to_gguf(config: ModelConfig) -> dict[str, Any]:
    mixers = [spec.mixer for spec in config.layer_specs]
    has_experts = isinstance(config.layer_specs[0].ffn, ExpertsBesideDense)
    dense_widths = [spec.ffn.shared_width if has_experts else spec.ffn.ffn_width for spec in config.layer_specs]
    return {
        **windows_to_gguf(config),
        **(experts_to_gguf(config) if has_experts else {}),
        **dict.fromkeys(_WINDOW_HEAD_KEYS, next((mixer.head_dim for mixer in mixers if mixer.window), config.head_dim)),
        "attention.head_count_kv": [mixer.kv_heads for mixer in mixers],
        "feed_forward_length": dense_widths,
        "attention.shared_kv_layers": sum(mixer.sharing == "borrows" for mixer in mixers),
        "embedding_length_per_layer_input": config.layer_input_width,
    }


def _unused_tensors(config: ModelConfig) -> str:
    """Some files keep the key and value weights of the layers that borrow."""
    layers = "|".join(str(i) for i, spec in enumerate(config.layer_specs) if spec.mixer.sharing == "borrows")
    return rf"(blk|model\.layers)\.({layers})\.(attn_|self_attn\.)[kv](_proj|_norm)?\.weight"


GEMMA4 = replace(
    GEMMA3,
    architecture="gemma4",
    model_types=("gemma4_text", "gemma4_unified_text"),
    attention={**GEMMA3.attention, "scale": 1.0, "value_norm": True},
    hf_names={
        **GEMMA3.hf_names,
        "ffn_gate_up_exps": "experts.gate_up_proj",
        "ffn_down_exps": "experts.down_proj",
    },
    gguf_names={
        "post_dense_norm": "post_ffw_norm_1.weight",
        "router_norm": "ffn_gate_inp.scale",
        "expert_scales": "ffn_down_exps.scale",
        "experts_norm": "pre_ffw_norm_2.weight",
        "post_experts_norm": "post_ffw_norm_2.weight",
    },
    unused_tensors=_unused_tensors,
    rewrite=lambda config, role: None,  # its norms are plain
    hf_defaults={
        **{key: value for key, value in GEMMA3.hf_defaults.items() if key != "rope_theta"},
        "sliding_window": 512,
        "vocab_size": 262144,
    },
    hf_sizes=lambda settings: {"head_dim": _global_heads(settings)[1]},
    rope_from_hf=_rope_from_hf,
    from_hf=_from_hf,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)
