"""Reading turns and showing answers, on a terminal or through pipes."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from jaxinfer.errors import InputError

# Control characters but for tab and newline, and lone surrogates, which a stream may write as raw bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# A progress bar starts a write with a carriage return, and moves up in a write of its own.
_BAR_MOVES = re.compile(r"\r|(\x1b\[A)+\Z|")


def visible(text: str) -> str:
    """With control characters spelled out, as in \\x1b, so that the text cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _GuardedTerminal:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        moves = _BAR_MOVES.match(text)
        assert moves is not None
        self.unguarded.write(moves[0] + visible(text[moves.end() :]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


@contextmanager
def guarded_terminal() -> Iterator[None]:
    """Whatever any command or library prints to a terminal goes through `visible`. Files and pipes are left alone."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream and stream.isatty():
                stack.enter_context(redirect(cast(TextIO, _GuardedTerminal(stream))))
        yield


def _unguarded(stream: TextIO) -> TextIO:
    """For jaxinfer's own escape codes."""
    return stream.unguarded if isinstance(stream, _GuardedTerminal) else stream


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

    output = create_output(_unguarded(sys.stdout if sys.stdout.isatty() else sys.stderr))
    session = PromptSession[str]("> ", key_bindings=keys, output=output)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # drops the line being typed
            continue
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """UTF-8, or the UTF-16 that PowerShell writes. Each line is passed on as it arrives."""
    encoding = json.detect_encoding(cast(io.BufferedReader, sys.stdin.buffer).peek(4))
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
        text = _CONTROLS.sub("", text)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", file=_unguarded(stream), flush=True)
