"""Regular expressions: those of schemas, and those that the grammars are written in."""

import re
from collections.abc import Iterator

import regex
from llguidance import regex_to_lark

_MAX_UNROLLED = 100_000
# An escape, a class, the opening of a look-around, a count, or one character.
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|\{\d{1,18}|.", re.DOTALL)

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|([2468][048]|[13579][26])00-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = r"[0-9A-Fa-f]{1,4}"
_URI_TEXT = r"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_AUTHORITY = r"//[A-Za-z0-9._-]*(:[0-9]+)?"
_SHORT_IPV6 = "|".join(
    (f"({_GROUP}:){{{before}}}" if before else ":") + f":({_GROUP}(:{_GROUP}){{0,{6 - before}}})?"
    for before in range(7)
)
# The formats that llguidance enforces in JSON, each in its usual forms, for strings that stand bare.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+W|{_HOURS}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?)",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|{_SHORT_IPV6}",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}([/?]{_URI_TEXT})?|[A-Za-z0-9+]{_URI_TEXT})(#{_URI_TEXT})?",
}


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return f"/{escaped(text)}/"


def escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def lark_regex(pattern: str, ascii_classes: str = "d") -> str:
    """Lark for a full match. `ascii_classes` names those of \\d, \\w and \\s that stand for ASCII only."""
    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def lark_search(pattern: str) -> str:
    """Lark for any text that a schema's `pattern` is found in."""
    options: list[list[str]] = [[]]
    for piece, depth in _pieces(pattern):
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    for option in options:
        option[:] = option[1:] if option[:1] == ["^"] else ["(?s:.*)", *option]
        option[:] = option[:-1] if option[-1:] == ["$"] else [*option, "(?s:.*)"]
    return lark_regex("|".join(f"(?:{''.join(option)})" for option in options), "dw")


def without_lookaround(pattern: str) -> str:
    """A pattern that is found wherever this one is, and perhaps elsewhere."""
    kept, skipping_from = [], None
    for piece, depth in _pieces(pattern):
        if skipping_from is not None:
            skipping_from = None if depth == skipping_from else skipping_from
        elif piece.startswith("(?"):
            skipping_from = depth
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def is_found(pattern: str, text: str, seconds: float) -> bool:
    """Whether a schema's `pattern` is found in `text`. Raises ValueError for a bad pattern, and TimeoutError."""
    if _unrolled_size(pattern) > _MAX_UNROLLED:
        raise ValueError(f"the pattern {pattern!r:.80} repeats its parts more than {_MAX_UNROLLED:,} times")
    # Both dialects may write a code point in braces. Python's "$" would also match before a last line break.
    text_form = re.sub(r"\\[xu]\{([0-9A-Fa-f]{1,6})\}", lambda match: f"\\U{match[1]:0>8}", pattern)
    ours = "".join(r"\Z" if piece == "$" else piece for piece, _ in _pieces(text_form))
    try:
        return regex.search(regex_to_lark(ours, "dw"), text, regex.VERSION1, timeout=seconds) is not None
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} cannot be read: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """The regex package compiles `a{1000}` to a thousand copies."""
    sizes, last = [0], 0
    for piece, _ in _pieces(pattern):
        if piece[0] == "(":
            sizes.append(0)
            continue
        if piece[0] == "{" and piece[1:]:
            sizes[-1] -= last
            last = min(last * max(1, int(piece[1:])), _MAX_UNROLLED + 1)
        elif piece != "}":
            last = sizes.pop() if piece == ")" and len(sizes) > 1 else 1
        else:
            continue
        sizes[-1] += last
    return sum(sizes)


def _pieces(pattern: str) -> Iterator[tuple[str, int]]:
    """Each piece with the number of groups around it. A group's own brackets are outside it."""
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth -= piece == ")"
        yield piece, depth
        depth += piece[0] == "("
