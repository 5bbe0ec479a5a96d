"""Reads OpenAI's chat and completion requests into a `Call`, which the other APIs are translated to as well."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.engine.requests import Prompts, Request
from jaxinfer.errors import InputError
from jaxinfer.protocol.fields import Json, stated, typed, unknown_fields
from jaxinfer.protocol.other_engines import SYNONYMS, UNSUPPORTED, refuse_unsupported
from jaxinfer.sampling_params import FIELD_NAMES, OTHER_ENGINES_NAMES, SamplingParams, narrow_tools

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_SHARED = {"model", "stream", "stream_options", "response_format"}
_CHAT = {"messages", "tools", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs", "reasoning_effort"}
_TEMPLATE_SWITCHES = {"enable_thinking", "continue_final_message", "add_generation_prompt"}
_CHAT |= _TEMPLATE_SWITCHES
_COMPLETION = {"prompt", "echo"}
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "cache_prompt"}


@dataclass(frozen=True)
class Call:
    """A checked request. `prompts` holds one conversation, or one or more texts or lists of token ids."""

    is_chat: bool
    prompts: list[Any]
    params: SamplingParams
    stream: bool
    stream_usage: bool
    ignored: list[str]  # fields that are not known, for the caller to report
    tools: Any = None
    parallel_tool_calls: bool = True
    template_args: dict[str, Any] = field(default_factory=dict)
    echo: bool = False
    prompt_only: bool = False  # max_tokens is 0
    repeated: Json = field(default_factory=dict)  # the request's fields that its reply repeats

    def requests(self, prompts: Prompts) -> list[Request]:
        if self.is_chat:
            return [prompts.chat(self.prompts[0], self.params, self.tools, self.template_args, stream=self.stream)]
        return [prompts.completion(prompt, self.params, stream=self.stream) for prompt in self.prompts]

    def chat_ids(self, prompts: Prompts) -> list[int]:
        """The prompt that `requests` would run, however long it is."""
        tools = None if self.params.tool_choice == "none" else self.tools
        return prompts.render(self.prompts[0], tools, self.template_args).ids


def chat_call(body: dict[str, Any], defaults: SamplingParams, template_args: Mapping[str, Any] | None = None) -> Call:
    body = stated(body)
    if "messages" not in body:
        raise InputError('messages is required, such as [{"role": "user", "content": "Hi"}]')
    tools, body["tool_choice"] = narrow_tools(body.get("tools"), body.get("tool_choice"))
    values = _sampling_values(body)
    if "response_format" in body and body["tool_choice"] not in (None, "auto", "none"):
        values.pop("json_schema", None)  # the format is for content, and a forced call has none
        values["strict_schema"] = body.get("strict_schema")
    if typed(body, "logprobs", bool, False):
        values["logprobs"] = body.get("top_logprobs", 0)
    elif body.get("top_logprobs"):
        raise InputError("top_logprobs needs logprobs to be true")
    else:
        values.pop("logprobs", None)
    template_args = dict(template_args or {})
    if effort := typed(body, "reasoning_effort", str, "").strip().lower():
        template_args.pop("reasoning_effort", None)
        template_args |= {"enable_thinking": effort != "none"} | (
            {} if effort == "none" else {"reasoning_effort": effort}
        )
    template_args |= {name: typed(body, name, bool, None) for name in _TEMPLATE_SWITCHES if name in body}
    return replace(
        _call(True, [body["messages"]], body, SamplingParams.from_dict(values, defaults)),
        tools=tools,
        parallel_tool_calls=typed(body, "parallel_tool_calls", bool, True),
        template_args=template_args | typed(body, "chat_template_kwargs", dict, {}),
    )


def completion_call(body: dict[str, Any], defaults: SamplingParams) -> Call:
    body = stated(body)
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise InputError("prompt is required: text, a list of token ids, or a list of either")
    prompts = prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    values = {"max_tokens": defaults.max_tokens or COMPLETION_TOKENS, **_sampling_values(body)}
    if isinstance(values.get("logprobs"), bool):
        values["logprobs"] = 0 if values["logprobs"] else None
    prompt_only, echo = values["max_tokens"] == 0, typed(body, "echo", bool, False)
    params = SamplingParams.from_dict(values | ({"max_tokens": 1} if prompt_only else {}), defaults)
    params = replace(params, prompt_logprobs=params.logprobs if echo else None)
    return replace(_call(False, prompts, body, params), echo=echo, prompt_only=prompt_only)


def _call(is_chat: bool, prompts: list[Any], body: dict[str, Any], params: SamplingParams) -> Call:
    ignored = _unknown_fields(body, _CHAT if is_chat else _COMPLETION)
    stream_usage = typed(typed(body, "stream_options", dict, {}), "include_usage", bool, False)
    return Call(is_chat, prompts, params, typed(body, "stream", bool, False), stream_usage, ignored)


def _sampling_values(body: dict[str, Any]) -> dict[str, Any]:
    """The fields of SamplingParams, under their own names."""
    values = {name: value for name, value in body.items() if name in FIELD_NAMES and name not in UNSUPPORTED}
    for theirs, ours in SYNONYMS.items():
        if theirs in body:
            values[ours] = _combined(ours, values[ours], theirs, body[theirs]) if ours in values else body[theirs]
    for name in ("seed", "max_tokens", "thinking_budget"):  # llama.cpp's clients send -1 for "unset"
        if values.get(name) == -1:
            del values[name]
    return values | _answer_format(typed(body, "response_format", dict, {"type": "text"}))


def _combined(ours: str, value: Any, theirs: str, other: Any) -> Any:
    """One setting under two names. Clients that serve many engines send several, some of them unset."""
    if other == value or other in (-1, "", []):
        return value
    if value in (-1, "", []) or theirs in OTHER_ENGINES_NAMES:  # as max_completion_tokens replaces max_tokens
        return other
    raise InputError(f"{theirs} is another name for {ours}, and the request gives two values; remove one")


def _unknown_fields(body: dict[str, Any], own_fields: set[str]) -> list[str]:
    """Those that can be ignored. A refused or misspelt one raises."""
    known = {*FIELD_NAMES, *SYNONYMS, *_SHARED, *own_fields, *_BOOKKEEPING} - UNSUPPORTED.keys()
    # At these values, they ask for what happens anyway.
    implied = {"best_of": body.get("n", 1), "add_special_tokens": own_fields is _COMPLETION}
    unknown = []
    for name in sorted(body.keys() - known):
        if name in UNSUPPORTED:
            if body[name] != implied.get(name):
                refuse_unsupported(name, body[name])
        elif name in _CHAT | _COMPLETION:
            if body[name]:
                raise InputError(f"{name} belongs to /v1/{'chat/' if name in _CHAT else ''}completions")
        else:
            unknown += unknown_fields([name], known)
    return unknown


def _answer_format(form: dict[str, Any]) -> dict[str, Any]:
    if form.get("type") == "text":
        return {}
    if form.get("type") == "json_object":
        return {"json_schema": typed(form, "schema", dict, {"type": "object"})}
    if form.get("type") != "json_schema":
        raise InputError(
            f"response_format's type must be text, json_object or json_schema, not {form.get('type')!r:.40}"
        )
    if (schema := typed(typed(form, "json_schema", dict, form), "schema", dict, None)) is None:
        raise InputError('response_format needs {"type": "json_schema", "json_schema": {"schema": {...}}}')
    strict = typed(typed(form, "json_schema", dict, form), "strict", bool, False)
    return {"json_schema": schema} | ({"strict_schema": True} if strict else {})
