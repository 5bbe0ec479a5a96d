"""OpenAI's messages and tools: checked, and written in the forms that chat templates expect."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations, pairwise, takewhile
from typing import Any

from jaxinfer.errors import InputError, warn_once
from jaxinfer.sources.files import MAX_JSON_DEPTH
from jaxinfer.text.reply.tool_calls import call_id, read_json

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
UNREADABLE = "invalid_json"
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_MEDIA = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file")
_TOOL_NAME = re.compile(r'[^\s<>"\\]{1,128}')


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists and scalars alone. The `openai` client's message objects are accepted."""
    if depth > MAX_JSON_DEPTH:
        raise InputError(f"messages, tools and template_args may nest at most {MAX_JSON_DEPTH} levels deep")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return plain(value.model_dump(exclude_none=True), depth + 1)
    raise InputError(f"messages, tools and template_args hold JSON values only, not {type(value).__name__}")


def normalize_messages(messages: Any, template: str) -> list[Message]:
    """Roles beyond OpenAI's are allowed if the `template` source names them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('a conversation is a non-empty list such as [{"role": "user", "content": "Hi"}]')
    checked = [_message(message, f"messages[{index}]", template) for index, message in enumerate(plain(messages))]
    # Many templates take one system message, and some drop the others without a word.
    leading = list(takewhile(lambda message: message["role"] == "system", checked))
    if len(leading) > 1:
        checked[: len(leading)] = [leading[0] | {"content": "\n\n".join(m["content"] for m in leading if m["content"])}]
    return checked


def normalize_tools(tools: Any) -> list[dict[str, Any]]:
    """Each tool as {"type": "function", "function": {...}}; a bare function is wrapped."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list, not {type(tools).__name__}")
    normalized, names = [], set()
    for index, tool in enumerate(plain(tools or [])):
        if isinstance(tool, dict) and "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise InputError(f'tools[{index}] must be {{"type": "function", "function": {{"name": ..., ...}}}}')
        if not _TOOL_NAME.fullmatch(name) or name in names:
            raise InputError(f"tools[{index}] needs a name of its own, without spaces, quotes or <>, not {name!r:.140}")
        if not isinstance(function.get("parameters") or {}, dict):
            raise InputError(f"the parameters of the tool {name!r} must be a JSON schema, given as an object")
        names.add(name)
        normalized.append(tool)
    return normalized


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Rewrites other services' call ids in the form that Mistral's templates demand."""

    def short(given: Any) -> str:
        return given if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given) else call_id(str(given))

    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = short(call.get("id"))
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))
    return messages


def with_thinking_parts(messages: list[Message]) -> list[Message]:
    """Mistral's templates read earlier reasoning from a part of the content."""

    def parts(message: Message) -> list[dict[str, str]]:
        return [
            {"type": "thinking", "thinking": message["reasoning_content"]},
            {"type": "text", "text": message["content"]},
        ]

    return [
        m | {"content": parts(m)} if m["role"] == "assistant" and m.get("reasoning_content") else m for m in messages
    ]


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Writes tools, calls and results into ordinary messages, for a template that knows none of them."""
    written: list[Message] = []
    for previous, message in zip([{"role": ""}, *messages], messages, strict=False):
        blocks = [message["content"]] if message["content"] else []
        blocks += [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        role, content = message["role"], "\n".join(blocks)
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if role == "user" and previous["role"] == "tool":
            content = f"{written.pop()['content']}\n{content}"
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(others | {"role": role, "content": content})
    if tools:
        written[0]["content"] = (
            "You can call these functions:\n"
            + "\n".join(_dumps(tool["function"]) for tool in tools)
            + '\n\nTo call one, answer in this form:\n<tool_call>\n{"name": "NAME", "arguments": {"KEY": VALUE}}\n'
            + f"</tool_call>\n\n{written[0]['content']}"
        )
    return written


def _message(message: Any, where: str, template: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f'{where} must be an object with a role, such as {{"role": "user", "content": "Hi"}}')
    role = message["role"].strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in ROLES and not (
        role.isidentifier() and re.search(rf"""role['"\]]*\s*==\s*['"]{role}['"]""", template)
    ):
        raise InputError(f"{where} has the role {message['role']!r:.40}; use one of {', '.join(ROLES)}")
    if "content" not in message and role != "assistant":
        raise InputError(f"{where} has no content; its keys are {', '.join(map(str, message)):.120}")
    # Templates test for the presence of a key, and clients send null or [] for what is absent.
    kept = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    content = message.get("content")
    if role == "assistant" and isinstance(content, list) and (thoughts := list(filter(_is_thinking, content))):
        kept.setdefault("reasoning_content", "\n".join(_text(part["thinking"], role, where) for part in thoughts))
        content = [part for part in content if not _is_thinking(part)]
    kept |= {"role": role, "content": _text(content, role, where)}
    if isinstance(kept.get("reasoning"), str):
        kept.setdefault("reasoning_content", kept["reasoning"])
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list):
            raise InputError(f"{where}.tool_calls must be a list")
        kept["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return kept


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and "thinking" in part


def _text(content: Any, role: str, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) and "type" in part else part for part in parts
    ]
    if all(isinstance(text, str) for text in texts) and (role != "tool" or all(isinstance(p, dict) for p in parts)):
        return "\n".join(texts)  # type: ignore[arg-type]
    kinds = [part["type"] for part in parts if isinstance(part, dict) and part.get("type") in _MEDIA]
    if kinds:
        raise InputError(f"{where} has content of the type {kinds[0]!r}; jaxinfer takes text only")
    if role == "tool":
        return _dumps(content)
    raise InputError(f'the content of {where} must be a string or a list of {{"type": "text", "text": ...}} parts')


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f'{where} must be {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _written_arguments(arguments)
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of {where} must be a JSON object")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _written_arguments(text: str) -> dict[str, Any]:
    """A model wrote these, and may have been cut off. Templates need an object, so other text is put into one."""
    with suppress(ValueError):
        arguments, _ = read_json(text.strip() or "{}", 0, whole=True)
        if isinstance(arguments, dict | None):
            return arguments or {}
    warn_once(f'a call in the history has arguments that are no JSON object; the model sees {{"{UNREADABLE}": TEXT}}')
    return {UNREADABLE: text}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def rewritings(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation in other forms, least changed first, for templates that refuse their own model's replies."""
    repairs = (_one_call_a_turn, _with_answers_to_calls, _without_empty_turns, _with_reasoning, _arguments_as_text)
    seen = [messages]
    for count in range(1, len(repairs) + 1):
        for chosen in combinations(repairs, count):
            rewritten = messages
            for repair in chosen:
                rewritten = repair(rewritten)
            if rewritten not in seen:
                seen.append(rewritten)
                yield rewritten


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's templates take one call in a message. Each is followed by its result: by id, or else in order."""
    rewritten: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            rewritten.append(message)
            continue
        following = (messages[index] for index in range(at, len(messages)))
        results = list(takewhile(lambda result: result["role"] == "tool", following))
        at += len(results)
        place_of_id = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        if len(place_of_id) < len(calls):
            place_of_id = {}
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        for place, result in enumerate(results):
            turns[place_of_id.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        rewritten += [part for turn in turns for part in turn]
    return rewritten


def _with_answers_to_calls(messages: list[Message]) -> list[Message]:
    """Mistral's templates want an answer between a call, or its result, and the user's next message."""
    rewritten = messages[:1]
    for previous, message in pairwise(messages):
        if message["role"] == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            rewritten.append({"role": "assistant", "content": ""})
        rewritten.append(message)
    return rewritten


def _without_empty_turns(messages: list[Message]) -> list[Message]:
    """A reply is empty if it was cut off while reasoning, or if the model ended its turn at once."""
    return [
        message | {"content": " "}
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        else message
        for message in messages
    ]


def _with_reasoning(messages: list[Message]) -> list[Message]:
    """Some templates insist on the field, which a reply without reasoning lacks."""
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    """Some templates were written for OpenAI's form, in which the arguments are JSON text."""

    def as_text(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
