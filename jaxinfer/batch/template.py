"""A prompt with places for a row's fields, such as "Summarize: {text}"."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import InputError

_MARKUP = re.compile(r'(\{\{|\}\}|\{[^{}"\':\n]+\})')


def spelling(name: str) -> str:
    """What two ways of writing one field's name have in common."""
    return re.sub(r"[\s_-]+", "", name.casefold())


class RowTemplate:
    """`{{` and `}}` stand for braces. A brace that starts JSON needs no doubling."""

    def __init__(self, text: str) -> None:
        self.names: list[str] = []
        self._literals = [""]
        depth = 0  # of braces that were not doubled, whose ends are not doubled either
        for place, piece in enumerate(_MARKUP.split(text)):
            if place % 2 == 0 or (piece == "}}" and depth > 1):
                self._literals[-1] += piece
                depth = max(0, depth + piece.count("{") - piece.count("}"))
            elif piece in ("{{", "}}"):
                self._literals[-1] += piece[0]
            else:
                self.names.append(piece[1:-1].strip())
                self._literals.append("")
        if not self.names:
            raise InputError(
                f"the template {text!r:.80} names no field; write one in braces, as in 'Summarize: {{text}}'"
            )

    def fill(self, fields: Mapping[str, Any]) -> list[str]:
        """The template's own text at even places, and the row's values at odd ones."""
        loosely = {spelling(name): value for name, value in fields.items()}
        pieces = [self._literals[0]]
        for name, literal in zip(self.names, self._literals[1:], strict=True):
            value = fields.get(name, loosely.get(spelling(name)))
            if value is None:
                raise InputError(f"the template needs {name!r}, and the row has only {list_names(fields)}")
            pieces += [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), literal]
        if not "".join(pieces[1::2]).strip():
            raise InputError(f"the row's {self.names[0]!r} is empty")
        return pieces


def list_names(fields: Mapping[str, Any]) -> str:
    return f"{', '.join(repr(name) for name, value in fields.items() if value is not None):.200}" or "no fields"
