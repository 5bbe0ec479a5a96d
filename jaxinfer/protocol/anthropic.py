"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from jaxinfer.errors import InputError, UnsupportedError, whole_number
from jaxinfer.protocol.blocks import (
    Block,
    BlockReply,
    Conversation,
    function_tool,
    text_of,
    text_of_part,
    translated_call,
)
from jaxinfer.protocol.calls import Call
from jaxinfer.protocol.fields import Json, objects, required, stated, typed
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.output import Scanner

_FIELDS = {"messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format", "mcp_servers"}
_FIELDS |= {"cache_control", "inference_geo", "speed"}  # these change no answer
_SIGNATURE = "unsigned"  # clients send back only the thinking blocks that have one
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def messages_call(body: Json, defaults: SamplingParams, template_args: Mapping[str, Any] | None = None) -> Call:
    body = stated(body)
    if body.get("mcp_servers"):
        raise UnsupportedError("mcp_servers is not supported; call them in the client, and offer their tools in tools")
    messages, output = _messages(body), stated(typed(body, "output_config", dict, {}))
    thinking = stated(typed(body, "thinking", dict, {}))
    begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    translated = {
        "messages": messages,
        "continue_final_message": begun or None,
        "tools": [_tool(tool, where) for tool, where in objects(body.get("tools", []), "tools")] or None,
        **_tool_choice(typed(body, "tool_choice", dict, {})),
        "response_format": typed(output, "format", dict, None) or typed(body, "output_format", dict, None),
        "reasoning_effort": typed(output, "effort", str, None),
        **_thinking(thinking),
    }
    call = translated_call(body, _FIELDS, translated, defaults, template_args)
    ignored = [f"output_config.{name:.60}" for name in output.keys() - {"format", "effort"}]
    ignored += [f"thinking.{name:.60}" for name in thinking.keys() - {"type", "budget_tokens"}]
    return replace(call, ignored=call.ignored + sorted(ignored))


def _messages(body: Json) -> list[Json]:
    conversation = Conversation()
    for message, where in objects(body.get("messages", []), "messages"):
        if (role := required(message, "role", str, where)) not in ("user", "assistant", "system"):
            raise InputError(f"{where} has the role {role!r:.40}; use user or assistant")
        if message.get("tool_calls"):
            raise InputError(f"{where} has tool_calls; on this route each call is a block of the type tool_use")
        content = message.get("content")
        if isinstance(content, str):
            conversation.add_text(role, content)
        else:
            for block, place in objects(content, f"{where}.content"):
                _add_block(conversation, role, block, place)
    if not conversation.messages:
        raise InputError('messages is required, such as [{"role": "user", "content": "Hi"}]')
    system = text_of(body.get("system", ""), "system")
    return [{"role": "system", "content": system}, *conversation.messages] if system else conversation.messages


def _add_block(conversation: Conversation, role: str, block: Json, where: str) -> None:
    match role, block.get("type"):
        case "assistant", "thinking":
            conversation.add_reasoning(required(block, "thinking", str, where))
        case "assistant", "redacted_thinking":
            pass  # encrypted for another model
        case "assistant", "tool_use":
            call_id, name = required(block, "id", str, where), required(block, "name", str, where)
            conversation.add_call(call_id, name, required(block, "input", dict, where))
        case "user", "tool_result":
            text = text_of(block.get("content") or "", f"{where}.content")
            failed = typed(block, "is_error", bool, False) or block.get("status") == "failed"
            conversation.add_result(required(block, "tool_use_id", str, where), f"Error: {text}" if failed else text)
        case _, "thinking" | "redacted_thinking" | "tool_use" | "tool_result" as kind:
            raise InputError(f"{where} has the type {kind}, which does not belong in a message of the role {role}")
        case _:
            conversation.add_text(role, text_of_part(block, where))


def _tool(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise UnsupportedError(
            f"{where} has the type {tool['type']!r:.40}; only tools with a name and an input_schema are supported"
        )
    required(tool, "input_schema", dict, where)
    return function_tool(tool, "input_schema", where)


def _tool_choice(choice: Json) -> Json:
    if not choice:
        return {}
    chosen: str | Json
    match choice.get("type"):
        case "auto" | "none" as mode:
            chosen = mode
        case "any":
            chosen = "required"
        case "tool":
            chosen = {"type": "function", "function": {"name": required(choice, "name", str, "tool_choice")}}
        case other:
            raise InputError(f"tool_choice's type must be auto, any, tool or none, not {other!r:.40}")
    return {"tool_choice": chosen, "parallel_tool_calls": not typed(choice, "disable_parallel_tool_use", bool, False)}


def _thinking(thinking: Json) -> Json:
    if not thinking:
        return {}
    match thinking.get("type"):
        case "enabled":
            budget = whole_number("thinking.budget_tokens", thinking.get("budget_tokens"), least=0)
            return {"enable_thinking": True, "thinking_budget": budget}
        case "adaptive":
            return {"enable_thinking": True}
        case "disabled":
            return {"enable_thinking": False, "reasoning_effort": None}
        case other:
            raise InputError(f"thinking's type must be enabled, adaptive or disabled, not {other!r:.40}")


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    id_prefix = "msg"

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._final_usage()}
        yield {"type": "message_stop"}

    def failure(self, status: int, message: str) -> Iterator[Json]:
        yield error_body(status, message)

    def _begin(self, block: Block) -> Iterator[Json]:
        if block.index == 0:  # and no sooner, since how much of the prompt is cached shows only when it runs
            yield {"type": "message_start", "message": self._empty_message()}
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _delta(self, block: Block, piece: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}

    def _end(self, block: Block, last: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self) -> Json:
        content = list(map(_content, self.blocks))
        return self._empty_message() | self._ending() | {"content": content, "usage": self._final_usage()}

    def _empty_message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._prompt_usage() | {"output_tokens": 0},
        }

    def _prompt_usage(self) -> Json:
        """Unlike OpenAI's, these three add up to the prompt."""
        cached = self.request.cached
        uncached = len(self.request.prompt) - cached
        return {"input_tokens": uncached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _final_usage(self) -> Json:
        details = {"thinking_tokens": self.reasoning_tokens()}
        return self._prompt_usage() | {"output_tokens": len(self.result.tokens), "output_tokens_details": details}

    def _ending(self) -> Json:
        result, stop = self.result, None
        if result.finish_reason == "length":
            at_limit = len(result.tokens) == self.request.params.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif result.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            stop = self._stop_string()
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_string(self) -> str | None:
        """The one that ended the answer. The text leaves it out, but the tokens spell it."""
        if not self.request.choices[0].output.finish().stopped:
            return None
        scanner = Scanner(self.request.params.stop)
        scanner.feed(b"".join(map(self.tokenizer.token_bytes, self.result.tokens)).decode(errors="replace"))
        return scanner.found or None


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    name = block.call["function"]["name"]
    return {"type": "tool_use", "id": block.call["id"], "name": name, "input": json.loads(block.text or "{}")}
