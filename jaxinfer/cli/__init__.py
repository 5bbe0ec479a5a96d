"""The `jaxinfer` command. A command's module imports the library inside its function, so `--help` stays quick."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from jaxinfer.cli.options import expand_groups
from jaxinfer.cli.terminal import guarded_terminal
from jaxinfer.engine.interrupts import hearing_ctrl_c
from jaxinfer.errors import JaxinferError

# Each is a module of this package with a function of the same name.
COMMANDS = [
    "generate",
    "chat",
    "batch",
    "merge",
    "serve",
    "plan",
    "convert",
    "quality",
    "bench",
    "doctor",
]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"jaxinfer {version('jaxinfer')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Quantized LLM inference as a JAX package."""


for _name in COMMANDS:
    app.command(_name)(expand_groups(getattr(importlib.import_module(f"{__name__}.{_name}"), _name)))


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # a console without the character must not lose the answer
    with warnings.catch_warnings(), hearing_ctrl_c(), guarded_terminal():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="jaxinfer")
        except SystemExit as stop:
            return int(stop.code or 0)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
            return 141
        except (JaxinferError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0
