"""A command whose help groups its flags, and which knows what other engines call them."""

from collections import defaultdict
from typing import Any

from typer import Exit
from typer.core import TyperCommand

from jaxinfer.sampling_params import OTHER_ENGINES_NAMES

# llama.cpp's and vLLM's flags, and ours for the same thing.
_OUR_FLAG = {
    **{f"--{theirs}".replace("_", "-"): f"--{ours}".replace("_", "-") for theirs, ours in OTHER_ENGINES_NAMES.items()},
    **dict.fromkeys(("-c", "--ctx-size", "--max-model-len"), "--context"),
    **dict.fromkeys(("-ngl", "--n-gpu-layers", "--gpu-layers"), "--device-layers"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v", "--kv-cache-dtype"), "--kv-cache"),
    **dict.fromkeys(("-np", "--parallel", "--max-num-seqs"), "--max-batch"),
    **dict.fromkeys(("-tp", "--tensor-parallel-size"), "--devices"),
}


class Command(TyperCommand):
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
            if hints and not isinstance(error, Exit):
                ctx.fail("; ".join(hints))
            raise
