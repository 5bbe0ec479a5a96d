"""Reading and writing arguments that are not JSON: Gemma 4's `{city:<|"|>Rome<|"|>}` and LFM2's `(city="Rome")`."""

import json
import math
import re
from typing import Any

from jaxinfer.sources.files import MAX_JSON_DEPTH
from jaxinfer.text.reply.markup import Literals

# Templates mix both sets of words, so models do.
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NOT_IN_KEYS = r"""\s\x00-\x1f:=,'"<(){}\[\]"""
BARE_KEY = rf"[^{_NOT_IN_KEYS}]+( [^{_NOT_IN_KEYS}]+)*"  # the grammar reads this pattern too

_SPACE = re.compile(r"\s*+")
_BARE_KEY = re.compile(BARE_KEY)
_WORD = re.compile("|".join(WORDS))
_NUMBER = re.compile(r"-?[0-9]++(\.[0-9]++)?([eE][-+]?[0-9]++)?")
# LFM2.5's template does not escape the apostrophe in 'it's'.
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.|(?<=\w)'(?=\w))*+'|"(?:[^"\\]++|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))


def read_arguments(text: str, at: int, literals: Literals) -> tuple[dict[str, Any], int]:
    """The arguments at `at` and their end. Raises ValueError unless they can be written as valid UTF-8 JSON."""
    reader = _Reader(text, at, literals.quote)
    if not reader.take(literals.brackets[0]):
        raise ValueError("the arguments are not opened")
    return reader.members(literals.assign, literals.brackets[1], 1), reader.at


class _Reader:
    def __init__(self, text: str, at: int, quote: str) -> None:
        self._text, self.at, self._quote = text, at, quote

    def take(self, marker: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(marker, self.at)
        self.at += len(marker) if found else 0
        return found

    def members(self, assign: str, close: str, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while self._goes_on(close, is_first=not members):
            if (key := self._string()) is None:
                key = self._match(_BARE_KEY)  # may be empty, as Gemma 4's template writes an empty key
            if not self.take(assign):
                raise ValueError("a value has no name")
            members[key] = self._value(depth)
        return members

    def _items(self, close: str, depth: int) -> list[Any]:
        items: list[Any] = []
        while self._goes_on(close, is_first=not items):
            items.append(self._value(depth))
        return items

    def _goes_on(self, close: str, is_first: bool) -> bool:
        """Passes a comma, or the closing bracket, which may follow a last comma."""
        has_comma = is_first or self.take(",")
        if self.take(close):
            return False
        if not has_comma:
            raise ValueError("a comma is missing")
        return True

    def _value(self, depth: int) -> Any:
        if (string := self._string()) is not None:
            return string
        if word := self._match(_WORD):
            return WORDS[word]
        if number := self._match(_NUMBER):
            return _number(number)
        if depth >= MAX_JSON_DEPTH:
            raise ValueError("nested too deeply")
        if self.take("{"):
            return self.members(":", "}", depth + 1)
        for opening, close in "[]", "()":
            if self.take(opening):
                return self._items(close, depth + 1)
        raise ValueError("a value is missing")

    def _string(self) -> str | None:
        self._match(_SPACE)
        if self._quote and self.take(self._quote):
            start, self.at = self.at, self._text.index(self._quote, self.at) + len(self._quote)
            return self._text[start : self.at - len(self._quote)]
        if not (quoted := self._match(_QUOTED)):
            return None
        # JSON's escapes write a rare character as two surrogates. A lone one raises.
        return _ESCAPE.sub(_unescaped, quoted[1:-1]).encode("utf-16", "surrogatepass").decode("utf-16")

    def _match(self, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(self._text, self.at)):
            return ""
        self.at = match.end()
        return match[0]


def _number(text: str) -> int | float:
    if text.lstrip("-").isdigit():
        return int(text)
    if not math.isfinite(value := float(text)):
        raise ValueError("the number is too large")
    return value


def _unescaped(match: re.Match[str]) -> str:
    if len(escape := match[0]) == 2:
        return _ESCAPED.get(escape[1], escape)  # as in Python, '\d' keeps its backslash
    if (code := int(escape[2:], 16)) > 0x10FFFF:
        raise ValueError("the escape names no character")
    return chr(code)


def write_arguments(arguments: dict[str, Any], literals: Literals) -> str:
    members = (
        _write_key(key, literals) + literals.assign + _write_value(value, literals) for key, value in arguments.items()
    )
    return literals.brackets[0] + literals.comma.join(members) + literals.brackets[1]


def is_bare_key(key: str) -> bool:
    return bool(_BARE_KEY.fullmatch(key))


def _write_key(key: Any, literals: Literals) -> str:
    return str(key) if is_bare_key(str(key)) else _write_value(str(key), literals)


def _write_value(value: Any, literals: Literals) -> str:
    if isinstance(value, bool | None):
        return literals.words[(True, False, None).index(value)]
    if isinstance(value, list):
        return "[" + literals.comma.join(_write_value(item, literals) for item in value) + "]"
    if isinstance(value, dict) and literals.quote:
        return write_arguments(value, literals)
    if isinstance(value, dict):
        members = (f"{_write_value(str(key), literals)}: {_write_value(item, literals)}" for key, item in value.items())
        return "{" + literals.comma.join(members) + "}"
    if isinstance(value, str) and literals.quote and literals.quote not in value:
        return literals.quote + value + literals.quote
    return json.dumps(value, ensure_ascii=False)
