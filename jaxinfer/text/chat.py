"""Prompts: plain text, or messages through the model's chat template, to token ids."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxinfer.errors import InputError, ModelError, warn_once
from jaxinfer.sources.files import read_json
from jaxinfer.text import messages as forms
from jaxinfer.text.folder_vocabulary import read_template
from jaxinfer.text.reply import TOOL_FORMATS, ReplyFormat, ThinkMarkers, ToolFormat
from jaxinfer.text.sandbox import Refusal, Template, compile_template
from jaxinfer.text.shield import Shield
from jaxinfer.text.tokenizer import Tokenizer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_RESERVED_ARGS = ("messages", "tools", "raise_exception", "strftime_now", "bos_token", "eos_token")
_SWITCHES = ("enable_thinking", "preserve_thinking", "add_generation_prompt")


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    text: str  # for display: encoding it again would turn a message's control-token text into tokens
    reply: ReplyFormat


def raw_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a prompt that its author has formatted, control tokens included. An empty one is a lone BOS."""
    if ids := tokenizer.encode(text, special=True):
        return ids
    start = tokenizer.vocabulary.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if start is None:
        raise InputError(f"the prompt is empty and {tokenizer.name} has no BOS token to start from; give some text")
    return [start]


class ChatTemplate:
    """`template` overrides the model's own: Jinja text, or the path of a file that holds it."""

    def __init__(self, tokenizer: Tokenizer, template: str | os.PathLike[str] | None = None) -> None:
        self.tokenizer = tokenizer
        self.sources = tokenizer.vocabulary.templates if template is None else {"default": _override(template)}

    @property
    def available(self) -> bool:
        return "default" in self.sources

    @property
    def reads_clock(self) -> bool:
        return any("strftime_now" in source for source in self.sources.values())

    def prompt(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """Renders one conversation, ready for the assistant's turn. `template_args["date"]` pins today's date."""
        if not self.available:
            raise InputError(
                f"{self.tokenizer.name} has no chat template; pass tokenizer= (--tokenizer) with a folder or "
                "repository that has one, or send plain text with generate (--raw)"
            )
        tools = forms.normalize_tools(tools)
        template = _compiled(self.sources["tool_use" if tools and "tool_use" in self.sources else "default"])
        arguments = _checked_arguments(template_args, template)
        messages = forms.normalize_messages(messages, template.source)
        form = _tool_format(template, arguments)
        if form is None:
            if tools:
                warn_once(f"the chat template of {self.tokenizer.name} has no tools, so the first message lists them")
            messages = forms.with_tools_as_text(messages, tools)
        elif form.name == "mistral":
            messages = forms.with_short_ids(messages)
        elif tools and form.open not in template.source:
            warn_once("this chat template teaches an unknown form of tool call; calls in that form stay text")

        data = {**arguments, "messages": messages, "tools": tools if tools and form else None}
        hidden, originals = self._shield.hide(data, template.source)
        try:
            text = template.render(self._standard_variables(template, arguments.get("date")) | hidden)
        except Refusal as refusal:
            reason = str(refusal).translate(originals)
            raise InputError(f'the chat template refuses these messages: "{reason}" {_remedy(messages)}') from None

        parts = [p if isinstance(p, int) else p.translate(originals) for p in self.tokenizer.controls.split(text)]
        while len(parts) > 1 and parts[0] == parts[1] == self.tokenizer.bos_id:
            del parts[0]
        if not parts:
            raise InputError("the chat template turned these messages into nothing; check their roles")
        text = text.translate(originals) if originals else text
        reply = self._reply_format(template, text, tools, form or TOOL_FORMATS["json"])
        return ChatPrompt(self.tokenizer.encode_parts(parts, add_bos=None), text, reply)

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self.tokenizer.controls)

    def _standard_variables(self, template: Template, pinned: Any) -> dict[str, Any]:
        vocabulary = self.tokenizer.vocabulary
        ids = {"bos": vocabulary.bos_id, "eos": vocabulary.eos_id, "unk": vocabulary.unk_id, "pad": vocabulary.pad_id}
        variables: dict[str, Any] = {f"{role}_token": vocabulary.tokens[i] for role, i in ids.items() if i is not None}
        now = datetime.datetime.now() if pinned is None else _parse_date(pinned)

        def strftime_now(pattern: str) -> str:
            return now.strftime(pattern)

        if pinned is not None and "strftime_now" not in template.variables:
            variables["date_string"] = now.strftime("%d %b %Y")  # how Llama 3.1's template takes a date
        return variables | {"strftime_now": strftime_now, "add_generation_prompt": True, "documents": None}

    def _reply_format(self, template: Template, text: str, tools: list[Any], form: ToolFormat) -> ReplyFormat:
        tokenizer, ending = self.tokenizer, text.rstrip()
        prefixed = tokenizer.vocabulary.space_prefix != "never"
        reply = ReplyFormat(drops_leading_space=prefixed and ending == text)
        if THINK_CLOSE in template.source or THINK_OPEN in template.source or self._has_token(THINK_CLOSE):
            reply = replace(
                reply,
                think=ThinkMarkers(THINK_OPEN, THINK_CLOSE, self._ids(THINK_OPEN), self._ids(THINK_CLOSE)),
                starts_in_reasoning=ending.endswith(THINK_OPEN),
                may_open_reasoning=not ending.endswith((THINK_OPEN, THINK_CLOSE)),
            )
        if tools:
            form = replace(form, open_ids=self._ids(form.open), close_ids=self._ids(form.close))
            reply = replace(reply, tools=tuple(tool["function"] for tool in tools), tool_format=form)
        return reply

    def _has_token(self, text: str) -> bool:
        return text in self.tokenizer.user_defined.ids or text in self.tokenizer.controls.ids

    def _ids(self, marker: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode_parts(self.tokenizer.controls.split(marker), False, whole=False))


