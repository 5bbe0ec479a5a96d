"""`jaxinfer batch`, a resumable job, and `jaxinfer merge`, which joins its shards."""

import functools
import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from jaxinfer.cli.options import JsonFlag, ModelArgument, ModelFlags, PromptFlags, SamplingFlags
from jaxinfer.cli.terminal import visible
from jaxinfer.errors import InputError

if TYPE_CHECKING:
    from jaxinfer.batch.state import BatchSummary

SOME_ROWS_FAILED, INTERRUPTED = 3, 130
SHOWN_PROBLEMS = 5
_kind = functools.partial(Option, rich_help_panel="In place of generating")


def batch(
    model: ModelArgument,
    input: Annotated[str, Argument(help="JSON, OpenAI's batch format, CSV, TSV, .xlsx, Parquet or plain lines.")],
    output: Annotated[str, Argument(help="A JSON Lines file. The job's state is kept beside it.")],
    template: Annotated[str | None, Option(help="Make each prompt from its row, as in 'Summarize: {text}'.")] = None,
    labels: Annotated[
        list[str] | None, _kind(help="Classify each row: labels with commas between them, or as a JSON list.")
    ] = None,
    embed: Annotated[bool, _kind("--embed", help="Write each row's embedding.")] = False,
    pooling: Annotated[str | None, _kind(help="For --embed: mean or last. Default: the model's own.")] = None,
    dimensions: Annotated[int | None, _kind(help="For --embed: keep only this many.")] = None,
    rerank: Annotated[
        str | None, _kind(metavar="QUERY", help="Score each row against this query, or its own, as in '{question}'.")
    ] = None,
    instruction: Annotated[str | None, _kind(help="For --rerank, or to --embed queries: describes the task.")] = None,
    format: Annotated[str | None, Option(help="jsonl, json, csv, tsv or lines. Default: by the suffix.")] = None,
    encoding: Annotated[str | None, Option(help="The input's, such as cp1252. Default: UTF-8 or UTF-16.")] = None,
    keep: Annotated[list[str] | None, Option(help="This field is data, whatever its name. Repeatable.")] = None,
    limit: Annotated[int | None, Option(help="Run only the first rows; the full job continues from them.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run one part of the input, from 0/N to N-1/N.")] = None,
    redo: Annotated[
        list[str] | None, Option(help="errors, length or both: rerun those rows with new settings.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check every row, without weights.")] = False,
    keep_going: Annotated[
        bool, Option("--keep-going", help="Go on even if the first 100 rows all fail, or some cannot be decoded.")
    ] = False,
    prefix: Annotated[
        list[str] | None, Option(metavar="FILE", help="Load a prefix that save_prefix wrote. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
    *,
    prompting: PromptFlags,
    sampling: SamplingFlags,
    loading: ModelFlags,
) -> None:
    """Answer, label, embed or rerank every row of a file. After any interruption, the same command resumes.

    --max-tokens defaults to 1024 and --seed to 0. The exit status is 3 if the job ran and some rows have errors.
    """
    prompting.as_chat(has_template=False)  # refuses contradictory flags
    try:
        from jaxinfer.batch.run import run_batch

        summary = run_batch(
            model,
            input,
            output,
            sampling.params(),
            template=template,
            system=prompting.system,
            raw=prompting.raw,
            template_args=prompting.arguments(),
            labels=[label for given in labels for label in _split_labels(given)] if labels else None,
            embed=embed,
            pooling=pooling,
            dimensions=dimensions,
            rerank=rerank,
            instruction=instruction,
            format=format,
            encoding=encoding,
            keep=keep or [],
            limit=limit,
            shard=shard,
            redo=redo,
            dry_run=dry_run,
            keep_going=keep_going,
            prefix=prefix,
            **loading.given(),
        )
    except KeyboardInterrupt:
        print("Interrupted. Finished rows are kept, and the same command resumes.", file=sys.stderr)
        raise Exit(INTERRUPTED) from None
    if dry_run and not as_json:
        print(visible(_dry_report(summary)))
        raise Exit(SOME_ROWS_FAILED if summary.errors else 0)
    report(summary, as_json, dry_run)


def _split_labels(given: str) -> list[str]:
    """Only a JSON list can hold a label with a comma, or with a space at either end."""
    if not given.lstrip().startswith("["):
        return [label.strip() for label in given.split(",")]
    try:
        return list(json.loads(given))
    except (ValueError, RecursionError):
        raise InputError(
            f"""--labels takes yes,no or a JSON list such as '["yes", "no"]', not {given!r:.80}"""
        ) from None


def report(summary: "BatchSummary", as_json: bool, dry_run: bool = False) -> None:
    """Prints the summary and sets the exit status."""
    if as_json:
        print(json.dumps(asdict(summary)))
    if not dry_run:
        print(*_problems(summary, SHOWN_PROBLEMS), _totals(summary), sep="\n", file=sys.stderr)
    if summary.errors:
        raise Exit(SOME_ROWS_FAILED)


def _problems(summary: "BatchSummary", most: int) -> list[str]:
    shown = summary.problems[:most]
    return shown + [f"... and {summary.errors - len(shown):,} more"] * (summary.errors > len(shown))


def _totals(summary: "BatchSummary") -> str:
    parts = [
        f"{summary.finished:,} of {summary.rows:,} rows in {summary.output}",
        f"{summary.errors:,} with errors" + " (--redo errors)" * bool(summary.errors),
        f"{summary.cut_by_length:,} cut by length" + " (--redo length --max-tokens N)" * bool(summary.cut_by_length),
        f"{summary.prompt_tokens:,} prompt and {summary.completion_tokens:,} generated tokens",
    ]
    if summary.ran:
        speed = f", {summary.tokens_per_second:,.1f} tokens/s" * bool(summary.tokens_per_second)
        parts.append(f"ran {summary.ran:,} rows in {summary.seconds:,.1f} s{speed}")
    return " | ".join(parts)


def _dry_report(summary: "BatchSummary") -> str:
    first = [] if summary.first_prompt is None else ["First prompt:", summary.first_prompt, "-" * 40]
    totals = (
        f"{summary.rows:,} rows | {summary.errors:,} with errors | {summary.prompt_tokens:,} prompt tokens, "
        f"{summary.longest_prompt:,} in the longest | at most {summary.completion_tokens:,} generated tokens"
    )
    return "\n".join([*first, *_problems(summary, len(summary.problems)), totals])


def merge(
    shards: Annotated[list[str], Argument(help="Every shard's output, in any order, each with its state beside it.")],
    output: Annotated[str, Option("--output", "-o", help="The file to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Join the shards of a batch job into the output of one run."""
    from jaxinfer.batch.merge import merge_shards

    report(merge_shards(shards, output), as_json)
