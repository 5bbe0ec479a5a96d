"""Feeds rows to the engine and saves each as it finishes. A dry run only checks them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxinfer.batch.answers.base import Answers, Work
from jaxinfer.batch.inputs import Item
from jaxinfer.batch.output import Output
from jaxinfer.batch.state import MAX_PROBLEMS, BatchSummary, Done, State, summarize
from jaxinfer.engine.requests import Task
from jaxinfer.errors import CapacityError, InputError, JaxinferError

if TYPE_CHECKING:
    from jaxinfer.engine.core import BaseEngine

PROBATION_ROWS = 100
WINDOW = 256  # sequences that wait their turn, among which the scheduler groups those with a common prefix
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} rows{postfix}, {remaining} left"


def progress_bar(total: int, initial: int, progress: bool | None) -> tqdm:
    hidden = None if progress is None else not progress
    return tqdm(total=total, initial=initial, disable=hidden, bar_format=_BAR, smoothing=0, leave=False)


class Runner:
    """`probation` is the positions that must not all fail. Rows that may pass `longest` tokens are left unfinished."""

    def __init__(self, answers: Answers, state: State, output: Output, probation: range, longest: int) -> None:
        self._answers, self._state, self._output = answers, state, output
        self._probation, self._longest = probation, longest
        self._live: dict[Task, Work] = {}
        self._first_left: Work | None = None
        self.rows, self.tokens, self.seconds = 0, 0, 0.0

    def run(self, engine: "BaseEngine", items: Iterable[Item], bar: tqdm) -> None:
        self._bar, self._began = bar, time.perf_counter()
        self._check_probation()
        with closing(engine.run(self._tasks(items), WINDOW)) as ended:
            for task in ended:
                engine.check_open()  # a closed engine fails rows through no fault of theirs
                work = self._live.pop(task)
                self._save(*self._answers.finished(work))
        if left := self._first_left:
            raise CapacityError(
                f"line {left.item.row.line} may reach {left.task.limit:,} tokens, and the memory that is free "
                f"now gives the job's results only up to {self._longest:,}. The shorter rows are finished; free some "
                "memory and run it again"
            )

    def _tasks(self, items: Iterable[Item]) -> Iterator[Task]:
        for item in items:
            try:
                work = self._answers.start(item)
            except JaxinferError as error:
                self._save(*self._answers.failed(item, str(error)))
                continue
            if work.task.limit > self._longest:
                self._first_left = self._first_left or work
            else:
                self._live[work.task] = work
                yield work.task

    def _save(self, done: Done, line: bytes) -> None:
        self._state.add(done, line)
        self._output.catch_up(done.position)
        self.rows, self.tokens = self.rows + 1, self.tokens + done.completion_tokens
        self.seconds = time.perf_counter() - self._began
        count, unit = (self.tokens, "tokens") if self.tokens else (self.rows, "rows")
        self._bar.set_postfix_str(f"{count / self.seconds:,.1f} {unit}/s", refresh=False)
        self._bar.update()
        if done.status == "error" and done.position in self._probation:
            self._check_probation()

    def _check_probation(self) -> None:
        if self._state.totals(self._probation)["error"][0] == PROBATION_ROWS:
            first = summarize(self._state, self._output.path, self._probation).problems[0]
            raise InputError(
                f"the first {PROBATION_ROWS} rows all failed, so the job has stopped; correct the cause and run it "
                f"again, or give --keep-going. The first is {first}"
            )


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
        length = len(work.task.prompt)
        prompt_tokens, longest = prompt_tokens + length, max(longest, length)
        most_tokens += (work.task.limit - length) * len(work.task.answers)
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
