"""`jaxinfer doctor`: whether this machine computes what the reference, or another machine, does."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from jaxinfer.cli.options import JsonFlag, WeightFlags
from jaxinfer.display import split_names
from jaxinfer.errors import InputError

_LOADING = {"model", "quantize", "revision"}
# The flags that go with each mode. None is the check of this machine.
_FLAGS = {
    None: {"only", "backend", "threads", "progress"},
    "target": {"only", "backend", "progress", *_LOADING},
    "save": {"tokenizer", "backend", "threads", "progress", *_LOADING},
    "compare": {"backend", "threads", "progress", *_LOADING},
}


def doctor(
    only: Annotated[list[str] | None, Option(help="Only these rows, such as attention,matmul:Q4_K,model.")] = None,
    target: Annotated[str | None, Option(help="Compile for an absent card (sm_86, rtx4060), or lower for tpu.")] = None,
    model: Annotated[str | None, Option(help="The model for --save, --compare or --target.")] = None,
    save: Annotated[Path | None, Option(help="Record the model's logits and layers in this file.")] = None,
    compare: Annotated[Path | None, Option(help="Check the model against a file that --save wrote.")] = None,
    as_json: JsonFlag = False,
    *,
    loading: WeightFlags,
) -> None:
    """List the devices, and check every kernel and a tiny model on each against the reference."""
    modes = [name for name, value in (("target", target), ("save", save), ("compare", compare)) if value is not None]
    options: dict[str, Any] = loading.given()
    options |= {"only": split_names(only)} if only else {}
    _check_flags(modes, [*options, *(["model"] if model is not None else [])])
    from jaxinfer.tools.doctor import absent, checkup, portability, report

    if target is not None:
        found, lines = absent.check_target(target, model, **options), report.target_lines
    elif compare is not None:
        found, lines = portability.compare(model, compare.expanduser(), **options), report.compared_lines
    elif save is not None and model is not None:
        found, lines = portability.save(model, save.expanduser(), **options), report.saved_lines
    else:
        found, lines = checkup.check_machine(**options), report.machine_lines
    print(report.to_json(found) if as_json else "\n".join(lines(found)))
    if not found["ok"]:
        raise Exit(1)


def _check_flags(modes: list[str], given: list[str]) -> None:
    if len(modes) > 1:
        raise InputError(f"--{modes[0]} and --{modes[1]} are separate runs; give one of them")
    mode = modes[0] if modes else None
    for flag in given:
        if flag not in _FLAGS[mode]:
            fitting = " or ".join(f"--{other}" for other, flags in _FLAGS.items() if other and flag in flags)
            raise InputError(f"--{flag} does not go with --{mode}" if mode else f"--{flag} needs {fitting}")
    if mode == "save" and "model" not in given:
        raise InputError("--save needs --model, the model to record")
    if mode == "target" and "model" not in given and (flags := _LOADING.intersection(given)):
        raise InputError(f"--{min(flags)} needs --model")
