"""A grammar while it is being written."""

from jaxinfer.errors import InputError
from jaxinfer.grammar.patterns import literal
from jaxinfer.text.tokenizer import AddedTokens

MAX_GRAMMAR_CHARACTERS = 1 << 24


class Rules:
    """The lines of a grammar, for a vocabulary that has these control tokens."""

    def __init__(self, controls: AddedTokens) -> None:
        self.controls = controls
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = self._characters = 0

    def new_name(self, kind: str) -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def add(self, line: str) -> None:
        self.lines.append(line)
        self._characters += len(line)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"its grammar passes {MAX_GRAMMAR_CHARACTERS:,} characters; offer fewer or simpler tools")

    def define(self, kind: str, body: str) -> str:
        """A name for `body`. A `kind` in capitals makes it one lexeme."""
        if body not in self._names:
            self._names[body] = self.new_name(kind)
            self.add(f"{self._names[body]}: {body}")
        return self._names[body]

    def marker(self, text: str) -> str:
        """An expression for markup, in which the spelling of a control token stands for that token."""
        return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in self.controls.split(text))
