"""What a job reports when it ends."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jaxinfer.batch.state import State

MAX_PROBLEMS = 100


@dataclass(frozen=True)
class BatchSummary:
    """Counts cover the whole job or shard, earlier runs included. After a dry run they cover the checked rows."""

    output: str
    rows: int
    finished: int  # with or without an error
    errors: int
    cut_by_length: int
    prompt_tokens: int
    completion_tokens: int  # after a dry run, the most that the job can generate
    problems: list[str]  # the first 100 errors
    ran: int = 0  # rows that this call finished
    seconds: float = 0.0  # that it took for them, without loading
    tokens_per_second: float = 0.0  # that it generated
    first_prompt: str | None = None  # after a dry run
    longest_prompt: int | None = None  # after a dry run, in tokens


def summarize(state: State, output: Path, positions: range) -> BatchSummary:
    totals = state.totals(positions)
    finished, prompt_tokens, completion_tokens = map(sum, zip(*totals.values(), strict=True))
    errors, cut = totals["error"][0], totals["length"][0]
    problems = [_message(line) for _, line in islice(state.rows(positions, "error"), MAX_PROBLEMS)]
    return BatchSummary(str(output), len(positions), finished, errors, cut, prompt_tokens, completion_tokens, problems)


def _message(line: bytes) -> str:
    try:
        error = json.loads(line)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, TypeError, KeyError, RecursionError):
        return "a damaged row"
