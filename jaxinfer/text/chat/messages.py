"""OpenAI's messages and tools: checked, and brought into one form."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from jaxinfer.errors import InputError, warn_once
from jaxinfer.sources.files import MAX_JSON_DEPTH
from jaxinfer.text.reply.tool_calls import dumps, read_json

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
UNREADABLE = "invalid_json"
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_MEDIA: tuple[str, ...] = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio")
_MEDIA += ("video", "video_url", "input_video", "file", "input_file")
_MEDIA_FIELDS = ("images", "audio")  # of a message: Ollama's and OpenAI's
_TEXT_ONLY = "jaxinfer takes text only, also for a multimodal model"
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
    if media := [key for key in _MEDIA_FIELDS if message.get(key)]:
        raise InputError(f"{where} has {media[0]!r}; {_TEXT_ONLY}")
    # Templates test for the presence of a key, and clients send null or [] for what is absent.
    kept = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    content = message.get("content")
    if role == "assistant" and isinstance(content, list) and (thoughts := list(filter(_is_thinking, content))):
        kept.setdefault("reasoning_content", "\n".join(_text(part["thinking"], role, where) for part in thoughts))
        content = [part for part in content if not _is_thinking(part)]
    kept |= {"role": role, "content": _text(content, role, where)}
    for key in "reasoning", "thinking":
        if isinstance(kept.get(key), str):
            kept.setdefault("reasoning_content", kept[key])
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
    if kinds := [kind for part in parts if (kind := _kind(part, role)) in _MEDIA]:
        raise InputError(f"{where} has content of the type {kinds[0]!r}; {_TEXT_ONLY}")
    texts = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) and "type" in part else part for part in parts
    ]
    if all(isinstance(text, str) for text in texts) and (role != "tool" or all(isinstance(p, dict) for p in parts)):
        return "\n".join(texts)  # type: ignore[arg-type]
    if role == "tool":
        return dumps(content)
    raise InputError(f'the content of {where} must be a string or a list of {{"type": "text", "text": ...}} parts')


def _kind(part: Any, role: str) -> Any:
    """Qwen's examples leave out the type, as in {"image": PATH}. In a tool's result, such an object is data."""
    if not isinstance(part, dict):
        return None
    return part.get("type", None if role == "tool" else next(iter(part), None))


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
