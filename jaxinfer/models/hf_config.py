"""A model's spec from Hugging Face's config.json."""

import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.models.registry import bidirectional, family_of_model_type
from jaxinfer.models.settings import Settings
from jaxinfer.models.spec import LIMITS, Family, ModelSpec, build_config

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
# The model types that hold a text model beside image or audio encoders, and its type unless `text_config` names one.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def is_multimodal(values: Mapping[str, Any]) -> bool:
    return str(values.get("model_type")) in MULTIMODAL


def has_mxfp4_experts(values: Mapping[str, Any]) -> bool:
    settings = values.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


def spec_from_hf(values: Mapping[str, Any], where: str) -> ModelSpec:
    if is_multimodal(values):
        values = _text_config(values, where)
    family = family_of_model_type(values.get("model_type"), where)
    defaults = _MISTRAL_DEFAULTS if values["model_type"] == "mistral" else family.hf_defaults
    config = Settings({**defaults, **values}, where)
    _refuse_other_maths(family, config)
    return spec_from_settings(family, config)


def spec_from_settings(family: Family, config: Settings) -> ModelSpec:
    """Refuses any setting that neither it nor its caller has read."""
    where = config.where
    width = config.integer("hidden_size", maximum=LIMITS["width"])
    heads = config.integer("num_attention_heads", maximum=LIMITS["heads"])
    layers = config.integer("num_hidden_layers", maximum=LIMITS["layers"])
    expert_width = config.peek("moe_intermediate_size")  # some mixtures state no other
    fields: dict[str, Any] = {
        "vocab_size": config.integer("vocab_size", maximum=LIMITS["vocab_size"]),
        "ffn_width": config.integer("intermediate_size", expert_width, maximum=LIMITS["ffn_width"]),
        "kv_heads": config.integer("num_key_value_heads", heads, maximum=LIMITS["kv_heads"]),
        "head_dim": config.integer("head_dim", width // heads, maximum=LIMITS["head_dim"]),
        "context": config.integer("max_position_embeddings", 2048),
        "norm_eps": config.number("rms_norm_eps", 1e-6, maximum=1),
        **family.hf_sizes(config),
    }
    rope = family.rope_from_hf(config, fields["head_dim"], fields["context"])
    window = None if family.layers_differ else _sliding_window(config, layers)
    biases = [role for flag, roles in family.biases_by_flag.items() if config.flag(flag) for role in roles]
    alike = build_config(family, rope, window, biases, where, width=width, layers=layers, heads=heads, **fields)
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings"))  # the first is LFM2's older name
    spec = ModelSpec(family, family.from_hf(alike, config), rope, tied)
    config.ignore(_HARMLESS)
    config.refuse_unread()
    return spec


def _text_config(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    outer = Settings(values, where)
    _refuse_other_weights(outer, "ForConditionalGeneration")
    if not isinstance(text := values.get("text_config"), dict):
        raise outer.invalid("text_config", "an object with the text model's settings")
    tied = {"tie_word_embeddings": True} if outer.flag("tie_word_embeddings") else {}
    return {"model_type": MULTIMODAL[values["model_type"]], **text, **tied}


def _refuse_other_maths(family: Family, config: Settings) -> None:
    for key, value in ("is_causal", False), ("use_bidirectional_attention", True):
        if config.peek(key) is value:
            raise bidirectional(f"{key} is {str(value).lower()}", config.where)
    _refuse_other_weights(config, "ForCausalLM", takes_mxfp4=family.interleaves_experts)
    for key in ("hidden_act", "hidden_activation"):
        config.require(key, *family.activations)
    config.require("is_causal", True)


def _refuse_other_weights(config: Settings, task: str, takes_mxfp4: bool = False) -> None:
    """A class is named after its model type and its task, as Qwen3_5ForCausalLM is after qwen3_5_text.

    Embedding models often name the class without an output matrix, such as Qwen3Model.
    """

    def letters(name: object) -> str:
        return re.sub("_text|_", "", str(name).lower())

    classes, model_type = config.get("architectures", []), config.get("model_type")
    expected = letters(f"{model_type}{task}"), letters(f"{model_type}Model")
    if not isinstance(classes, list) or any(letters(name) not in expected for name in classes):
        raise config.unsupported("architectures", f"only a family's plain {task} class is implemented")
    for key in ("quantization_config", "quantization"):
        if config.get(key) and not (takes_mxfp4 and has_mxfp4_experts({key: config.get(key)})):
            raise config.unsupported(key, "use the unquantized model with quantize= (--quantize), or a GGUF of it")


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
