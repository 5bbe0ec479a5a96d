"""The request fields of other services and engines that bear on the answer. Each is followed or refused."""

from typing import Any

from jaxinfer.errors import UnsupportedError
from jaxinfer.sampling_params import OTHER_ENGINES_NAMES

# Their name for one of SamplingParams' fields.
SYNONYMS = OTHER_ENGINES_NAMES | {
    "max_output_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "n_cmpl": "n",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "stopping_strings": "stop",
    "stop_strings": "stop",
    "typical": "typical_p",
    "tfs": "tail_free_z",
    "rep_pen": "repetition_penalty",
    "mirostat_mode": "mirostat",
    "ban_eos_token": "ignore_eos",
    "thinking_token_budget": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    "reasoning_budget_tokens": "thinking_budget",
    "reasoning_budget": "thinking_budget",
}

_OFF = (0,)  # which equals false
_ON = (1,)  # which equals true
_OFF_OR_UNSET = (0, -1)
_NO_VALUE = ()

# What to do instead; then each field, with the values at which it changes nothing. Clients often send those.
_UNSUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "jaxinfer writes text only": {"audio": _OFF, "modalities": (["text"],)},
    "ask for n choices with logprobs, and pick one": {"best_of": (0, 1), "use_beam_search": _OFF, "num_beams": (0, 1)},
    "start the server with --chat-template": {"chat_template": _OFF},
    "use chat_template_kwargs": dict.fromkeys(("template_args", "chat_template_args", "template_vars"), _NO_VALUE),
    "use max_tokens and min_tokens, which count the answer alone": dict.fromkeys(("max_length", "min_length"), _OFF),
    "use stop_token_ids": {"eos_token_id": _NO_VALUE},
    "the reasoning is closed without a message": {"reasoning_budget_message": _NO_VALUE},
    "use tool_choice": {"function_call": _OFF},
    "use tools": {"functions": _OFF},
    "offer a search tool in tools": {"web_search_options": _OFF},
    "use response_format, regex or choices": {
        **dict.fromkeys(("grammar", "grammar_string", "guided_grammar", "ebnf", "format"), _OFF),
        **dict.fromkeys(("structured_outputs", "structural_tag", "guided_whitespace_pattern"), _OFF),
        "response_schema": _NO_VALUE,
        "allowed_token_ids": _NO_VALUE,
    },
    "use /v1/completions with echo and logprobs": {"prompt_logprobs": _OFF},
    "use logprobs": {"n_probs": _OFF, "post_sampling_probs": _OFF, "logprob_token_ids": _NO_VALUE},
    "write the model's own fill-in tokens into the prompt": {"suffix": _OFF},
    "ban tokens with logit_bias": dict.fromkeys(
        ("bad_words", "bad_words_ids", "banned_strings", "banned_tokens", "custom_token_bans", "suppress_tokens"),
        _NO_VALUE,
    ),
    "shorten the prompt yourself": {
        **dict.fromkeys(("truncate_prompt_tokens", "truncate"), _OFF),
        "truncation": (0, "disabled"),
    },
    "use repetition_penalty, frequency_penalty or presence_penalty, with penalty_window": {
        **dict.fromkeys(("dry_multiplier", "no_repeat_ngram_size", "repetition_detection", "penalty_alpha"), _OFF),
        **dict.fromkeys(("repetition_penalty_range", "rep_pen_range"), _OFF),
        "encoder_repetition_penalty": _ON,
    },
    "use temperature, top_k, top_p, min_p, typical_p or mirostat": {
        **dict.fromkeys(("xtc_probability", "dynatemp_range", "dynamic_temperature", "smoothing_factor"), _OFF),
        **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "skew", "watermarking"), _OFF),
        **dict.fromkeys(("top_n_sigma", "nsigma"), _OFF_OR_UNSET),
        **dict.fromkeys(("logits_processors", "custom_logit_processor", "vllm_xargs"), _NO_VALUE),
        "adaptive_target": (-1,),
        "guidance_scale": _ON,
        "min_keep": (0, 1),
    },
    "the order is fixed, but for temperature_last": dict.fromkeys(
        ("samplers", "sampler_order", "sampler_priority"), _NO_VALUE
    ),
    "set temperature to 0": {"do_sample": _ON},
    "end the answer with max_tokens or stop": {"t_max_predict_ms": _OFF_OR_UNSET, "n_indent": _OFF, "stop_regex": _OFF},
    "the text never holds the stop string or control tokens; logprobs lists every token": {
        **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), _OFF),
        "skip_special_tokens": _ON,
    },
    "send token ids to /v1/completions to decide every token of the prompt": {
        "add_special_tokens": _NO_VALUE,
        "add_bos_token": _ON,
        "prompt_embeds": _NO_VALUE,
        "token_healing": _OFF,
    },
    "put the text into messages": dict.fromkeys(("documents", "system", "system_prompt", "instructions"), _NO_VALUE),
    "ask for it in the prompt": {"verbosity": ("medium",)},
    "use reasoning_effort or thinking_budget": dict.fromkeys(("reasoning", "thinking", "think"), _NO_VALUE),
    "the reasoning always comes in reasoning_content": {
        "reasoning_format": ("auto", "deepseek"),
        "separate_reasoning": _ON,
    },
    "give each setting as a field of the request itself": dict.fromkeys(
        ("options", "extra_body", "sampling_params", "generation_config"), _NO_VALUE
    ),
    "adapters are loaded at the start, with --lora NAME=ADAPTER; give that name as the model": dict.fromkeys(
        ("lora", "lora_path"), _NO_VALUE
    ),
}
UNSUPPORTED = {name: (neutral, remedy) for remedy, fields in _UNSUPPORTED.items() for name, neutral in fields.items()}


def refuse_unsupported(name: str, value: Any) -> None:
    """Raises unless this field, one of UNSUPPORTED, has a value that asks for nothing."""
    neutral, remedy = UNSUPPORTED[name]
    if value not in (None, "", [], {}, *neutral):
        raise UnsupportedError(f"{name} is not supported; {remedy}")
