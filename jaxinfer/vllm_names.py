"""The names of vLLM's `LLM`, `SamplingParams` and results. Each works as one of ours, or says what to write instead."""

import inspect
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import wraps
from typing import Any, TypeVar, cast

from jaxinfer.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def _translating(synonyms: Mapping[str, str], remedies: Mapping[str, str]) -> Callable[[Function], Function]:
    """A decorator that leaves the signature as it is. The values of both mappings are keywords, apart by spaces."""
    remedy_for = {name: remedy for remedy, names in remedies.items() for name in names.split()}

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters)
        ours_for = {theirs: ours for theirs, names in synonyms.items() for ours in names.split() if ours in parameters}

        @wraps(function)
        def translated(*arguments: Any, **keywords: Any) -> Any:
            for name in [name for name in keywords if name not in parameters]:
                if ours := ours_for.get(name):
                    if keywords.get(ours) is not None or ours in parameters[: len(arguments)]:
                        raise InputError(f"{name} is vLLM's name for {ours}; give only one of them")
                    keywords[ours] = keywords.pop(name)
                elif name in remedy_for:
                    raise InputError(f"{name} is vLLM's; {remedy_for[name]}. docs/guide/vllm.md maps the others")
            return function(*arguments, **keywords)

        @wraps(function)
        async def translated_coroutine(*arguments: Any, **keywords: Any) -> Any:
            return await translated(*arguments, **keywords)

        @wraps(function)
        async def translated_generator(*arguments: Any, **keywords: Any) -> AsyncGenerator[Any, None]:
            async with aclosing(translated(*arguments, **keywords)) as items:
                async for item in items:
                    yield item

        # Frameworks ask what kind of function it is before they await it or iterate over it.
        if inspect.isasyncgenfunction(function):
            return cast(Function, translated_generator)
        return cast(Function, translated_coroutine if inspect.iscoroutinefunction(function) else translated)

    return decorate


def _pointing(remedies: Mapping[str, str]) -> Callable[[Class], Class]:
    """A class decorator. The attributes stay missing, as `hasattr` expects, but their error has a remedy."""

    def missing(self: object, name: str) -> Any:
        if name in remedies:
            raise AttributeError(f"{name} is vLLM's; {remedies[name]}. docs/guide/vllm.md maps the others")
        return object.__getattribute__(self, name)  # raises the usual error

    def decorate(cls: Class) -> Class:
        cls.__getattr__ = missing  # type: ignore[attr-defined]
        return cls

    return decorate


on_llm = _pointing({"get_tokenizer": "use llm.tokenizer, and llm.render(messages) for apply_chat_template"})

on_result = _pointing(
    {"prompt": "results are in the prompts' order, so zip the two", "num_cached_tokens": "use cached_tokens"}
)

in_llm = _translating(
    {
        "max_model_len": "context",
        "max_num_seqs": "max_batch",
        "tensor_parallel_size": "devices",
        "data_parallel_size": "replicas",
        "enable_prefix_caching": "prefix_cache",
    },
    {
        "use memory=, a size such as '6GiB'": "gpu_memory_utilization kv_cache_memory_bytes",
        "use quantize=, such as 'q4_k_m', or load a GGUF": "quantization",
        "use kv_cache=, which takes 'f16', 'q8', 'q4' or 'q3'": "kv_cache_dtype",
        "use device_layers=, kv_placement= or expert_placement=": "cpu_offload_gb swap_space",
        "use lora=, a dict of the adapters by name": "enable_lora max_loras max_lora_rank max_cpu_loras",
        "use speculate=": "speculative_config speculative_model num_speculative_tokens",
        "use devices=": "pipeline_parallel_size",
        "set seed in SamplingParams": "seed",
        "set HF_HOME": "download_dir",
        "leave it out, since weights keep their stored type unless quantize= is set": "dtype load_format",
        "leave it out, since a model's own code is never run": "trust_remote_code",
        "leave it out, since any LLM can generate, classify and embed": "task runner convert",
        "leave it out, since steps are always compiled, and sized by the memory plan": (
            "enforce_eager compilation_config enable_chunked_prefill max_num_batched_tokens block_size"
        ),
    },
)

in_calls = _translating(
    {
        "sampling_params": "params",
        "messages": "conversations prompt_or_messages",
        "prompt": "prompt_or_messages",
        "chat_template_kwargs": "template_args",
    },
    {
        "give LLM lora={name: adapter}, and choose one with SamplingParams(lora=name)": "lora_request",
        "give LLM progress=": "use_tqdm",
        "give LLM chat_template=": "chat_template",
        "put it into template_args": "add_generation_prompt",
        "pass the lists of ids as the prompts": "prompt_token_ids",
        "use embed's pooling= and dimensions=": "pooling_params",
        "shorten the text yourself, since it is never cut": "truncate_prompt_tokens",
    },
)

in_sampling_params = _translating(
    {},
    {
        "use json_schema=, regex= or choices=": "guided_decoding structured_outputs",
        "ask for n choices with logprobs, and pick one": "best_of use_beam_search",
        "use logit_bias=": "bad_words allowed_token_ids logits_processors",
        "shorten the prompt yourself, since it is never cut": "truncate_prompt_tokens",
        "leave it out; the text has no control tokens and no stop string, and result.tokens has every token": (
            "skip_special_tokens spaces_between_special_tokens include_stop_str_in_output detokenize"
        ),
    },
)
