"""How each family marks up its reply, as plain data. The parser, the grammar and the history all follow it.

A marker is any mix of text and control tokens, written as a template spells them.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

NAME, ID = "$name", "$id"


@dataclass(frozen=True)
class ThinkFormat:
    """A reply may start with its reasoning between `open` and `close`."""

    open: str
    close: str
    after_open: str = ""  # blank space that the model writes there
    answer_open: str = ""  # what may stand around the answer that follows
    answer_close: str = ""
    strays: tuple[str, ...] = ()  # markup that the model also leaves in its answer, where it means nothing
    is_content_part: bool = False  # the template reads earlier reasoning from a part of the content

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, self.answer_open, self.answer_close


@dataclass(frozen=True)
class Literals:
    """Arguments written as in a programming language: bare names, and values that nest as JSON's do."""

    brackets: str  # around the arguments
    assign: str
    comma: str
    words: tuple[str, str, str]  # true, false, null
    quote: str = ""  # a marker around raw text. Without one, strings and nested keys have Python's quotes and escapes


@dataclass(frozen=True)
class ToolFormat:
    """A call is `open`, `head`, the arguments, `tail` and `close`. In `head`, $name is the tool and $id a call's id.

    "xml" arguments are `<parameter=KEY>\\nVALUE\\n</parameter>\\n` each, with strings raw and the rest as JSON.
    """

    open: str  # empty: the whole reply is one call
    head: str
    arguments: Literal["json", "xml"] | Literals = "json"
    tail: str = ""
    close: str = ""
    between: str = ""  # after one call's `close`, before the next one's `open`
    listed: bool = False  # all calls share one `open` and `close`, as [CALL, CALL]
    short_ids: bool = False  # the template takes only ids of nine letters and digits
    # What the parser also takes, since models write it. Besides, any call may be {"name": ..., "arguments": {...}}.
    other_opens: tuple[str, ...] = ()
    other_forms: tuple["ToolFormat", ...] = ()

    @property
    def head_parts(self) -> list[str]:
        """NAME, ID, and the markers between them."""
        return [part for part in re.split(r"(\$name|\$id)", self.head) if part]

    @property
    def markers(self) -> tuple[str, ...]:
        quote = self.arguments.quote if isinstance(self.arguments, Literals) else ""
        others = (marker for form in self.other_forms for marker in form.markers)
        return self.open, *self.other_opens, *self.head_parts, quote, self.tail, self.close, *others


THINK = ThinkFormat("<think>", "</think>", after_open="\n")


@dataclass(frozen=True)
class Markup:
    signs: tuple[str, ...]  # patterns that are all found in this family's templates
    calls: ToolFormat
    think: ThinkFormat = THINK


_OBJECT = '{"name": "$name", "arguments": '
_XML = ToolFormat("<tool_call>", "\n<function=$name>\n", "xml", "</function>\n", "</tool_call>", between="\n")
_JSON = ToolFormat("<tool_call>", f"\n{_OBJECT}", "json", "}\n", "</tool_call>", between="\n", other_forms=(_XML,))
_MISTRAL_HEADS = ("$name[CALL_ID]$id[ARGS]", "$name[ARGS]", "$name")
_MISTRAL_FORMS = tuple(ToolFormat("[TOOL_CALLS]", head) for head in _MISTRAL_HEADS)
_MISTRAL_THINK = ThinkFormat("[THINK]", "[/THINK]", is_content_part=True)
_GEMMA_LITERALS = Literals("{}", ":", ",", ("true", "false", "null"), quote='<|"|>')
_GEMMA_STRAYS = ("<channel|>", "<|channel>thought\n<channel|>", "<|channel><|channel>thought\n<channel|>")
_PYTHON_LITERALS = Literals("()", "=", ", ", ("True", "False", "None"))


def _mistral(sign: str, calls: ToolFormat) -> Markup:
    return Markup((sign,), replace(calls, short_ids=True, other_forms=_MISTRAL_FORMS), _MISTRAL_THINK)


