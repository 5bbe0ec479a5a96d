"""A model's spec from Hugging Face's config.json."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.models.registry import family_of_model_type
from jaxinfer.models.rope_scaling import rope_from_hf
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import LIMITS, ModelSpec, build_config

# Bookkeeping, training and generation settings: none changes the logits.
_HARMLESS = r"""
    _.* | .*_token_ids? | .*_version | .*dropout.* | .*_pdrop | unsloth.* | transformers.* | (torch_)?dtype
    | auto_map | name_or_path | model_name | is_llama_config | kv_channels | pretraining_tp | initializer_range
    | use_cache | return_dict.* | output_(attentions|hidden_states|scores|past) | torchscript | use_bfloat16
    | (attn|cache)_implementation | use_flash_att.* | flash_att.* | gradient_checkpointing | chunk_size_feed_forward
    | is_decoder | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | tokenizer_(class|padding_side|model_max_length) | prefix | base_model_.._plan | keys_to_ignore_at_inference
    | max_sequence_length | max_seq_len(gth)? | seq_length | model_max_length | (max|min)_(length|new_tokens)
    | do_sample | temperature | top_[kp] | typical_p | .*_penalty | num_beam.* | num_return_sequences | early_stopping
    | .*no_repeat_ngram_size | bad_words_ids | .*suppress_tokens | remove_invalid_values
"""
_MISTRAL_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def spec_from_hf(values: Mapping[str, Any], where: str) -> ModelSpec:
    family = family_of_model_type(values.get("model_type"), where)
    defaults = _MISTRAL_DEFAULTS if values["model_type"] == "mistral" else family.hf_defaults
    config = Settings({**defaults, **values}, where)
    _refuse_other_maths(config)

    width = config.integer("hidden_size", maximum=LIMITS["width"])
    heads = config.integer("num_attention_heads", maximum=LIMITS["heads"])
    layers = config.integer("num_hidden_layers", maximum=LIMITS["layers"])
    head_dim = config.integer("head_dim", width // heads, maximum=LIMITS["head_dim"])
    context = config.integer("max_position_embeddings", 2048)
    rope = rope_from_hf(config, head_dim, context)
    model_config = build_config(
        family,
        rope,
        _sliding_window(config, layers),
        [role for flag, roles in family.biases_by_flag.items() if config.flag(flag) for role in roles],
        where,
        vocab_size=config.integer("vocab_size", maximum=LIMITS["vocab_size"]),
        width=width,
        ffn_width=config.integer("intermediate_size", maximum=LIMITS["ffn_width"]),
        layers=layers,
        heads=heads,
        kv_heads=config.integer("num_key_value_heads", heads, maximum=LIMITS["kv_heads"]),
        head_dim=head_dim,
        context=context,
        norm_eps=config.number("rms_norm_eps", 1e-6, maximum=1),
    )
    spec = ModelSpec(family, family.from_hf(model_config, config), rope, config.flag("tie_word_embeddings"))
    config.ignore(_HARMLESS)
    config.refuse_unread()
    return spec


def _refuse_other_maths(config: Settings) -> None:
    classes = config.get("architectures", [])
    expected = f"{config.get('model_type')}ForCausalLM".lower()
    if not isinstance(classes, list) or any(str(name).lower() != expected for name in classes):
        raise config.unsupported("architectures", "only a family's plain ForCausalLM class is implemented")
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise config.unsupported(key, "use the unquantized model with quantize= (--quantize), or a GGUF of it")
    config.require("hidden_act", "silu", "swish")
    config.require("is_causal", True)


def _sliding_window(config: Settings, layers: int) -> int | None:
    window = config.integer("sliding_window", 0, minimum=0)
    first_windowed = config.integer("max_window_layers", 0, minimum=0)
    if not config.flag("use_sliding_window", True):
        window = 0
    implied = ["sliding_attention" if window and i >= first_windowed else "full_attention" for i in range(layers)]
    kinds = config.get("layer_types", implied)
    if isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds):
        return None
    if window and kinds == ["sliding_attention"] * layers:
        return window
    key = "layer_types" if "layer_types" in config else "max_window_layers"
    raise config.unsupported(key, "every layer must have full attention, or every layer the same sliding window")
