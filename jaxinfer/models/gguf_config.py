"""A model's spec from a GGUF's keys, and back."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.models.parts.experts import mixture_of
from jaxinfer.models.registry import bidirectional, family_of_architecture
from jaxinfer.models.rope_scaling import STILL, rope_to_gguf
from jaxinfer.models.settings import GgufSettings, Settings
from jaxinfer.models.spec import LIMITS, Family, ModelSpec, build_config

_SIZE_KEYS = {
    "layers": "block_count",
    "width": "embedding_length",
    "ffn_width": "feed_forward_length",
    "heads": "attention.head_count",
}
_HEAD_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_EPS_KEY = "attention.layer_norm_rms_epsilon"
_HARMLESS = r"rope\.scaling\.finetuned | tensor_data_layout | vocab_size_unpadded | attention\.layer_norm_epsilon"


def spec_from_gguf(
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    rope_divisors: tuple[float, ...] | None,
    where: str,
) -> ModelSpec:
    """`shapes` are the file's tensors, which alone show whether there are biases and an output matrix."""
    if (kind := metadata.get("general.type", "model")) != "model":
        remedy = "; load its base model, and give this as lora= or --lora" * (kind == "adapter")
        raise UnsupportedError(f"{where} is not a model: its general.type is {kind!r:.40}{remedy}")
    family = family_of_architecture(metadata.get("general.architecture"), where)
    keys = GgufSettings(metadata, shapes, where, f"{family.architecture}.")
    Settings(metadata, where, "prism.").refuse_unread()  # rotated weights
    if keys.peek("attention.causal") is False:
        raise bidirectional(f"{family.architecture}.attention.causal is false", where)
    keys.require("attention.causal", True)
    keys.ignore(r"pooling_type | classifier\.output_labels")  # sources/pooling.py reads them
    if "token_embd.weight" not in shapes:
        raise ModelError(f"{where} lacks the tensor token_embd.weight, so it holds no complete model")
    return spec_from_keys(family, keys, shapes, rope_divisors, shapes["token_embd.weight"][0])


def spec_from_keys(
    family: Family,
    keys: GgufSettings,
    shapes: Mapping[str, tuple[int, ...]],
    rope_divisors: tuple[float, ...] | None,
    usual_vocab_size: int,
) -> ModelSpec:
    """Refuses any key that neither it nor its caller has read."""
    where = keys.where
    keys.require("hidden_activation", *family.activations)
    size_keys = dict(_SIZE_KEYS)
    if not keys.get("feed_forward_length") and "expert_feed_forward_length" in keys:  # Ollama writes 0 for none
        size_keys["ffn_width"] = "expert_feed_forward_length"
    sizes = {field: _size(family, keys, key, field) for field, key in size_keys.items()}
    head_dim = keys.integer(_HEAD_KEYS[0], sizes["width"] // sizes["heads"], maximum=LIMITS["head_dim"])
    vocab_size = keys.integer("vocab_size", usual_vocab_size, maximum=LIMITS["vocab_size"])
    context = keys.integer("context_length")
    rope = family.rope_from_gguf(keys, context, rope_divisors)
    turning = rope.dimensions or head_dim
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", turning)
    divisors = rope_divisors or ()
    if divisors and (len(divisors) * 2 != turning or not all(1e-6 < x < 1e6 or x == STILL for x in divisors)):
        raise ModelError(f"{where} is damaged: rope_freqs.weight must hold {turning // 2} positive divisors")
    biases = [role for roles in family.biases_by_flag.values() for role in roles if f"blk.0.{role}.bias" in shapes]
    config = build_config(
        family,
        rope,
        keys.integer("attention.sliding_window", 0, minimum=0),
        biases,
        where,
        vocab_size=vocab_size,
        kv_heads=_size(family, keys, "attention.head_count_kv", "kv_heads", sizes["heads"]),
        head_dim=head_dim,
        context=context,
        norm_eps=keys.number(_EPS_KEY, maximum=1),
        **sizes,
    )
    config = family.from_gguf(config, keys)
    if keys.get("expert_count") and not mixture_of(config):
        raise keys.unsupported("expert_count", f"mixtures of experts are not implemented for {family.architecture}")
    keys.ignore(_HARMLESS)
    keys.refuse_unread()
    return ModelSpec(family, config, rope, tied="output.weight" not in shapes)


def _size(family: Family, keys: Settings, key: str, field: str, default: int | None = None) -> int:
    """Where the family reads a list by layer itself, the first layer that has the size speaks for the model."""
    values = keys.get(key)
    if family.layers_differ and field in ("kv_heads", "ffn_width") and isinstance(values, list) and any(values):
        return next(filter(None, keys.per_layer(key, len(values), minimum=0, maximum=LIMITS[field])))
    return keys.integer(key, default, maximum=LIMITS[field])


def spec_to_gguf(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    keys = {key: getattr(config, field) for field, key in _SIZE_KEYS.items()}
    keys |= dict.fromkeys(_HEAD_KEYS, config.head_dim)
    keys |= {
        "attention.head_count_kv": config.kv_heads,
        "context_length": config.context,
        "vocab_size": config.vocab_size,
        _EPS_KEY: config.norm_eps,
    }
    if config.sliding_window:
        keys["attention.sliding_window"] = config.sliding_window
    keys |= rope_to_gguf(spec.rope) | spec.family.to_gguf(config)
    return {"general.architecture": config.architecture} | {f"{config.architecture}.{k}": v for k, v in keys.items()}
