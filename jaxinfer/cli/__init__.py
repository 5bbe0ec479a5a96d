"""The `jaxinfer` command. A command's module imports the library inside its function, so `--help` stays quick."""

import inspect
import io
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from jaxinfer.cli import batch, chat, convert, doctor, generate, measure, plan, serve
from jaxinfer.cli.options import expand_groups
from jaxinfer.cli.terminal import guarded_terminal
from jaxinfer.errors import JaxinferError
from jaxinfer.process import hearing_ctrl_c
from jaxinfer.sampling_params import OTHER_ENGINES_NAMES

# llama.cpp's and vLLM's flags, and ours for the same thing.
_OUR_FLAG = {
    **{f"--{theirs}".replace("_", "-"): f"--{ours}".replace("_", "-") for theirs, ours in OTHER_ENGINES_NAMES.items()},
    **dict.fromkeys(("-c", "--ctx-size", "--max-model-len"), "--context"),
    **dict.fromkeys(("-ngl", "--n-gpu-layers", "--gpu-layers"), "--device-layers"),
    **dict.fromkeys(("--cpu-moe", "--n-cpu-moe"), "--expert-placement"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v", "--kv-cache-dtype"), "--kv-cache"),
    **dict.fromkeys(("-np", "--parallel", "--max-num-seqs"), "--max-batch"),
    **dict.fromkeys(("-tp", "--tensor-parallel-size"), "--devices"),
}
# Each command, and the example in its help.
COMMANDS: dict[Callable[..., None], str] = {
    generate.generate: 'model.gguf "Why is the sky blue?" --max-tokens 200',
    chat.chat: "model.gguf --context 100k --kv-cache q4",
    batch.batch: "model.gguf reviews.csv answers.jsonl --template 'Summarize: {text}'",
    batch.merge: "part-0.jsonl part-1.jsonl --output answers.jsonl",
    serve.serve: "model.gguf --port 8000 --context 32k",
    plan.plan: "model.gguf --memory 8GiB --context 100k",
    convert.convert: "owner/repo model.gguf --quantize q4_k_m",
    measure.quality: "model.gguf book.txt",
    measure.bench: "model.gguf --rows prefill-512,decode-1",
    doctor.doctor: "--only attention",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Command(TyperCommand):
    """Its help groups its flags, and it knows what other engines call them."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for heading in sorted(sections, key=lambda heading: heading not in ("Arguments", "Options")):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Their flags count only once parsing has failed, since one of those words may be a prompt or a value."""
        given = [argument.partition("=")[0] for argument in args]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export its class of usage errors
            own = {flag for parameter in self.params for flag in parameter.opts}
            hints = [f"{flag} is called {_OUR_FLAG[flag]} here" for flag in given if _OUR_FLAG.get(flag) in own]
            if hints and not isinstance(error, typer.Exit):
                ctx.fail("; ".join(hints))
            raise


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"jaxinfer {version('jaxinfer')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Quantized LLM inference as a JAX package."""


for _command, _example in COMMANDS.items():
    _name, _function = _command.__name__, expand_groups(_command)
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
