"""Reading turns and showing answers, on a terminal or through pipes."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from jaxinfer.errors import InputError

# A model's text must not be able to drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def read_turns() -> Iterator[str]:
    """On a terminal, edited lines with history, a paste being one turn. From a pipe, a turn for each line."""
    if not sys.stdin.isatty():
        yield from _piped_lines()
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: Any) -> None:
        # Where a terminal does not mark a paste, the rest of it is already waiting behind this key.
        if any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # drops the line being typed
            continue
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """UTF-8, or the marked UTF-16 that PowerShell writes. Each line is passed on as it arrives."""
    data = cast(io.BufferedReader, sys.stdin.buffer)
    encoding = "utf-16" if data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    cast(io.TextIOWrapper, sys.stdin).reconfigure(encoding=encoding, errors="strict", newline=None)
    try:
        yield from (line.rstrip("\n") for line in sys.stdin)
    except UnicodeError:
        raise InputError("stdin is not UTF-8 text; save it as UTF-8") from None


class Screen:
    """Answers go to stdout. Reasoning and notes go to stderr, dimmed."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def write(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._in_reasoning = True
            _print(reasoning, sys.stderr, dim=True)
        if text:
            self._leave_reasoning("\n\n")
            _print(text, sys.stdout)

    def end_answer(self) -> None:
        self._leave_reasoning("\n")
        _print("\n", sys.stdout)

    def note(self, text: str) -> None:
        _print(text, sys.stderr, dim=True)
        _print("\n", sys.stderr)

    def _leave_reasoning(self, gap: str) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            _print(gap, sys.stderr)


def _print(text: str, stream: TextIO, dim: bool = False) -> None:
    if stream.isatty():
        text = text.translate(_CONTROLS)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", file=stream, flush=True)
