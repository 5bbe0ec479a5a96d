"""Prompts: plain text, or messages through the model's chat template, to token ids."""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from jaxinfer.errors import InputError, ModelError, warn_once
from jaxinfer.sources.files import read_json
from jaxinfer.text.chat import harmony, history
from jaxinfer.text.chat import messages as forms
from jaxinfer.text.chat.sandbox import Failure, Refusal, Template, compile_template
from jaxinfer.text.chat.shield import Shield
from jaxinfer.text.reply.markup import (
    CHANNEL,
    DEFAULT_MARKUP,
    FINAL,
    HARMONY,
    MARKUPS,
    MESSAGE,
    THINK,
    Markup,
    ReplyFormat,
    ThinkFormat,
    ToolFormat,
    find_markup,
)
from jaxinfer.text.tokenizer import AddedTokens, Tokenizer
from jaxinfer.text.tokenizer.folder_vocabulary import read_template
from jaxinfer.text.tokenizer.vocabulary import HARMONY_MARKERS

CONTINUE = "continue_final_message"
_THINKING_IS_OFF = f"{CONTINUE} cannot go on with reasoning while thinking is off; set enable_thinking to true"
_CONTINUE_FLAGS = ("prefix", "partial")  # on the last message: how Mistral's, DeepSeek's and Moonshot's clients ask
_RESERVED_ARGS = ("messages", "tools", "raise_exception", "strftime_now", "bos_token", "eos_token")
_SWITCHES = ("enable_thinking", "preserve_thinking", "add_generation_prompt", CONTINUE)
_THINKING_SETTINGS = {"enable_thinking", "reasoning_effort"}
# Appended to a message that is to be continued. The space shows whether the template trims the message.
_CUT_HERE = "JAXINFER_CONTINUES_HERE "
_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile("<[|\uff5c].+[|\uff5c]>")  # DeepSeek's bars are full-width
# Earlier replies hold these as text, and templates look for them there.
_REPLY_MARKUP = {marker for each in MARKUPS.values() for marker in each.think.markers} | {*DEFAULT_MARKUP.calls.markers}


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    text: str  # for display: encoding it again would turn a message's control-token text into tokens
    reply: ReplyFormat
    open_parts: tuple[str | int, ...] = ()  # where it ends within a begun reply: its control tokens and texts


