"""Lists of names, tables and plots for the commands that report figures."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxinfer.errors import InputError, UnsupportedError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def split_names(options: Iterable[str]) -> list[str]:
    """Flattens repeated and comma-separated options, dropping repeats."""
    return list(dict.fromkeys(name for option in options for name in option.replace(",", " ").split()))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal. Every column but the first is aligned right."""
    lengths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * lengths[0], *("-" * (length - 1) + ":" for length in lengths[1:])]

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join([cells[0].ljust(lengths[0]), *map(str.rjust, cells[1:], lengths[1:])]) + " |"

    return "\n".join(map(line, [header, rule, *rows]))


def check_plot(path: Path) -> None:
    """Fails before a long measurement instead of after it."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"cannot plot to {path}: its name must end in one of {', '.join(PLOT_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot plot to {path}: give a file name in a folder that exists and is writable")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnsupportedError("a plot needs matplotlib: pip install matplotlib") from None


@contextmanager
def save_plot(path: Path, title: str, panels: int) -> Iterator[Sequence[Any]]:
    """Yields axes side by side, and saves the figure afterwards."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(8, 4 * panels), 4), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True, parse_math=False)
    yield list(figure.subplots(1, panels, squeeze=False)[0])
    try:
        figure.savefig(path, format=path.suffix[1:].lower())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