def _override(template: str | os.PathLike[str]) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        source = template.removeprefix("\ufeff")
    elif isinstance(template, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(template)):
        source = _read_override(Path(path))
    else:
        raise InputError(f"the chat template {template!r:.120} is neither Jinja text nor a file")
    return _compiled(source).source


def _compiled(source: str) -> Template:
    template = compile_template(source)
    if "messages" not in template.variables:
        raise InputError(f"{source!r:.60} is not a chat template: it never uses `messages`")
    return template


def _read_override(path: Path) -> str:
    """A Jinja file, or a JSON file such as tokenizer_config.json that holds the template."""
    try:
        source = read_json(path).get("chat_template") if path.suffix.lower() == ".json" else read_template(path)
    except ModelError as error:
        raise InputError(str(error)) from None
    if not isinstance(source, str):
        raise InputError(f"{path} has no chat_template string")
    return source


def _checked_arguments(template_args: Any, template: Template) -> dict[str, Any]:
    if template_args is None:
        return {}
    if not isinstance(template_args, Mapping) or not all(isinstance(key, str) for key in template_args):
        raise InputError('template_args must be a dict with string keys, such as {"enable_thinking": False}')
    arguments = {}
    for key, value in template_args.items():
        if key in _RESERVED_ARGS:
            raise InputError(f"template_args cannot set {key!r}")
        if key in _SWITCHES and not isinstance(value, bool | None):
            raise InputError(f"{key} must be true or false, not {value!r:.40}")
        if value is not None or key not in _SWITCHES:
            arguments[key] = value.isoformat() if isinstance(value, datetime.date) else forms.plain(value)
    if unused := sorted(template_args.keys() - template.variables - {"date"}):
        warn_once(f"this chat template does not use {', '.join(map(repr, unused)):.200}, so setting it has no effect")
    if "tool_call_format" in template.variables and arguments.get("tool_call_format", "xml") not in ("xml", "json"):
        raise InputError(f"tool_call_format must be 'xml' or 'json', not {arguments['tool_call_format']!r:.40}")
    return arguments


def _parse_date(date: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(date)
    except (TypeError, ValueError):
        raise InputError(f"the date in template_args must be written as 2026-01-31, not {date!r:.40}") from None


def _tool_format(template: Template, arguments: dict[str, Any]) -> ToolFormat | None:
    """The form of call that the template teaches; None if it knows nothing of tools."""
    source = template.source
    if "tools" not in template.variables:
        return None
    if "[TOOL_CALLS]" in source:
        return TOOL_FORMATS["mistral"]
    if "<function=" in source and "<tool_call>" in source:
        chosen = arguments.get("tool_call_format") if "tool_call_format" in template.variables else None
        return TOOL_FORMATS[chosen or "xml"]
    if "<tool_call>" not in source and "ipython" in source:
        return TOOL_FORMATS["llama"]
    return TOOL_FORMATS["json"]


def _remedy(messages: list[forms.Message]) -> str:
    roles = [message["role"] for message in messages]
    if any(len(message.get("tool_calls", [])) > 1 for message in messages):
        return "Give each tool call an assistant message of its own, followed by its result."
    if "system" in roles[1:]:
        return "Keep one system message, at the start."
    turns = [role for role in roles if role != "system"]
    if "tool" not in turns and turns != [("user", "assistant")[index % 2] for index in range(len(turns))]:
        return "Start with a user message and join neighbouring messages of the same role."
    if "system" in roles:
        return "This model may have no system role: put that text at the start of the first user message."
    return "Change the messages to suit it, or use another template."