# A template gets the first whose signs it has. Fine-tunes change templates, so the architecture says nothing.
MARKUPS = {
    "mistral-call-id": _mistral(r"\[CALL_ID\]", _MISTRAL_FORMS[0]),
    "mistral-args": _mistral(r"\[ARGS\]", _MISTRAL_FORMS[1]),
    "mistral": _mistral(r"\[TOOL_CALLS\]|\[/?THINK\]", ToolFormat("[TOOL_CALLS]", _OBJECT, tail="}", listed=True)),
    "xml": Markup(("<tool_call>", "<function="), _XML),  # Qwen3.5, Nanbeige
    "json": Markup(("<tool_call>",), _JSON),  # Qwen2.5, Qwen3, SmolLM3, Granite 4
    "gemma4": Markup(
        (r"<\|tool_call>|<channel\|>",),
        ToolFormat("<|tool_call>", "call:$name", _GEMMA_LITERALS, close="<tool_call|>"),
        ThinkFormat("<|channel>thought", "<channel|>", after_open="\n", strays=_GEMMA_STRAYS),
    ),
    "lfm2": Markup(
        (r"<\|tool_call_start\|>|List of tools: ",),
        ToolFormat("<|tool_call_start|>", "$name", _PYTHON_LITERALS, close="<|tool_call_end|>", listed=True),
        ThinkFormat("<think>", "</think>"),
    ),
    "granite3": Markup(
        (r"<\|tool_call\|>",),
        ToolFormat("<|tool_call|>", _OBJECT, tail="}", listed=True, other_opens=("<tool_call>",)),
        ThinkFormat("<think>", "</think>", answer_open="<response>", answer_close="</response>"),
    ),
    "llama": Markup(("ipython",), ToolFormat("", '{"name": "$name", "parameters": ', tail="}")),
}
DEFAULT_MARKUP = MARKUPS["json"]
TOOL_FORMATS = {name: markup.calls for name, markup in MARKUPS.items()}

# gpt-oss's reply is a row of messages, which harmony.py reads. The prompt ends with <|start|>assistant.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
NEXT_MESSAGE = f"{END}{START}assistant{CHANNEL}"
JSON_CONTENT = f" {CONSTRAIN}json"
HARMONY = Markup(
    tuple(map(re.escape, (START, CHANNEL, MESSAGE))),
    ToolFormat("", f"{COMMENTARY} to=functions.$name{JSON_CONTENT}{MESSAGE}"),  # after a <|channel|>
    ThinkFormat(CHANNEL + ANALYSIS + MESSAGE, END),
)


def find_markup(template: str) -> Markup | None:
    """The markup that a template's source teaches, if it is a known one."""
    known = HARMONY, *MARKUPS.values()
    return next((each for each in known if all(re.search(sign, template) for sign in each.signs)), None)


@dataclass(frozen=True)
class ReplyFormat:
    """What one prompt's reply may hold."""

    think: ThinkFormat | None = None  # None: the model does not reason
    starts_in_reasoning: bool = False  # the prompt has opened the think block
    may_open_reasoning: bool = False  # the prompt has neither opened nor closed it
    tools: tuple[dict[str, Any], ...] = ()  # the functions on offer: name, description, parameters
    tool_format: ToolFormat | None = None  # None without tools
    drops_leading_space: bool = False  # the reply's first space is SentencePiece's prefix
    begun: str = ""  # the start of the answer, where the prompt ends with it
    continues_reasoning: bool = False  # the prompt ends with the start of the reasoning
    harmony_opening: str | None = None  # how far the prompt has written the first header; None in other forms

    @property
    def is_harmony(self) -> bool:
        return self.harmony_opening is not None

    @property
    def markers(self) -> set[str]:
        """The markup that the parser looks for in text."""
        forms = () if self.is_harmony else (self.think, self.tool_format)
        return {marker for form in forms if form for marker in form.markers if marker}
