"""Runs tasks a step at a time: the scheduler plans, the runner computes, and the tasks record."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from jaxinfer.engine.interrupts import uninterrupted
from jaxinfer.engine.prompts import Prompts
from jaxinfer.engine.requests import NOT_FINITE, Task, token_logprob
from jaxinfer.errors import InputError
from jaxinfer.forks import inherited_jax, refuse_if_forked
from jaxinfer.runtime.runner import Runner
from jaxinfer.runtime.synthetic import fill_randomly
from jaxinfer.scheduling.pages import PageStore
from jaxinfer.scheduling.plan import Sequence, Span
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.speculation import Speculator

SLICE_SECONDS = 0.12  # one dispatch: long enough to hide the host's work, short enough to stream, stop and admit
WINDOW = 1024  # sequences that `run` holds at once, beyond those that can run
T = TypeVar("T", bound=Task)
Outcome = TypeVar("Outcome")


class BaseEngine(ABC):
    """Any thread may `add`, `cancel` and `step`. Steps take turns, and each advances everybody's tasks.

    Whatever holds the turn runs `uninterrupted`, so Ctrl-C neither leaks it nor harms another thread's tasks.
    """

    def __init__(self, prompts: Prompts, rows: int) -> None:
        self.prompts = prompts
        self.rows = rows  # sequences that can run at once
        self.closed = False
        self._turn = threading.Lock()

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def add(self, task: Task) -> None: ...

    @abstractmethod
    def cancel(self, task: Task, error: str = "cancelled") -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _step(self) -> list[Task]: ...

    def step(self) -> list[Task]:
        """Runs one step if there is work, and returns the tasks that have advanced or ended."""
        refuse_if_forked()
        return self._in_turn(self._step)

    def wait(self, ready: Callable[[], object]) -> None:
        """Steps until `ready()`, which another thread's steps may bring about too."""
        refuse_if_forked()
        caller_waits = True

        def keep_stepping() -> None:
            while caller_waits and not ready():
                if self._turn.acquire(timeout=0.01):
                    try:
                        if caller_waits and not ready():
                            self._step()
                    finally:
                        self._turn.release()

        try:
            if not ready():
                uninterrupted(keep_stepping)
        finally:
            caller_waits = False

    def run(self, tasks: Iterable[T], window: int = WINDOW) -> Generator[T, None, None]:
        """Yields tasks as they end, taking new ones only as places come free. Closing it cancels the rest."""
        tasks, live = iter(tasks), dict[T, None]()
        room = self.rows + window
        try:
            while True:
                while room > 0 and (task := next(tasks, None)) is not None:
                    live[task] = None
                    room -= len(task.sequences)
                    self.add(task)
                if not live:
                    return
                self.wait(lambda: any(task.done for task in live))
                for task in [task for task in live if task.done]:
                    del live[task]
                    room += len(task.sequences)
                    yield task
        finally:
            for task in live:
                self.cancel(task)

    def close(self) -> None:
        if inherited_jax():  # the step under way, if any, is the parent's and never ends here
            self.closed = True
        else:
            self._in_turn(self._close)

    def _in_turn(self, work: Callable[[], Outcome]) -> Outcome:
        def take_turn() -> Outcome:
            with self._turn:
                return work()

        return uninterrupted(take_turn)

    def check_open(self) -> None:
        refuse_if_forked()
        if self.closed:
            raise InputError("this LLM has been closed; create a new one")


