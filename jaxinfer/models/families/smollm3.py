"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace

from jaxinfer.config import ModelConfig
from jaxinfer.models.settings import Settings, all_but_every
from jaxinfer.models.spec import LLAMA_BIASES, Family


def _with_rope_pattern(config: ModelConfig, settings: Settings, key: str, interval: int = 4) -> ModelConfig:
    """In both formats' lists, true means that the layer has RoPE."""
    has_rope = settings.get(key, all_but_every(interval, config.layers))
    if not isinstance(has_rope, list) or len(has_rope) < config.layers or any(x not in (0, 1) for x in has_rope):
        raise settings.invalid(key, f"a list with a 0 or a 1 for each of the {config.layers} layers")
    layers = (spec if has_rope[i] else spec.changed(mixer={"rope": None}) for i, spec in enumerate(config.layer_specs))
    return replace(config, layer_specs=tuple(layers))


def _from_hf(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require("use_sliding_window", False)
    return _with_rope_pattern(config, settings, "no_rope_layers", settings.integer("no_rope_layer_interval", 4))


SMOLLM3 = Family(
    architecture="smollm3",
    model_types=("smollm3",),
    interleaved_in_gguf=True,
    biases_by_flag=LLAMA_BIASES,
    hf_defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    from_hf=_from_hf,
    from_gguf=lambda config, keys: _with_rope_pattern(config, keys, "attention.rope_pattern"),
    to_gguf=lambda config: {"attention.rope_pattern": [spec.mixer.rope is not None for spec in config.layer_specs]},
)
