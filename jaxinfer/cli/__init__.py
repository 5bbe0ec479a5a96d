"""The `jaxinfer` command. A command's module imports the library inside its function, so `--help` stays quick."""

import importlib
import inspect
import io
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from jaxinfer.cli.command import Command
from jaxinfer.cli.options import expand_groups
from jaxinfer.cli.terminal import guarded_terminal
from jaxinfer.engine.interrupts import hearing_ctrl_c
from jaxinfer.errors import JaxinferError

# Each is a module of this package with a function of the same name. Beside it is the example in its help.
COMMANDS = {
    "generate": 'model.gguf "Why is the sky blue?" --max-tokens 200',
    "chat": "model.gguf --context 100k --kv-cache q4",
    "batch": "model.gguf reviews.csv answers.jsonl --template 'Summarize: {text}'",
    "merge": "part-0.jsonl part-1.jsonl --output answers.jsonl",
    "serve": "model.gguf --port 8000 --context 32k",
    "plan": "model.gguf --memory 8GiB --context 100k",
    "convert": "owner/repo model.gguf --quantize q4_k_m",
    "quality": "model.gguf book.txt",
    "bench": "model.gguf --rows prefill-512,decode-1",
    "doctor": "--only attention",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"jaxinfer {version('jaxinfer')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Quantized LLM inference as a JAX package."""


for _name, _example in COMMANDS.items():
    _function = expand_groups(getattr(importlib.import_module(f"{__name__}.{_name}"), _name))
    # Click does not wrap a paragraph that starts with \b.
    _help = f"{inspect.getdoc(_function)}\n\n\b\nExample:\n  jaxinfer {_name} {_example}"
    app.command(_name, cls=Command, help=_help)(_function)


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