def raw_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a prompt that its author has formatted, control tokens included. An empty one is a lone BOS."""
    if ids := tokenizer.encode(text, special=True):
        return ids
    start = tokenizer.vocabulary.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if start is None:
        raise InputError(f"the prompt is empty and {tokenizer.name} has no BOS token to start from; give some text")
    return [start]


def continuing(template_args: Any, switch: bool) -> Any:
    """`template_args` with the switch for `continue_final_message`. Faults in either are left for `prompt` to name."""
    if switch is False or not isinstance(template_args, Mapping | None):
        return template_args
    return {**(template_args or {}), CONTINUE: switch}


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
        *,
        skip_reasoning: bool = False,
    ) -> ChatPrompt:
        """Renders one conversation, ready for the assistant's turn.

        Two `template_args` are ours: "date" pins today's date, and "continue_final_message" leaves the last turn open.
        With `skip_reasoning` the answer comes next: thinking is switched off, or its block is closed.
        """
        if not self.available:
            raise InputError(
                f"{self.tokenizer.name} has no chat template; pass tokenizer= (--tokenizer) with a folder or "
                "repository that has one, or send plain text with generate (--raw)"
            )
        tools = forms.normalize_tools(tools)
        template = _compiled(self.sources["tool_use" if tools and "tool_use" in self.sources else "default"])
        arguments = self._arguments(template_args, template, skip_reasoning)
        switch = _thinking_switch(template)
        if skip_reasoning and switch:
            arguments.setdefault(switch, False)
        messages = forms.normalize_messages(messages, template.source)
        markup = _markup(template, arguments, has_tools=bool(tools))
        if markup is HARMONY:
            self._check_harmony(template, has_tools=bool(tools))
            arguments = harmony.with_effort(arguments)
        form, think = markup.calls if "tools" in template.variables else None, self._think_format(template, markup)
        answer, reasoning = "", ""
        if arguments.get(CONTINUE) or any(messages[-1].get(flag) is True for flag in _CONTINUE_FLAGS):
            answer, reasoning = _begun_reply(messages, think)
            messages = [*messages[:-1], messages[-1] | {"content": answer + _CUT_HERE}] if answer else messages[:-1]
            arguments["add_generation_prompt"] = not answer
        continues = bool(answer or reasoning)  # an empty message is the start of an ordinary turn
        trailing_space = answer[len(answer.rstrip()) :]
        if form is None:
            if tools:
                warn_once(f"the chat template of {self.tokenizer.name} has no tools, so the first message lists them")
            messages = history.with_tools_as_text(messages, tools)

        data = {**arguments, "messages": messages, "tools": tools if tools and form else None}
        if markup is HARMONY:
            data |= {"messages": harmony.readable_messages(messages), "tools": harmony.readable_tools(tools) or None}
        (hidden, hidden_reasoning), originals = self._shield.hide([data, reasoning], template.source)
        try:
            variables = self._standard_variables(template, arguments.get("date")) | hidden
            text = _render_at_any_effort(template, variables, form, think)
        except Refusal as refusal:
            reason = str(refusal).translate(originals)
            raise InputError(f'the chat template refuses these messages: "{reason}" {_remedy(messages)}') from None
        if markup is MARKUPS["gemma4"]:
            text = history.with_model_turns(text, hidden.get("add_generation_prompt", True))
        if markup is not HARMONY and history.loses_instructions(hidden["messages"], text):
            warn_once(f"the chat template of {self.tokenizer.name} leaves out system messages after the first message")
        opening = ""
        if markup is HARMONY:
            harmony.refuse_lost_instructions(hidden["messages"], text)
            thinks = {"enable_thinking": False} if skip_reasoning else {}
            text, answer, opening = _harmony_ending(text, answer, hidden_reasoning, hidden | thinks)
        elif answer:
            text, answer = _left_open(text, answer, think)
        elif think and reasoning:
            text = _with_open_reasoning(text, think) + hidden_reasoning
            text += think.after_open + think.close + 2 * think.after_open + think.answer_open if skip_reasoning else ""
        elif think and skip_reasoning:
            text = _with_closed_reasoning(text, think, _would_reason(template, variables, think))

        controls, added = self._added_tokens
        parts = [p if isinstance(p, int) else p.translate(originals) for p in controls.split(text)]
        while len(parts) > 1 and parts[0] == parts[1] == self.tokenizer.bos_id:
            del parts[0]
        if not parts:
            raise InputError("the chat template turned these messages into nothing; check their roles")
        text = text.translate(originals) if originals else text
        if markup is HARMONY:
            reply = ReplyFormat(think, continues_reasoning=bool(reasoning), begun=answer, harmony_opening=opening)
        elif continues:
            reply = ReplyFormat(
                think, starts_in_reasoning=bool(reasoning), continues_reasoning=bool(reasoning), begun=answer
            )
        else:
            reply = self._new_reply(text, think)
        if tools:
            functions = tuple(tool["function"] for tool in tools)
            reply = replace(reply, tools=functions, tool_format=form or DEFAULT_MARKUP.calls)
        ids = self.tokenizer.encode_parts(parts, add_bos=None, added=added)
        if not (answer or (reasoning and not skip_reasoning)):
            return ChatPrompt(ids, text, reply)
        # A template may trim the space that parts the begun reply from its next word.
        trimmed = [trailing_space] if trailing_space and answer == answer.rstrip() else []
        return ChatPrompt(ids, text, reply, tuple(_glued(parts, trimmed)))

    def check_arguments(self, template_args: Any, *, skip_reasoning: bool = False) -> None:
        """Raises what `prompt` would raise for these `template_args` with any messages."""
        if template_args is not None and self.available:
            template = _compiled(self.sources["default"])
            self._standard_variables(template, self._arguments(template_args, template, skip_reasoning).get("date"))

    def answer_ids(self, text: str, chat: ChatPrompt, *, special: bool = False, ends_turn: bool = False) -> list[int]:
        """`text` as the model would write it after the prompt. With `special`, it may hold control tokens."""
        controls, added = self._added_tokens
        if chat.reply.drops_leading_space and text[:1].strip() and not controls.pattern.match(text):
            text = " " + text
        parts = self._answer_parts(text, chat, special, ends_turn)
        return self.tokenizer.encode_parts(parts, False, whole=False, added=added)

    def joined_ids(self, text: str, chat: ChatPrompt, *, special: bool = False, ends_turn: bool = False) -> list[int]:
        """A prompt that has `open_parts` and `text` as one, so that a token may span both."""
        parts = _glued(chat.open_parts, self._answer_parts(text, chat, special, ends_turn))
        return self.tokenizer.encode_parts(parts, add_bos=None, added=self._added_tokens[1])

    def _answer_parts(self, text: str, chat: ChatPrompt, special: bool, ends_turn: bool) -> list[str | int]:
        controls, think = self._added_tokens[0], chat.reply.think
        parts: list[str | int] = controls.split(text) if special else [text]
        if not ends_turn:
            return parts
        if (
            think
            and think.answer_open
            and (chat.text.endswith(think.answer_open) or think.answer_open in chat.reply.begun)
        ):
            parts = _glued(parts, controls.split(think.answer_close))
        return [*parts, self.turn_end]

    @cached_property
    def turn_end(self) -> int:
        """The token with which the template ends the assistant's turn; failing that, the model's EOS."""
        marker = _CUT_HERE.strip()
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": marker}]
        with suppress(InputError):
            _, found, after = self.prompt(turns, None, {"add_generation_prompt": False}).text.rpartition(marker)
            for token in self.tokenizer.marker_ids(after) if found else ():
                if token in self.tokenizer.eos_ids:
                    return token
        if (eos_id := self.tokenizer.vocabulary.eos_id) is None:
            raise InputError(f"{self.tokenizer.name} has no token that ends a turn; pass text in place of messages")
        return eos_id

    def _arguments(self, template_args: Any, template: Template, skip_reasoning: bool) -> dict[str, Any]:
        think = self._think_format(template, find_markup(template.source) or DEFAULT_MARKUP)
        return _checked_arguments(template_args, template, reads_switch=skip_reasoning and think is not None)

    def _check_harmony(self, template: Template, has_tools: bool) -> None:
        if not self.tokenizer.controls.ids.keys() >= HARMONY_MARKERS:
            raise InputError(
                f"this chat template writes the harmony form, and {self.tokenizer.name} lacks its control tokens; "
                "use the model's own template and tokenizer"
            )
        if has_tools and "tools" not in template.variables:
            raise InputError("this harmony chat template has no tools; use gpt-oss's own (chat_template=)")

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self._added_tokens[0])

    @cached_property
    def _added_tokens(self) -> tuple[AddedTokens, AddedTokens]:
        """The tokens that only the template may write, and those that match in any text."""
        vocabulary, user_defined = self.tokenizer.vocabulary, self.tokenizer.user_defined.ids
        markers = {spelling: user_defined[spelling] for spelling in self._unflagged_markers()}
        others = {spelling: token for spelling, token in user_defined.items() if spelling not in markers}
        return AddedTokens(vocabulary, self.tokenizer.controls.ids | markers), AddedTokens(vocabulary, others)

    def _unflagged_markers(self) -> set[str]:
        """The template's turn markers that the tokenizer's files do not call special, as in DeepSeek-R1-Distill.

        They are the tags that it writes around plain messages, and any others in it that are spelt like `<|...|>`.
        """
        find = self.tokenizer.user_defined.pattern.findall
        markers: set[str] = set()
        for template in map(_compiled, self.sources.values()):
            markers.update(filter(_BARRED_TAG.fullmatch, find(template.source)))
            variables = self._standard_variables(template, None) | {"tools": None}
            for roles in ("user", "assistant", "user"), ("system", "user"):
                with suppress(InputError):  # not every template has a system role
                    text = template.render(variables | {"messages": [{"role": r, "content": "a"} for r in roles]})
                    markers.update(filter(_TAG.fullmatch, find(text)))
        return markers - _REPLY_MARKUP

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

    def _think_format(self, template: Template, markup: Markup) -> ThinkFormat | None:
        if markup is HARMONY:
            return markup.think
        for think in markup.think, THINK:
            if think.open in template.source or think.close in template.source:
                return think
        # A vocabulary with [THINK] says nothing: Mistral's models that do not reason have it too.
        return THINK if self._has_token(THINK.close) else None

    def _new_reply(self, prompt: str, think: ThinkFormat | None) -> ReplyFormat:
        ending = prompt.rstrip()
        return ReplyFormat(
            think,
            starts_in_reasoning=think is not None and ending.endswith(think.open),
            may_open_reasoning=think is not None and not ending.endswith((think.open, think.close)),
            drops_leading_space=self.tokenizer.vocabulary.space_prefix != "never" and ending == prompt,
        )

    def _has_token(self, text: str) -> bool:
        return text in self.tokenizer.user_defined.ids or text in self.tokenizer.controls.ids


def _markup(template: Template, arguments: dict[str, Any], has_tools: bool) -> Markup:
    markup = find_markup(template.source)
    if markup is MARKUPS["xml"] and "tool_call_format" in template.variables:  # Nanbeige knows both
        return MARKUPS[arguments.get("tool_call_format", "xml")]
    if markup is None and has_tools and "tools" in template.variables:
        warn_once("this chat template teaches an unknown form of tool call; calls in that form stay text")
    return markup or DEFAULT_MARKUP


def _render_at_any_effort(
    template: Template, variables: dict[str, Any], form: ToolFormat | None, think: ThinkFormat | None
) -> str:
    """Clients switch thinking on with OpenAI's efforts, and Qwen3.8's template refuses some of those."""
    try:
        return _render(template, variables, form, think)
    except Refusal:
        if not variables.keys() >= _THINKING_SETTINGS:
            raise
    text = _render(template, {key: value for key, value in variables.items() if key != "reasoning_effort"}, form, think)
    warn_once(
        f"this chat template refuses the reasoning_effort {variables['reasoning_effort']!r:.40}, so its default applies"
    )
    return text


def _render(template: Template, variables: dict[str, Any], form: ToolFormat | None, think: ThinkFormat | None) -> str:
    messages, source = variables["messages"], template.source
    if think and history.reads_replies_as_text(source, think) and _reasons_before_calls(template, variables, think):
        messages = history.with_reasons_for_calls(messages, source, think)
    messages = history.as_the_template_reads(messages, source, form, think)
    return _render_or_repair(template, variables | {"messages": messages})


def _reasons_before_calls(template: Template, variables: dict[str, Any], think: ThinkFormat) -> bool:
    """Whether thinking was on at the first call. Only the template knows: a system message may switch it off."""
    earlier = list(takewhile(lambda message: "tool_calls" not in message, variables["messages"]))
    if not 0 < len(earlier) < len(variables["messages"]):
        return False
    text = _render_or_repair(template, variables | {"messages": earlier, "add_generation_prompt": True})
    return not text.rstrip().endswith(think.close)


def _render_or_repair(template: Template, variables: dict[str, Any]) -> str:
    try:
        return template.render(variables)
    except Failure as failure:
        given = variables["messages"]
        for messages in history.rewritings(given):
            with suppress(Failure):
                return template.render(variables | {"messages": messages})
        # A template may break on every call, as those do that change a list, which Jinja's sandbox forbids.
        if not isinstance(failure, Refusal) and all(isinstance(message["content"], str) for message in given):
            with suppress(Failure):
                text = template.render(variables | {"messages": history.with_tools_as_text(given, [])})
                warn_once("the chat template fails on earlier tool calls, so they and their results are shown as text")
                return text
        raise


def _begun_reply(messages: list[forms.Message], think: ThinkFormat | None) -> tuple[str, str]:
    """The answer that the last message has begun or, if it has not got that far, its reasoning."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or len(messages) < 2:
        raise InputError(f"{CONTINUE} needs a conversation that ends with an assistant message without tool calls")
    content, reasoning = last["content"], last.get("reasoning_content")
    if think and content.lstrip().startswith(think.open) and think.close not in content:
        return "", content.lstrip().removeprefix(think.open).lstrip()
    return content, reasoning if think and not content and isinstance(reasoning, str) else ""


