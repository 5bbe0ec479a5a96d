"""OpenAI's Responses API, without stored state."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from jaxinfer.engine.requests import Request
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.protocol.blocks import Block, BlockReply, Conversation, function_tool, text_of, translated_call
from jaxinfer.protocol.calls import Call
from jaxinfer.protocol.fields import Json, objects, required, stated, typed
from jaxinfer.protocol.replies import error_body
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer

_SEND_EVERYTHING = "this server stores nothing, so send the whole conversation in input, earlier output included"
_NEEDS_STORAGE = {
    "previous_response_id": _SEND_EVERYTHING,
    "conversation": _SEND_EVERYTHING,
    "prompt": "this server stores no prompts, so send instructions and input",
    "background": "this server stores no replies, so wait for this one or stream it",
}
_REPEATED = ("instructions", "tools", "tool_choice", "text", "reasoning", "metadata")
_WITHOUT_EFFECT = ("max_tool_calls", "prompt_cache_retention", "prompt_cache_options")  # the first is for hosted tools
_FIELDS = {"input", "include", *_NEEDS_STORAGE, *_REPEATED, *_WITHOUT_EFFECT}


def responses_call(body: Json, defaults: SamplingParams, template_args: Mapping[str, Any] | None = None) -> Call:
    body = stated(body)
    for name, remedy in _NEEDS_STORAGE.items():
        if body.get(name):
            raise UnsupportedError(f"{name} is not supported; {remedy}")
    if "message.output_text.logprobs" in typed(body, "include", list, []):
        raise UnsupportedError("this route gives no logprobs; /v1/chat/completions does")
    text, reasoning = stated(typed(body, "text", dict, {})), stated(typed(body, "reasoning", dict, {}))
    translated = {
        "messages": _messages(body),
        "tools": [_tool(tool, where) for tool, where in objects(body.get("tools", []), "tools")] or None,
        "tool_choice": body.get("tool_choice"),
        "response_format": typed(text, "format", dict, None),
        "reasoning_effort": typed(reasoning, "effort", str, None),
    }
    call = translated_call(body, _FIELDS, translated, defaults, template_args)
    # `verbosity` is among these and no error, since openai-agents sends it unasked.
    ignored = [f"text.{name:.60}" for name in text.keys() - {"format"}]
    ignored += [f"reasoning.{name:.60}" for name in reasoning.keys() - {"effort", "summary", "generate_summary"}]
    return replace(call, ignored=call.ignored + sorted(ignored), repeated=_repeated(body))


def _messages(body: Json) -> list[Json]:
    if not isinstance(items := body.get("input"), str | list) or items == []:
        raise InputError('input is required: text, or a list such as [{"role": "user", "content": "Hi"}]')
    conversation = Conversation()
    if instructions := typed(body, "instructions", str, ""):
        conversation.add_text("system", instructions)
    for item, where in objects([{"role": "user", "content": items}] if isinstance(items, str) else items, "input"):
        _add_item(conversation, item, where)
    return conversation.messages


def _add_item(conversation: Conversation, item: Json, where: str) -> None:
    match item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and item else "message"):
        case "message":
            if (role := required(item, "role", str, where)) not in ("system", "developer", "user", "assistant"):
                raise InputError(f"{where} has the role {role!r:.40}; use system, developer, user or assistant")
            if item.get("tool_calls"):
                raise InputError(
                    f"{where} has tool_calls; on this route each call is an item of the type function_call"
                )
            conversation.add_text(role, text_of(item.get("content"), f"{where}.content"))
        case "reasoning":
            field = "content" if item.get("content") else "summary"  # some clients keep only a summary
            conversation.add_reasoning(text_of(item.get(field) or "", f"{where}.{field}"))
        case "function_call":
            conversation.add_call(*(required(item, name, str, where) for name in ("call_id", "name", "arguments")))
        case "function_call_output":
            output = text_of(item.get("output"), f"{where}.output")
            conversation.add_result(required(item, "call_id", str, where), output)
        case "item_reference":
            raise UnsupportedError(
                f"{where} refers to a stored item; {_SEND_EVERYTHING} (in some clients, store: false)"
            )
        case other:
            raise UnsupportedError(
                f"{where} has the type {other!r:.40}; use message, reasoning, function_call or function_call_output"
            )


def _tool(tool: Json, where: str) -> Json:
    if tool.get("type") != "function":
        raise UnsupportedError(f"{where} has the type {tool.get('type')!r:.40}; only function tools are supported")
    return function_tool(tool, "parameters", where)


def _repeated(body: Json) -> Json:
    repeated = {name: body[name] for name in _REPEATED if name in body}
    for name, value in repeated.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise InputError(f"{name} holds NaN or infinity, which JSON does not have") from None
    return repeated


_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlockReply):
    id_prefix = "resp"

    def __init__(self, call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(call, requests, model, tokenizer)
        self._numbers = count()
        self._output: list[Json] = []  # the items that have ended

    def opening(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def closing(self) -> Iterator[Json]:
        yield self._event(f"response.{self._status}", response=self._finished())

    def failure(self, status: int, message: str) -> Iterator[Json]:
        """Some clients look for the first event and some for the second. OpenAI's raises if it finds `error`."""
        error = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
        yield self._event("error", **error, param=None, **error_body(status, message))
        yield self._event("response.failed", response=self._response("failed") | {"error": error})

    def _begin(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block, "in_progress") | ({} if block.call else {"content": []})
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._event_in(block, "response.content_part.added", part=_part(block))

    def _delta(self, block: Block, piece: str) -> Json:
        return self._event_in(block, f"response.{_EVENT_NAMES[block.kind]}.delta", delta=piece, **_no_logprobs(block))

    def _end(self, block: Block, last: bool) -> Iterator[Json]:
        done = f"response.{_EVENT_NAMES[block.kind]}.done"
        if block.call:
            yield self._event_in(block, done, name=block.call["function"]["name"], arguments=block.text)
        else:
            yield self._event_in(block, done, text=block.text, **_no_logprobs(block))
            yield self._event_in(block, "response.content_part.done", part=_part(block))
        self._output.append(self._item(block, self._status if last and not block.call else "completed"))
        yield self._event("response.output_item.done", output_index=block.index, item=self._output[-1])

    def _finished(self) -> Json:
        prompt, written = len(self.result.prompt_tokens), len(self.result.tokens)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens()},
            "total_tokens": prompt + written,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response(self._status) | {"usage": usage, "incomplete_details": details}

    @property
    def _status(self) -> str:
        return "incomplete" if self.result.finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        params = self.request.params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(("usage", "error", "incomplete_details", "previous_response_id", *_REPEATED)),
            "tools": [],
            "tool_choice": "auto",
            "text": {"format": {"type": "text"}},
            **self.call.repeated,
            "parallel_tool_calls": self.call.parallel_tool_calls,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": False,
        }

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        name = block.call["function"]["name"]
        return item | {"type": "function_call", "call_id": block.call["id"], "name": name, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _event_in(self, block: Block, kind: str, **fields: Any) -> Json:
        part = {} if block.call else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **part, **fields)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _no_logprobs(block: Block) -> Json:
    """The events of text must have the field."""
    return {"logprobs": []} if block.kind == "text" else {}