class Engine(BaseEngine):
    """One copy of a model, with its cache and scheduler."""

    def __init__(self, runner: Runner, prompts: Prompts, prefix_cache: bool, speculator: Speculator | None) -> None:
        super().__init__(prompts, runner.sizes.rows)
        self.runner, self.speculator = runner, speculator
        self.prefix_cache = prefix_cache
        self.scheduler = self._new_scheduler()
        self.tasks: dict[Task, None] = {}
        self._inbox: deque[tuple[Task, str | None]] = deque()  # to add, or to end with this error
        self._step_seconds = SLICE_SECONDS

    @property
    def busy(self) -> bool:
        return bool(self.tasks or self._inbox)

    def add(self, task: Task) -> None:
        if not task.done:
            self._inbox.append((task, None))

    def cancel(self, task: Task, error: str = "cancelled") -> None:
        """Ends a task with an error and frees its pages: now, or after the step that is under way."""
        if not task.done:
            self._inbox.append((task, error))
            if not self._turn.locked():
                uninterrupted(self._read_inbox_if_idle)

    def with_pages(self, work: Callable[[PageStore], Outcome]) -> Outcome:
        """Runs `work` on the pages, with none of them held and no step under way."""

        def paused() -> Outcome:
            self.check_open()
            self.scheduler.preempt_all()
            try:
                return work(self.scheduler.store)
            except BaseException:
                self._recover(consistent=True)
                raise

        refuse_if_forked()
        return self._in_turn(paused)

    def _close(self) -> None:
        if not self.closed:
            self._read_inbox()
            self._abandon("the LLM was closed")
            self.closed = True
            self.runner.close()
            if self.speculator:
                self.speculator.close()

    def _read_inbox_if_idle(self) -> None:
        if self._turn.acquire(blocking=False):
            try:
                self._read_inbox()
            finally:
                self._turn.release()

    def _new_scheduler(self) -> Scheduler:
        sizes = self.runner.sizes
        store = PageStore(sizes.format, sizes.pages, sizes.batch_pages, sizes.idle_pages, self.prefix_cache)
        return Scheduler(store, sizes.rows, sizes.chunk)

    def _read_inbox(self) -> list[Task]:
        ended = []
        while self._inbox:
            task, error = self._inbox[0]
            if error is None and not task.done:
                self.tasks[task] = None
                for sequence in task.sequences:
                    self.scheduler.add(sequence)
            else:
                if not task.done:
                    task.fail(str(error))
                for sequence in task.sequences:
                    self.scheduler.remove(sequence)
                self.tasks.pop(task, None)
                ended.append(task)
            self._inbox.popleft()
        return ended

    def _step(self) -> list[Task]:
        self.check_open()
        consistent = False  # true while only the device works, so that a failure there leaves the tasks whole
        try:
            ended, spans = self._read_inbox(), self.scheduler.schedule()
            if not spans:
                return ended
            consistent = True
            record = self._run(spans)
            consistent = False
            record()
            advanced = dict.fromkeys(span.sequence.owner.task for span in spans)
            for task in advanced:
                if task.done:
                    del self.tasks[task]
            return [*ended, *advanced, *self._read_inbox()]
        except BaseException:
            self._recover(consistent)
            raise

    def _recover(self, consistent: bool) -> None:
        """Sequences start again from their cached pages, since a lost step may have written past their tails."""
        if self.speculator:
            self.speculator.recover()
        survived = self.runner.recover()
        if not consistent:
            return self._abandon("a step of the engine failed")
        self.scheduler.preempt_all()
        if not survived:
            self.scheduler.store = self._new_scheduler().store

    def _abandon(self, error: str) -> None:
        tasks, self.tasks, self.scheduler = self.tasks, {}, self._new_scheduler()
        for task in tasks:
            for sequence in task.sequences:
                sequence.tail = -1
            task.fail(error)
            task.done = True

    def _run(self, spans: list[Span]) -> Callable[[], None]:
        """Does a step's work on the device, and returns what records it."""
        for sequence, past, *_ in spans:
            if sequence.synthetic and past == sequence.synthetic:
                fill_randomly(self.runner, sequence.pages, past)
            sequence.owner.task.started(sequence, past)
        if not all(span.sequence.decoding for span in spans):
            return self._forward(spans)
        answers = [span.sequence.owner for span in spans]
        wanted = min(self.runner.max_steps, max(1, round(SLICE_SECONDS / self._step_seconds)))
        if self.speculator:
            room = self.runner.sizes.logit_rows - len(spans)
            drafts = self.speculator.propose([(a.sequence, a.sampler) for a in answers], room)
            spans = [self.scheduler.with_draft(span, draft) for span, draft in zip(spans, drafts, strict=True)]
            wanted = min(wanted, self.speculator.patience)
        began, drafted = time.perf_counter(), sum(span.drafted for span in spans)
        steps = (
            1 if drafted else self.scheduler.reserve_steps(spans, min(wanted, *(a.sampler.lookahead for a in answers)))
        )
        masks_are_slow = any(answer.sampler.lookahead == 1 for answer in answers)
        if drafted or masks_are_slow or not self.runner.can_decode(spans, steps):
            record, steps = self._forward(spans), 1
        else:
            drawn = self.runner.decode(spans, [a.sampler for a in answers], [a.end_tokens for a in answers], steps)
            record, steps = partial(self._record_decoded, spans, drawn), len(drawn.tokens)
        seconds = (time.perf_counter() - began) / steps
        if not drafted:
            self._step_seconds = seconds
        if self.speculator:
            self.speculator.timed(len(spans), drafted, seconds)
        return record

    def _forward(self, spans: list[Span]) -> Callable[[], None]:
        hidden = self.runner.forward(spans)
        ends = list(accumulate(len(span.tokens) for span in spans))
        # Every span's last row is looked at, so that no page with a NaN in it is published.
        rows: list[int] = []
        first_rows, samplers, drafts = {}, [], []
        for span, end in sorted(zip(spans, ends, strict=True), key=lambda pair: not pair[0].samples):
            first_rows[span.sequence] = len(rows)
            rows += range(end - 1 - span.drafted, end)
            if span.samples:
                samplers += [span.sequence.owner.sampler] * (1 + span.drafted)
                drafts += [span.draft[:count] for count in range(1 + span.drafted)]
        drawn, finite = self.runner.sample(hidden, rows, samplers, drafts)
        reports = [self._report(span, hidden, end - span.end) for span, end in zip(spans, ends, strict=True)]

        def record() -> None:
            for span, report in zip(spans, reports, strict=True):
                row = first_rows[span.sequence]
                self._record_span(span, report, drawn, row, bool(finite[row]))

        return record

    def _report(self, span: Span, hidden: Any, shift: int) -> list[Any]:
        """Logits or scores for the span's wanted positions, which are at `position + shift` in the stream."""
        wanted, task = span.sequence.wanted, span.sequence.owner.task
        first, last = wanted.start, min(wanted.stop, span.end)
        if first >= last:
            return []
        rows = range(first + shift, last + shift)
        if task.keeps_logits:
            return [row for block in self.runner.logits(hidden, rows) for row in np.array(block)]
        targets = task.prompt[first + 1 : last + 1]
        scores = zip(targets, self.runner.score(hidden, rows, targets), strict=True)
        return [token_logprob(target, *score, task.top) for target, score in scores]  # type: ignore[call-arg]

    def _record_span(self, span: Span, report: list[Any], drawn: Any, row: int, finite: bool) -> None:
        sequence, owner = span.sequence, span.sequence.owner
        owner.task.reported += report
        sequence.wanted = sequence.wanted[len(report) :]
        if not finite or any(math.isnan(getattr(entry, "logprob", 0)) for entry in report):
            owner.fail(NOT_FINITE)
            self.scheduler.remove(sequence)
        elif span.samples:
            # A row counts only if every guess before it was what the model drew.
            right = next((i for i, guess in enumerate(span.draft) if guess != drawn.tokens[row + i]), span.drafted)
            self._accept(sequence, drawn, range(row, row + right + 1))
        else:
            self.scheduler.advance(sequence, span.end)
            if not sequence.pending:
                owner.computed(sequence)
                self.scheduler.remove(sequence)

    def _record_decoded(self, spans: list[Span], drawn: Any) -> None:
        for row, span in enumerate(spans):
            self._accept(span.sequence, drawn, ((step, row) for step in range(len(drawn.tokens))))

    def _accept(self, sequence: Sequence, drawn: Any, places: Iterable[Any]) -> None:
        answer = sequence.owner
        for at in places:
            answer.accept(drawn, at)
            if answer.final:
                break
        if not answer.final or answer.final.finish_reason != "error":
            self.scheduler.advance(sequence, len(sequence.tokens) - 1)
        if answer.final:
            self.scheduler.remove(sequence)
