"""Generated tokens to text, reasoning and tool calls, as they arrive."""

import codecs
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxinfer.text.reply.harmony import BOUNDARY, HarmonyReader, marker_tokens
from jaxinfer.text.reply.markup import ReplyFormat, ThinkFormat
from jaxinfer.text.reply.tool_calls import Call, openai_calls, parse_calls
from jaxinfer.text.tokenizer import Tokenizer

# Lone surrogates, which neither decoded text nor a stop string can hold.
_STAND_INS = range(0xD800, ord(BOUNDARY))


class Scanner:
    """Passes on the text before the marker that is completed first; of two that end together, the longer wins.

    Text that may yet turn out to start a marker is held back, so the result does not depend on how the text was cut.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._held = ""
        self.found = ""  # the marker
        self.rest = ""  # what followed it in its piece

    def feed(self, text: str, *, search: bool = True) -> str:
        """With `search=False`, a marker that ends within `text` counts as ordinary text."""
        if self.found:
            return ""
        if not self._markers or not text:
            return text
        seen, text = len(self._held), self._held + text
        starts = [(marker, text.find(marker, max(0, seen - len(marker) + 1))) for marker in self._markers]
        if search and (hits := [(start + len(marker), start) for marker, start in starts if start >= 0]):
            end, start = min(hits)
            self.found, self.rest, self._held = text[start:end], text[end:], ""
            return text[:start]
        safe = min(_partial_start(text, marker) for marker in self._markers)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that is an unfinished `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    stopped: bool = False  # a stop string has been reached; later tokens add nothing


class Output:
    """One generated choice. Its `text` and `reasoning` are the sums of the deltas, so streaming changes no result.

    Bytes pass through four stages, each holding back what it cannot judge yet: UTF-8 decoding, stop strings, the
    think block, tool calls. With `reply=None` the last two are off, and in harmony its reader takes their place.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Iterable[str] = (),
        reply: ReplyFormat | None = None,
    ) -> None:
        self._tokenizer, self._prompt_ids = tokenizer, prompt_ids
        if reply is None:
            has_text = any(tokenizer.token_bytes(token) for token in prompt_ids if not tokenizer.is_control(token))
            reply = ReplyFormat(drops_leading_space=tokenizer.vocabulary.space_prefix != "never" and not has_text)
        self._reply = reply
        self._drop_space = reply.drops_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Markup that is a control token in this vocabulary must still reach the stage that looks for it.
        shown = {spelling for marker in reply.markers for spelling in tokenizer.controls.pattern.findall(marker)}
        self._shown = {spelling.encode() for spelling in shown}
        self._stops = _StopFinder([stop] if isinstance(stop, str) else list(stop), tokenizer, shown)
        self._harmony = HarmonyReader(reply) if reply.is_harmony else None
        self._harmony_markers = marker_tokens(tokenizer) if reply.is_harmony else {}
        self._reader = self._harmony or _MarkupReader(reply)
        self._deltas: list[Delta] = []
        self._finished = False
        self.tool_calls: list[dict[str, Any]] = []  # in OpenAI's form, after `finish`

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self._deltas)

    @property
    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self._deltas)

    def push(self, token: int, *, check_stop: bool = True) -> Delta:
        """What `token` settles. With `check_stop=False` no stop string ends at this token."""
        if self._finished or self._stops.found:
            return Delta(stopped=bool(self._stops.found))
        data = self._tokenizer.token_bytes(token)
        if self._tokenizer.is_control(token) and data not in self._shown:
            data = b""
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        marker = self._harmony_markers.get(token, "")
        text = self._decoder.decode(data, final=bool(marker))
        if self._harmony:
            text = self._harmony.unframe(text, marker)
        text += self._stops.stand_ins.get(token, "")
        return self._route(self._stops.feed(text, search=check_stop), final=False)

    def finish(self, *, cut_off: bool = False) -> Delta:
        """Releases whatever was held back and fills `tool_calls`. `cut_off`: the model had not ended its turn."""
        if self._finished:
            return Delta(stopped=bool(self._stops.found))
        self._finished = True
        text = self._decoder.decode(b"", final=True)
        if self._harmony:
            text = self._harmony.unframe(text, final=True, cut_off=cut_off)
        delta = self._route(self._stops.feed(text) + self._stops.flush(), final=True, cut_off=cut_off)
        if calls := self._reader.calls:
            seed = hashlib.sha256(",".join(map(str, self._prompt_ids)).encode()).hexdigest()
            self.tool_calls = openai_calls(calls, seed)
        return delta

    def _route(self, text: str, final: bool, cut_off: bool = False) -> Delta:
        text, reasoning = self._reader.feed(text.translate(self._stops.removal), final, cut_off)
        delta = Delta(text, reasoning, bool(self._stops.found))
        if delta.text or delta.reasoning:
            self._deltas.append(delta)
        return delta


