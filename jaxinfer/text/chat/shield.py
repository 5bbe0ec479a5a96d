"""Keeping control-token text in a caller's data from becoming control tokens."""

from collections.abc import Callable, Iterator
from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.text.tokenizer import AddedTokens

# Rare Han characters: neither `tojson` nor Python's `repr` escapes them, and no template looks for them.
_STAND_INS = range(0x20000, 0x2A6D6)
# Keys that are looked up, and so must stay as they are even if a control token is spelt with letters alone.
_FIELDS = {"messages", "tools", "role", "content", "tool_calls", "function", "name", "arguments", "enable_thinking"}


class Shield:
    """While the template runs, the first character of each control token's text is replaced by a stand-in.

    Lengths and whitespace stay as they were, so the template behaves the same. The rendered text is cut at its control
    tokens, which are then the template's own, and the stand-ins are turned back before the pieces are encoded.
    """

    def __init__(self, controls: AddedTokens) -> None:
        self._pattern = controls.pattern
        self._beginnings = {text[:end] for text in controls.ids for end in range(1, len(text))}
        self._longest = max(map(len, controls.ids), default=0)
        self._initials = {text[0] for text in controls.ids}

    def hide(self, data: Any, template: str) -> tuple[Any, dict[int, str]]:
        """`data` with stand-ins, and the table for `str.translate` that undoes them."""
        stand_ins: dict[str, str] = {}
        unused = _unused_characters(data, template)

        def hide_in(text: str) -> str:
            if not (starts := self._starts(text)):
                return text
            characters = list(text)
            for at in starts:
                if text[at] not in stand_ins:
                    stand_ins[text[at]] = next(unused)
                characters[at] = stand_ins[text[at]]
            return "".join(characters)

        hidden = _map_strings(data, hide_in)
        return hidden, {ord(stand_in): original for original, stand_in in stand_ins.items()}

    def _starts(self, text: str) -> list[int]:
        starts = [-1]
        while match := self._pattern.search(text, starts[-1] + 1):
            starts.append(match.start())
        # What the template writes next could complete a token that the text only begins.
        tail = text.rstrip()
        ends = range(max(0, len(tail) - self._longest), len(tail))
        return starts[1:] + [at for at in ends if tail[at] in self._initials and tail[at:] in self._beginnings]


def _unused_characters(data: Any, template: str) -> Iterator[str]:
    used = set(template)
    _map_strings(data, used.update)
    yield from (chr(code) for code in _STAND_INS if chr(code) not in used)
    raise InputError("the messages hold control-token text and every character of CJK Extension B; remove either")


def _map_strings(data: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(data, str):
        return function(data)
    if isinstance(data, dict):
        keys = (key if key in _FIELDS else _map_strings(key, function) for key in data)
        return dict(zip(keys, _map_strings(list(data.values()), function), strict=True))
    return [_map_strings(item, function) for item in data] if isinstance(data, list) else data