def _left_open(text: str, answer: str, think: ThinkFormat | None) -> tuple[str, str]:
    """The prompt up to the end of the last message, and the answer so far as that prompt has it."""
    kept, found, rest = text.rpartition(_CUT_HERE.strip())
    if not found:
        raise InputError(f"this chat template leaves out the last message, so {CONTINUE} cannot go on with it")
    if think and think.close in answer:
        answer = answer.rpartition(think.close)[2].lstrip("\n")
    return (kept, answer) if rest.startswith(" ") else (kept.rstrip(), answer.rstrip())


def _with_open_reasoning(text: str, think: ThinkFormat) -> str:
    if text.rstrip().endswith(think.close):
        raise InputError(_THINKING_IS_OFF)
    if text.rstrip().endswith(think.open):
        return text
    return text + think.open + think.after_open


def _thinking_switch(template: Template) -> str | None:
    if find_markup(template.source) is HARMONY:
        return "enable_thinking"
    return next((name for name in ("enable_thinking", "thinking") if name in template.variables), None)


def _would_reason(template: Template, variables: dict[str, Any], think: ThinkFormat) -> bool:
    """Whether the model would open a think block by itself, after a prompt that has none."""
    switch = _thinking_switch(template)
    asked = variables.get(switch or "enable_thinking")
    if asked or (asked is not None and not switch):
        return bool(asked)
    plain = ""
    with suppress(InputError):
        plain = _render_at_any_effort(
            template, variables | {"messages": [{"role": "user", "content": "Hi"}]}, None, think
        )
    if switch:  # it is off, but a message may have overridden it, as "/think" does for SmolLM3
        return plain.rstrip().endswith(think.close)
    if think.open not in plain and think.close in template.source:  # instruct models' templates strip reasoning too
        warn_once(
            "this chat template does not show whether the model reasons, so labels are scored without a think block; "
            'if it does reason, pass template_args={"enable_thinking": True}, and False to silence this warning'
        )
    return think.open in plain


