"""gpt-oss's harmony form, in which a reply is a row of messages whose headers say what each one is.

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

Only the control tokens are markup. The same characters in ordinary tokens are text.
"""

import re
from collections import deque
from dataclasses import dataclass

from jaxinfer.text.reply.markup import CHANNEL, CONSTRAIN, MESSAGE, START, ReplyFormat
from jaxinfer.text.reply.tool_calls import Call, read_json, typed_arguments
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.vocabulary import HARMONY_MARKERS

BOUNDARY = "\udfff"  # stands for a header while stop strings are looked for; no text can hold a lone surrogate
_BETWEEN_MESSAGES = "\n\n"
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*+(analysis|commentary|final)")
_RECIPIENT = re.compile(r"to=(?!assistant\b)([^\s<]++)")
_HEADER_WORDS = re.compile(r"(?:\s|<\|\w++\|>|(?:assistant|analysis|commentary|final|json)\b|to=[^\s<]*+)*+")


def marker_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {tokenizer.controls.ids[marker]: marker for marker in HARMONY_MARKERS}


@dataclass(frozen=True)
class Header:
    channel: str = ""
    recipient: str = ""  # makes the message a call on any channel: models also call from `analysis`

    @classmethod
    def parse(cls, text: str, default_channel: str = "") -> "Header":
        """The last channel counts, since gpt-oss-20b sometimes writes a stray `commentary` before the real one."""
        channels, recipient = _CHANNEL_NAME.findall(text), _RECIPIENT.search(text)
        return cls(channels[-1] if channels else default_channel, recipient[1] if recipient else "")

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" and not self.recipient


class Framer:
    """Cuts a reply into headers and the text under them. The prompt has written `opening` of the first header."""

    def __init__(self, opening: str) -> None:
        self.header = Header.parse(opening) if opening.endswith(MESSAGE) else None  # None while one is being written
        self._written = "" if self.header else opening
        self._may_lack_header = not opening

    def feed(self, text: str, marker: str = "") -> list[Header | str]:
        """What is settled by `text` and the control token `marker` that follows it."""
        parts = self._feed_text(text)
        if not marker:
            return parts
        self._may_lack_header = False
        if self.header:
            if marker not in (MESSAGE, CONSTRAIN):  # a new header also ends a message that lacks its <|end|>
                self.header, self._written = None, marker
        elif marker == MESSAGE:
            self.header, self._written = Header.parse(self._written), ""
            parts.append(self.header)
        elif marker in (CHANNEL, CONSTRAIN):
            self._written += marker
        else:  # more messages follow, so what stood in place of this one was not the answer
            parts += self._abandoned("analysis")
            self._written = START
        return parts

    def finish(self, cut_off: bool) -> list[Header | str]:
        parts = [] if self.header else self._abandoned("final")
        is_half_a_word = cut_off and bool(parts) and " " not in str(parts[1]).strip()
        return [] if is_half_a_word else parts

    def _feed_text(self, text: str) -> list[Header | str]:
        if self.header:
            return [text]
        self._written += text
        if self._may_lack_header and not "to=".startswith(self._written.lstrip()[:3]):
            self.header, text, self._written = Header("final"), self._written, ""
            return [self.header, text]
        return []

    def _abandoned(self, default_channel: str) -> list[Header | str]:
        """The message of a header that ran into free text and never reached <|message|>."""
        words = _HEADER_WORDS.match(self._written)
        assert words is not None
        text = self._written[words.end() :].replace(CHANNEL, "").replace(CONSTRAIN, "")
        header = Header.parse(words[0], default_channel)
        if header.channel == "commentary":
            header = Header(default_channel, header.recipient)
        return [header, text] if text else []


class HarmonyReader:
    """Sorts the messages into reasoning, text and calls. Text goes through `unframe`, the stop strings, then `feed`."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._framer = Framer(reply.harmony_opening or "")
        self._schemas = {tool["name"]: tool.get("parameters") for tool in reply.tools}
        self._header = self._framer.header or Header()
        self._coming: deque[Header] = deque()  # one for each BOUNDARY that `feed` has yet to see
        self._arguments: list[str] = []
        self._text = _Joiner(begun=bool(reply.begun), trims=False)
        self._reasoning = _Joiner(begun=reply.continues_reasoning, trims=True)
        self.calls: list[Call] = []

    def unframe(self, text: str, marker: str = "", *, final: bool = False, cut_off: bool = False) -> str:
        """The text with a BOUNDARY for each header, so that no stop string matches a word such as `assistant`."""
        parts = self._framer.feed(text, marker) + (self._framer.finish(cut_off) if final else [])
        self._coming.extend(part for part in parts if isinstance(part, Header))
        return "".join(part if isinstance(part, str) else BOUNDARY for part in parts)

    def feed(self, text: str, final: bool, cut_off: bool) -> tuple[str, str]:
        """The text and the reasoning that are settled."""
        answer = reasoning = ""
        for index, piece in enumerate(text.split(BOUNDARY)):
            if index:
                answer += self._end_message()
                self._header = self._coming.popleft()
            if self._header.recipient:
                self._arguments.append(piece)
            elif self._header.is_reasoning:
                reasoning += self._reasoning.feed(piece)
            else:
                answer += self._text.feed(piece)
        return answer + (self._end_message() if final else ""), reasoning

    def _end_message(self) -> str:
        """Reads the message if it is a call. One that is malformed, cut off or of an unknown tool stays text."""
        text, arguments, self._arguments = "", "".join(self._arguments), []
        if recipient := self._header.recipient:
            try:
                self.calls.append(self._call(recipient, arguments))
            except ValueError:
                text = self._text.feed(f"to={recipient} {arguments}")
        self._text.end_message()
        self._reasoning.end_message()
        return text

    def _call(self, recipient: str, text: str) -> Call:
        name = recipient.removeprefix("functions.")
        if name not in self._schemas:
            name = name.removesuffix("json")  # the content type, written without its space
        arguments, _ = read_json(text.strip(), 0, whole=True)
        if name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError("not a call of a known tool")
        return name, typed_arguments(arguments, self._schemas[name], raw=False)


class _Joiner:
    """Puts a blank line between messages of one kind. With `trims`, it drops the whitespace around each."""

    def __init__(self, begun: bool, trims: bool) -> None:
        self._trims = trims
        self._has_text = self._in_message = begun
        self._space = ""

    def feed(self, text: str) -> str:
        gap = ""
        if not self._in_message:
            if not (text := text.lstrip() if self._trims else text):
                return ""
            gap = _BETWEEN_MESSAGES if self._has_text else ""
            self._has_text = self._in_message = True
        pending = self._space + text
        kept = pending.rstrip() if self._trims else pending
        self._space = pending[len(kept) :]
        return gap + kept

    def end_message(self) -> None:
        self._in_message, self._space = False, ""
