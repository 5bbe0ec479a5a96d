"""Checks every row as the job would, without weights and without writing anything."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxinfer.batch.answers import Answers
from jaxinfer.batch.runner import length_of
from jaxinfer.batch.spool import Item
from jaxinfer.batch.summary import MAX_PROBLEMS, BatchSummary
from jaxinfer.errors import JaxinferError, UnsupportedError, warn_once


def check_backend(options: Mapping[str, Any]) -> None:
    """A device that is missing only warns, since rows are often checked on one machine and run on another."""
    from jaxinfer.backends.dispatch import choose_backend
    from jaxinfer.planner.budget import claim_device_memory
    from jaxinfer.runtime.devices import count_devices

    if options.get("backend") is None and options.get("threads") is None:
        return
    counts = count_devices(options.get("devices"), options.get("replicas"))
    claim_device_memory(options.get("memory"), *counts)  # only the first use of a card can, and the job may follow this
    try:
        choose_backend(options.get("backend") or "auto", options.get("threads"))
    except UnsupportedError as error:
        warn_once(f"the job would be refused on this machine: {error}")


def check_rows(answers: Answers, items: Iterable[Item], output: Path, bar: tqdm) -> BatchSummary:
    rows = errors = prompt_tokens = most_tokens = longest = 0
    problems: list[str] = []
    first = None
    for item in items:
        rows += 1
        bar.update()
        try:
            work = answers.start(item)
        except JaxinferError as error:
            errors += 1
            problems += [f"line {item.row.line}: {error}"][: MAX_PROBLEMS - len(problems)]
            continue
        first = work.text() if first is None else first
        length = len(work.request.prompt)
        prompt_tokens, longest = prompt_tokens + length, max(longest, length)
        most_tokens += (length_of(work.request) - length) * len(work.request.sequences)
    return BatchSummary(
        str(output),
        rows,
        0,
        errors,
        0,
        prompt_tokens,
        most_tokens,
        problems,
        first_prompt=first,
        longest_prompt=longest,
    )