def _glued(first: Sequence[str | int], second: Sequence[str | int]) -> list[str | int]:
    """Both lists of parts, with the texts at the seam as one."""
    if first and second and isinstance(first[-1], str) and isinstance(second[0], str):
        return [*first[:-1], first[-1] + second[0], *second[1:]]
    return [*first, *second]


def _with_closed_reasoning(text: str, think: ThinkFormat, reasons: bool) -> str:
    """Closes a block that the prompt has opened, or writes an empty one if the model `reasons` and would open it."""
    ending = text.rstrip()
    if ending.endswith(think.close) or not (reasons or ending.endswith(think.open)):
        return text
    blank_line = "\n\n" if think is THINK else ""  # as Qwen3 and DeepSeek-R1 write an empty block
    opened = ending if ending.endswith(think.open) else text + think.open
    return opened + (blank_line or think.after_open) + think.close + blank_line + think.answer_open


def _harmony_ending(text: str, answer: str, reasoning: str, variables: dict[str, Any]) -> tuple[str, str, str]:
    """The prompt, the answer so far, and how far the prompt has written the reply's first header."""
    if answer:
        return *_left_open(text, answer, None), CHANNEL + FINAL + MESSAGE
    if reasoning:
        if not variables["enable_thinking"]:
            raise InputError(_THINKING_IS_OFF)
        return text + HARMONY.think.open + reasoning, "", HARMONY.think.open
    if variables["enable_thinking"] or not variables.get("add_generation_prompt", True):
        return text, "", ""
    ending, opening = harmony.without_thinking(has_tools=bool(variables["tools"]))
    return text + ending, "", opening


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