class _MarkupReader:
    """Sorts a reply into a think block, text and calls."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reasoning = _ReasoningSplitter(reply)
        self._calls = _CallHolder(reply, has_text=bool(reply.begun.strip()))
        self._calls_in_reasoning: _CallHolder | None = None  # dropped once an answer begins
        if reply.think and reply.tool_format and reply.tool_format.open:
            self._calls_in_reasoning = _CallHolder(reply, has_text=False)
        self._strays = _Remover(reply.think.strays if reply.think else ())

    @property
    def calls(self) -> list[Call]:
        """A model may draft a call in its reasoning and then write it again; it means one."""
        reasoned = self._calls_in_reasoning.calls if self._calls_in_reasoning else []
        return self._calls.calls or list({repr(call): call for call in reasoned}.values())

    def feed(self, text: str, final: bool, cut_off: bool) -> tuple[str, str]:
        """The text and the reasoning that are settled."""
        reasoning, text = self._reasoning.feed(text, final)
        if holder := self._calls_in_reasoning:
            if text.strip() or cut_off:  # the calls in the reasoning were only thoughts
                reasoning, self._calls_in_reasoning = holder.release() + reasoning, None
            else:
                reasoning = holder.feed(reasoning, final)
        return self._strays.feed(self._calls.feed(text, final), final), reasoning


class _StopFinder(Scanner):
    """Finds stop strings, also those that spell control tokens.

    A control token adds no text, so one that a stop string spells passes through here as a stand-in character.
    """

    def __init__(self, stops: list[str], tokenizer: Tokenizer, shown: set[str]) -> None:
        spelt = {spelling for stop in stops for spelling in tokenizer.controls.pattern.findall(stop)} - shown
        by_spelling = dict(zip(sorted(spelt), map(chr, _STAND_INS), strict=False))
        self.stand_ins = {tokenizer.controls.ids[spelling]: stand_in for spelling, stand_in in by_spelling.items()}
        self.removal = dict.fromkeys(map(ord, by_spelling.values()))
        as_tokens = [tokenizer.controls.pattern.sub(lambda m: by_spelling.get(m[0], m[0]), stop) for stop in stops]
        super().__init__({*stops, *as_tokens})


class _Remover:
    """Passes on a text without its markers."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers, self._scanner = markers, Scanner(markers)

    def feed(self, text: str, final: bool) -> str:
        kept = [self._scanner.feed(text)]
        while self._scanner.found:
            text, self._scanner = self._scanner.rest, Scanner(self._markers)
            kept.append(self._scanner.feed(text))
        return "".join(kept) + (self._scanner.flush() if final else "")


class _Opening:
    """Decides whether a text starts with a marker, after any blank space."""

    def __init__(self, marker: str) -> None:
        self._marker, self._held = marker, ""
        self.found: bool | None = None  # None: too early to say

    def feed(self, text: str, final: bool) -> str:
        """What follows the marker, or all of a text that lacks it."""
        if self.found is not None:
            return text
        self._held += text
        start = self._held.lstrip()
        if start.startswith(self._marker):
            self.found = True
            return start[len(self._marker) :]
        if self._marker.startswith(start) and not final:
            return ""
        self.found = False
        return self._held


class _ReasoningSplitter:
    """Separates a leading think block from the answer. Whitespace around the reasoning belongs to neither."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.state = "reasoning" if reply.starts_in_reasoning else "undecided" if reply.may_open_reasoning else "text"
        self.open = _Opening(reply.think.open if reply.think else "")
        self.close = Scanner([reply.think.close] if reply.think else [])
        self.answer = _Unwrapper(reply.think) if reply.think and reply.think.answer_open else None
        self.held = ""
        self.has_reasoning = reply.continues_reasoning

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        reasoning = ""
        if self.state == "undecided":
            text = self.open.feed(text, final)
            if self.open.found is not None:
                self.state = "reasoning" if self.open.found else "text"
        if self.state == "reasoning":
            pending = self.held + self.close.feed(text) + (self.close.flush() if final else "")
            pending = pending if self.has_reasoning else pending.lstrip()
            reasoning, text = pending.rstrip(), self.close.rest
            self.held = pending[len(reasoning) :]
            self.has_reasoning |= bool(reasoning)
            if self.close.found:
                self.state = "gap"
        if self.state == "gap" and (text := text.lstrip("\r\n")):
            self.state = "text"
        if self.answer and self.close.found:
            text = self.answer.feed(text, final)
        return reasoning, text


class _Unwrapper:
    """Takes the markers off an answer that starts with `answer_open`."""

    def __init__(self, think: ThinkFormat) -> None:
        self.open, self.close = _Opening(think.answer_open), Scanner([think.answer_close])

    def feed(self, text: str, final: bool) -> str:
        text = self.open.feed(text, final)
        if not self.open.found or self.close.found:
            return text
        return self.close.feed(text) + (self.close.flush() if final else "") + self.close.rest


class _CallHolder:
    """Passes text on until a tool call may have begun, and holds the rest until it can be parsed whole."""

    def __init__(self, reply: ReplyFormat, has_text: bool) -> None:
        self.format, self.tools = reply.tool_format, reply.tools
        self.opener = Scanner([self.format.open, *self.format.other_opens] if self.format else [])
        self.calls: list[Call] = []
        self.space = ""  # whitespace that is dropped if only calls follow
        self.held: list[str] = []
        self.has_text = has_text

    def release(self) -> str:
        """What has been held back, as it was written."""
        return self.space + "".join(self.held) + self.opener.flush()

    def feed(self, text: str, final: bool) -> str:
        if self.format is None:
            return text
        if self.held:
            self.held.append(text)
            text = ""
        elif self.format.open:
            text = self.opener.feed(text) + (self.opener.flush() if final else "")
            if self.opener.found:
                self.held.append(self.opener.found + self.opener.rest)
        elif not self.has_text and text.lstrip().startswith("{"):
            self.held.append(text)
            text = ""
        pending = self.space + text
        text = pending.rstrip()
        self.space = pending[len(text) :]
        self.has_text |= bool(text)
        if not final:
            return text
        rest, self.calls = parse_calls(self.space + "".join(self.held), self.format, self.tools)
        return text + (rest.lstrip() if self.calls and not self.has_text else rest)
