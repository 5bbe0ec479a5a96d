"""Runs one task in this process, and tells the supervisor what it yields, a line of JSON each."""

import json
import os
import pickle
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from jaxinfer.errors import JaxinferWarning


class Result(NamedTuple):
    """One cell of a section's table."""

    section: str
    row: str
    column: str
    text: str
    passed: bool = True


class Turn(NamedTuple):
    """Asks for the machine, with every other job ended or paused, until the task's next `Turn` or its end."""

    after: str | None = None  # a job that must have ended first


Events = Iterator[Result | Turn]


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def attempt(section: str, row: str, column: str, check: Callable[..., tuple[str, bool]], *arguments: Any) -> Result:
    """`check` gives a cell's text and whether it passed. An exception fails that cell alone."""
    try:
        text, passed = check(*arguments)
    except Exception as error:  # a compiler can fail in any way
        traceback.print_exc()
        text, passed = describe_error(error), False
    return Result(section, row, column, text, bool(passed))


def run(name: str, task: str, arguments: dict[str, Any], channel: TextIO) -> None:
    def send(event: Result | Turn) -> None:
        channel.write(json.dumps([type(event).__name__, *event]) + "\n")
        channel.flush()

    def show_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
        print(f"{category.__name__}: {message}", file=sys.stderr)
        if issubclass(category, JaxinferWarning):  # the reference may have run in a kernel's place
            send(Result("problems", name, "", f"warned: {str(message)[:300]}", False))

    warnings.showwarning = show_warning
    try:
        for event in pkgutil.resolve_name(task)(**arguments) or ():
            send(event)
            if isinstance(event, Turn) and not sys.stdin.readline():
                sys.exit("the supervisor has ended")
    except Exception as error:
        traceback.print_exc()
        send(Result("problems", name, "", describe_error(error), False))
        sys.exit(1)


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    name, task, arguments = sys.argv[1:]
    run(name, task, pickle.loads(bytes.fromhex(arguments)), channel)
