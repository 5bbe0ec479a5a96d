"""The limits on what one rendering of a chat template may compute."""

import re
import time
from collections.abc import Mapping, MappingView, Sized
from typing import Any

from jaxinfer.errors import InputError

MAX_CHARACTERS = 1 << 24  # of the prompt, and of any value on the way
MAX_TOTAL_CHARACTERS = 1 << 29  # of all values together
MAX_STEPS = 1 << 21
MAX_CPU_SECONDS = 10
MAX_INTEGER_BITS = 256
_MAX_COMPARISONS = 1 << 31

# Operations that cannot be interrupted and can cost far more than their inputs: they build as much as a number asks
# for, repeat one argument for each item of another, or compare each character with each.
_WIDENING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "tojson", "translate"}
_QUADRATIC = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition", "encode", "decode"}
_PERCENT_WIDTH = re.compile(r"%(?:\([^%]*\))?[-+ #_^]*+([\d.*]++)")
_WIDTHS = {"%": _PERCENT_WIDTH, "strftime_now": _PERCENT_WIDTH}
_WIDTHS |= dict.fromkeys(("format", "format_map"), re.compile(r"\{[^{}:]*+:([^}]*+)"))


class Budget:
    def __init__(self) -> None:
        self._steps = self._characters = 0
        self._deadline = time.thread_time() + MAX_CPU_SECONDS

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
            raise _over(f"{MAX_STEPS:,} steps or {MAX_CPU_SECONDS} s")

    def allow(self, size: int) -> None:
        if size > MAX_CHARACTERS:
            raise _over(f"{MAX_CHARACTERS:,} characters")

    def spend(self, size: int) -> None:
        self.step()
        self.allow(size)
        self._characters += size
        if self._characters > MAX_TOTAL_CHARACTERS:
            raise _over(f"{MAX_TOTAL_CHARACTERS:,} characters of intermediate text")

    def charge(self, value: Any) -> Any:
        self.spend(len(value) if isinstance(value, str) else sum(self._measure(value)))
        return value

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuses a method, filter or operator whose cost would be too large to find out by running it."""
        if name in _WIDTHS and isinstance(subject, str | bytes):
            self._foresee_format(name, subject if isinstance(subject, str) else subject.decode("latin-1"), arguments)
        elif name in ("**", "round"):
            if any(isinstance(argument, int) and abs(argument) > MAX_INTEGER_BITS for argument in arguments):
                raise _over(f"{MAX_INTEGER_BITS} bits in a number")
        elif name == "*":
            for sequence, count in ((subject, *arguments), (*arguments, subject)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    self.allow(len(sequence) * count)
        elif name == "sum":
            if any(isinstance(argument, list | tuple) for argument in arguments):
                self.step(len(subject) * self._measure(subject)[1] // 256)
        elif name in _QUADRATIC and isinstance(subject, str | bytes):
            other = len(subject) * 64 if name in ("encode", "decode") else self._measure(arguments)[0]
            if len(subject) * other > _MAX_COMPARISONS:
                raise _over(f"{_MAX_COMPARISONS:,} comparisons in one operation")
        elif name in _WIDENING or name in _REPEATING:
            self._foresee_growth(name, subject, arguments)

    def _foresee_format(self, name: str, pattern: str, arguments: list[Any]) -> None:
        widths = " ".join(_WIDTHS[name].findall(pattern))
        if re.search(r"\d{4}|[*{]", widths):
            raise _over("999 for a field's width, which must be written as a number")
        fields = pattern.count("{" if name.startswith("format") else "%")
        largest = max((sum(self._measure(argument)) for argument in arguments), default=0)
        self.allow(fields * (largest + 999 * bool(widths)))

    def _foresee_growth(self, name: str, subject: Any, arguments: list[Any]) -> None:
        numbers = [abs(argument) for argument in arguments if isinstance(argument, int) and name in _WIDENING]
        texts = [argument for argument in arguments if not isinstance(argument, int | None)]
        if not numbers and not texts:
            return
        if name == "replace" and isinstance(subject, str) and texts and isinstance(texts[0], str):
            repeats = subject.count(texts.pop(0))
        elif name == "join":
            repeats = len(subject) if isinstance(subject, Sized) else 1
        elif name in ("indent", "expandtabs") and isinstance(subject, str):
            repeats = len(subject.splitlines()) + subject.count("\t")
        elif name == "tojson":
            repeats = 8 * self._measure(subject)[1] + 1  # an indent is written once for each level of depth
        else:
            repeats = sum(self._measure(subject)) if name in _REPEATING or name == "expandtabs" else 1
        self.allow(repeats * (sum(numbers) + self._measure(texts)[0]))

    def _measure(self, value: Any) -> tuple[int, int]:
        """The characters and the items in `value`, counting a shared part each time it occurs."""
        characters, items, pending = 0, 0, [value]
        while pending:
            item = pending.pop()
            if isinstance(item, str | bytes):
                characters += len(item)
            elif isinstance(item, int):
                if item.bit_length() > MAX_INTEGER_BITS:
                    raise _over(f"{MAX_INTEGER_BITS} bits in a number")
            elif isinstance(item, dict | list | tuple | set | MappingView):
                self.step(len(item) // 4 + 1)
                items += len(item)
                pending += [*item, *item.values()] if isinstance(item, Mapping) else item  # type: ignore[arg-type]
        return characters, items


def _over(limit: str) -> InputError:
    return InputError(f"the chat template passed its limit of {limit}; shorten the messages or use another template")