def _checked_arguments(template_args: Any, template: Template, reads_switch: bool) -> dict[str, Any]:
    """With `reads_switch`, the caller acts on enable_thinking even if the template does not."""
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
    used = template.variables | {"date", CONTINUE, "add_generation_prompt"}
    if "thinking" in used and "enable_thinking" in arguments.keys() - used:  # Granite 3.3's name for it
        arguments.setdefault("thinking", arguments["enable_thinking"])
        used.add("enable_thinking")
    if reads_switch or find_markup(template.source) is HARMONY:
        used.add("enable_thinking")
    if arguments.keys() >= _THINKING_SETTINGS and used & _THINKING_SETTINGS:  # the server sets both from one field
        used |= _THINKING_SETTINGS
    if unused := sorted(template_args.keys() - used):
        warn_once(f"this chat template does not use {', '.join(map(repr, unused)):.200}, so setting it has no effect")
    if arguments.get(CONTINUE) and arguments.get("add_generation_prompt"):
        raise InputError(f"{CONTINUE} goes on with the last turn and add_generation_prompt starts another; set one")
    if "tool_call_format" in template.variables and arguments.get("tool_call_format", "xml") not in ("xml", "json"):
        raise InputError(f"tool_call_format must be 'xml' or 'json', not {arguments['tool_call_format']!r:.40}")
    return arguments


def _parse_date(date: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(date)
    except (TypeError, ValueError):
        raise InputError(f"the date in template_args must be written as 2026-01-31, not {date!r:.40}") from None


def _remedy(messages: list[forms.Message]) -> str:
    roles = [message["role"] for message in messages]
    if "system" in roles[1:]:
        return "Keep one system message, at the start."
    turns = [role for role in roles if role != "system"]
    if "tool" not in turns and turns != [("user", "assistant")[index % 2] for index in range(len(turns))]:
        return "Start with a user message and join neighbouring messages of the same role."
    if "system" in roles:
        return "This model may have no system role: put that text at the start of the first user message."
    return "Change the messages to suit it, or use another template."
