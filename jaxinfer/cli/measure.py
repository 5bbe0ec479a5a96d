"""`jaxinfer bench` and `jaxinfer quality`: a model's speed on this machine, and the error that each cache adds."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxinfer.cli.options import JsonFlag, ModelArgument, WeightFlags
from jaxinfer.display import check_plot, split_names
from jaxinfer.tools.bench.rows import DECODE_STEPS, ROW_HELP, parse_row


def bench(
    model: ModelArgument,
    rows: Annotated[
        list[str] | None, Option(help=f"Comma-separated: {ROW_HELP}. Default: the usual ones that the model allows.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each row.")] = 3,
    steps: Annotated[int, Option(min=1, help="Tokens per sequence in decode and depth rows.")] = DECODE_STEPS,
    memory: Annotated[str | None, Option(help="Plan for this much device memory, such as 8GiB.")] = None,
    expert_placement: Annotated[str | None, Option(help="Where experts live: auto, device or host.")] = None,
    plot: Annotated[Path | None, Option(help="Draw speed against depth and batch in a PNG, SVG or PDF file.")] = None,
    as_json: JsonFlag = False,
    *,
    loading: WeightFlags,
) -> None:
    """Measure prefill and decode speed, time to the first token, and peak memory."""
    chosen = [parse_row(name) for name in split_names(rows or [])]
    if plot:
        check_plot(plot)
    from jaxinfer.tools.bench.report import format_report, plot_report
    from jaxinfer.tools.bench.runner import run_suite

    planning = {"memory": memory, "expert_placement": expert_placement}
    options = loading.given() | {name: value for name, value in planning.items() if value}
    report = run_suite(model, chosen, rounds=rounds, steps=steps, options=options)
    print(json.dumps(report, indent=2) if as_json else format_report(report))
    if plot:
        plot_report(report, plot)


def quality(
    model: ModelArgument,
    text: Annotated[Path, Argument(help="A text file like those that the model will read.")],
    kv_cache: Annotated[
        list[str] | None, Option(help="Formats to compare, such as q8,q4. Default: all; with --reference, f16.")
    ] = None,
    reference: Annotated[str | None, Option(help="Compare with these weights, usually the float ones.")] = None,
    tokens: Annotated[int | None, Option(help="Tokens to score from the text's start. Default: 8192.")] = None,
    window: Annotated[int | None, Option(help="Tokens between restarts of the cache. Default: 2048.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the figures by depth in a PNG, SVG or PDF file.")] = None,
    as_json: JsonFlag = False,
    *,
    loading: WeightFlags,
) -> None:
    """Measure perplexity, and how far each cache format moves the predictions from f16's."""
    if plot:
        check_plot(plot)
    from jaxinfer.tools.quality.measure import measure_quality
    from jaxinfer.tools.quality.report import format_report, plot_report

    caches = split_names(kv_cache or [])
    report = measure_quality(
        model, text, kv_caches=caches, reference=reference, tokens=tokens, window=window, **loading.given()
    )
    print(json.dumps(report, indent=2) if as_json else format_report(report))
    if plot:
        plot_report(report, plot)
