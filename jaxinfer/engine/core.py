"""Runs tasks a step at a time. `Engine._step` is the place to start reading: plan, run, record."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice, zip_longest
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxinfer.engine.requests import NOT_FINITE, Answer, Prompts, Reads, Task, token_logprob
from jaxinfer.errors import InputError
from jaxinfer.process import inherited_jax, refuse_if_forked, uninterrupted
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequences import DrawnToken, PageStore, Sequence, Span
from jaxinfer.scheduling.speculation import Speculator

DISPATCH_SECONDS = 0.12  # long enough to hide the host's work, short enough to stream, stop and admit
QUEUE_LENGTH = 1024  # sequences that `run` queues beyond those that are running
T = TypeVar("T", bound=Task)
Value = TypeVar("Value")


class StepPlan(NamedTuple):
    """What the device does next."""

    spans: list[Span]
    decode_steps: int = 0  # tokens that each span draws in a loop on the device; 0: one forward pass, then sampling


@dataclass
class Outcome:
    """What a step yields for one span."""

    draws: list[DrawnToken]
    finite: bool = True  # false if the model gave NaN or infinity, so that its pages must not be shared
    read: list[Any] = field(default_factory=list)  # what its task `reads`, for each wanted position


class BaseEngine(ABC):
    """Any thread may `add`, `cancel` and `step`. One step runs at a time, and advances every thread's tasks.

    Whatever holds the `_turn` lock runs `uninterrupted`, so Ctrl-C neither leaks it nor harms another thread's tasks.
    """

    def __init__(self, prompts: Prompts, rows: int) -> None:
        self.prompts = prompts
        self.rows = rows  # sequences that can run at once
        self.closed = False
        self._turn, self._next_in_line = threading.Lock(), threading.Lock()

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
                if self._take_turn(seconds=0.01):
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

    def run(self, tasks: Iterable[T], queue_length: int = QUEUE_LENGTH) -> Generator[T, None, None]:
        """Yields tasks as they end, taking new ones only as the queue has room. Closing it cancels the rest."""
        tasks, live = iter(tasks), dict[T, None]()
        room = self.rows + queue_length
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

    def _in_turn(self, work: Callable[[], Value]) -> Value:
        def work_in_turn() -> Value:
            self._take_turn()
            try:
                return work()
            finally:
                self._turn.release()

        return uninterrupted(work_in_turn)

    def _take_turn(self, seconds: float = -1) -> bool:
        """A lock alone is unfair: a thread that steps again at once would keep the others waiting for ever."""
        if not self._next_in_line.acquire(timeout=seconds):
            return False
        try:
            return self._turn.acquire(timeout=seconds)
        finally:
            self._next_in_line.release()

    def check_open(self) -> None:
        refuse_if_forked()
        if self.closed:
            raise InputError("this LLM has been closed; create a new one")


class Engine(BaseEngine):
    """One copy of a model, with its cache and scheduler."""

    def __init__(self, runner: Runner, prompts: Prompts, prefix_cache: bool, speculator: Speculator | None) -> None:
        super().__init__(prompts, runner.sizes.rows)
        self.runner, self.speculator = runner, speculator
        if speculator and runner.sizes.recurrent:
            speculator.replayed = 0.5  # about every other draft ends in a wrong guess
        self.prefix_cache = prefix_cache
        self.scheduler = self.new_scheduler()
        self.tasks: dict[Sequence, Task] = {}  # of every sequence in the scheduler
        self._inbox: deque[tuple[Task, str | None]] = deque()  # to add, or to end with this error
        self._step_seconds = DISPATCH_SECONDS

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

    def with_pages(self, work: Callable[[PageStore], Value]) -> Value:
        """Runs `work` on the pages, with none of them held and no step under way."""

        def paused() -> Value:
            self.check_open()
            self.scheduler.preempt_all()
            try:
                return work(self.scheduler.store)
            except BaseException:
                self._recover(tasks_intact=True)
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

    def new_scheduler(self) -> Scheduler:
        sizes = self.runner.sizes
        return Scheduler(sizes.new_store(self.prefix_cache), sizes.rows, sizes.chunk)

    def copy_rows(self) -> None:
        """Makes the copies of recurrent state that the store has asked for. They come before any write to a row."""
        copies = self.scheduler.store.copies
        while copies:
            self.runner.copy_row(*copies[0])
            copies.popleft()

    def _read_inbox(self) -> list[Task]:
        ended = []
        while self._inbox:
            task, error = self._inbox[0]
            if error is None and not task.done:
                for sequence in task.sequences:
                    self.tasks[sequence] = task
                    self.scheduler.add(sequence)
            else:
                if not task.done:
                    task.fail(str(error))
                for sequence in task.sequences:
                    self._remove(sequence)
                ended.append(task)
            self._inbox.popleft()
        return ended

    def _step(self) -> list[Task]:
        self.check_open()
        tasks_intact = False  # whether a failure at this point leaves the tasks able to go on
        try:
            ended, spans = self._read_inbox(), self.scheduler.schedule()
            if not spans:
                return ended
            tasks_intact = True
            plan = self._plan(spans)
            outcomes = self._run(plan)
            tasks_intact = False
            advanced = self._record(plan, outcomes)
            return [*ended, *advanced, *self._read_inbox()]
        except BaseException:
            self._recover(tasks_intact)
            raise

    def _plan(self, spans: list[Span]) -> StepPlan:
        """When every span decodes, adds drafts to verify or chooses how many tokens to draw in one call."""
        for span in spans:
            self.tasks[span.sequence].started(span.past)
        if not all(span.sequence.decoding for span in spans):
            return StepPlan(spans)
        samplers = [self._answer(span).sampler for span in spans]
        lookahead = min(sampler.lookahead for sampler in samplers)
        steps = min(self.runner.max_steps, lookahead, max(1, round(DISPATCH_SECONDS / self._step_seconds)))
        if self.speculator:
            rows = [(span.sequence, sampler) for span, sampler in zip(spans, samplers, strict=True)]
            self.copy_rows()  # a trained draft reads them
            drafts = self.speculator.propose(rows, self.runner.sizes.logit_rows - len(spans))
            spans = [self.scheduler.with_draft(span, draft) for span, draft in zip(spans, drafts, strict=True)]
            steps = min(steps, self.speculator.max_plain_steps)
        if any(span.drafted for span in spans):
            return StepPlan(spans)
        steps = self.scheduler.reserve_steps(spans, steps)
        # Where a grammar needs a new mask for each token, the host computes it while a forward pass runs.
        return StepPlan(spans, steps if lookahead > 1 and self.runner.can_decode(spans, steps) else 0)

    def _run(self, plan: StepPlan) -> list[Outcome]:
        """Does the device's work, and returns an outcome for each span. No task or page table changes."""
        spans, began = plan.spans, time.perf_counter()
        self.copy_rows()
        outcomes = self._decode(spans, plan.decode_steps) if plan.decode_steps else self._forward(spans)
        if all(span.sequence.decoding for span in spans):  # later plans go by how long decoding takes
            seconds = (time.perf_counter() - began) / (len(outcomes[0].draws) if plan.decode_steps else 1)
            drafted = sum(span.drafted for span in spans)
            if not drafted:
                self._step_seconds = seconds
            if self.speculator:
                self.speculator.timed(len(spans), drafted, seconds)
        return outcomes

    def _record(self, plan: StepPlan, outcomes: list[Outcome]) -> list[Task]:
        """Gives each task what it got and tells the scheduler what is computed. Returns those tasks."""
        advanced = list(dict.fromkeys(self.tasks[span.sequence] for span in plan.spans))
        for span, outcome in zip(plan.spans, outcomes, strict=True):
            sequence, task = span.sequence, self.tasks[span.sequence]
            if outcome.read:
                task.take(sequence, outcome.read)
                sequence.wanted = sequence.wanted[len(outcome.read) :]
            if not outcome.finite:
                task.answers.get(sequence, task).fail(NOT_FINITE)
                self._remove(sequence)
            elif span.samples:
                self._accept(span, outcome.draws)
            else:
                self._advance_reading(span)
        for sequence in [sequence for task in advanced if task.done and task.error for sequence in task.sequences]:
            self._remove(sequence)
        return advanced

    def _advance_reading(self, span: Span) -> None:
        sequence = span.sequence
        self.scheduler.advance(sequence, span.end)
        if sequence.pending:
            return
        if sequence.fork and sequence.fork.branches:
            self.scheduler.store.take_next_branch(sequence, sequence.fork)
        else:
            self.tasks[sequence].computed(sequence)
            self._remove(sequence)

    def _decode(self, spans: list[Span], steps: int) -> list[Outcome]:
        answers = [self._answer(span) for span in spans]
        samplers, end_tokens = [each.sampler for each in answers], [each.end_tokens for each in answers]
        return [Outcome(draws) for draws in self.runner.decode(spans, samplers, end_tokens, steps)]

    def _forward(self, spans: list[Span]) -> list[Outcome]:
        hidden = self.runner.forward(spans)
        ends = list(accumulate(len(span.tokens) for span in spans))  # of each span's rows in `hidden`
        # The rows to sample from come first. The other spans' last rows follow, only to be checked for NaN.
        rows: list[int] = []
        picked, samplers, drafts = {}, [], []
        for span, end in sorted(zip(spans, ends, strict=True), key=lambda pair: not pair[0].samples):
            picked[span.sequence] = slice(len(rows), len(rows) + 1 + span.drafted)
            rows += range(end - 1 - span.drafted, end)
            if span.samples:
                samplers += [self._answer(span).sampler] * (1 + span.drafted)
                drafts += [span.draft[:count] for count in range(1 + span.drafted)]
        draws, finite = self.runner.sample(hidden, rows, samplers, drafts)
        outcomes = {span.sequence: Outcome(draws[picked[span.sequence]]) for span in spans}
        for sequence, outcome in outcomes.items():
            outcome.finite = bool(finite[picked[sequence].start])
        for reads in Reads:
            readers = [
                (span, end)
                for span, end in zip(spans, ends, strict=True)
                if span.wanted and self.tasks[span.sequence].reads is reads
            ]
            if readers:
                self._read_wanted(reads, readers, hidden, outcomes)
        return list(outcomes.values())

    def _read_wanted(
        self, reads: Reads, readers: list[tuple[Span, int]], hidden: jax.Array, outcomes: dict[Sequence, Outcome]
    ) -> None:
        """Adds the spans' wanted positions to their outcomes. They go together, to share the output matrix's passes.

        Each span comes with the end of its rows in `hidden`.
        """
        rows = [end - span.end + position for span, end in readers for position in span.wanted]
        values: Iterator[Any]
        if reads is Reads.SCORES:
            asked = [(self.tasks[span.sequence], span) for span, _ in readers]
            targets = [(token, task.top) for task, span in asked for token in task.targets(span.sequence, span.wanted)]
            scores = self.runner.score(hidden, rows, [token for token, _ in targets])
            values = (token_logprob(token, *score, top) for (token, top), score in zip(targets, scores, strict=True))
        elif reads is Reads.LOGITS:
            values = (row for block in self.runner.logits(hidden, rows) for row in np.array(block))
        else:
            values = iter(self.runner.states(hidden, rows))
        for span, _ in readers:
            outcome = outcomes[span.sequence]
            outcome.read = list(islice(values, len(span.wanted)))
            if reads is Reads.SCORES and any(math.isnan(score.logprob) for score in outcome.read):
                outcome.finite = False

    def _accept(self, span: Span, draws: list[DrawnToken]) -> None:
        answer, sequence = self._answer(span), span.sequence
        for index, (draw, guess) in enumerate(zip_longest(draws, span.draft)):
            answer.steps += not (index and span.drafted)  # the device's own loop takes a step for each draw
            answer.accept(draw)
            if answer.final or guess not in (None, draw.token):  # the draws after a wrong guess followed that guess
                break
        if not answer.final or answer.final.finish_reason != "error":
            computed = len(sequence.tokens) - 1
            self.scheduler.advance(sequence, computed, span.end - span.drafted + len(draws) - 1 - computed)
        if answer.final:
            self._remove(sequence)

    def _answer(self, span: Span) -> Answer:
        return self.tasks[span.sequence].answers[span.sequence]

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.tasks.pop(sequence, None)

    def _recover(self, tasks_intact: bool) -> None:
        """Sequences start again from their cached pages, since a lost step may have overwritten their last one."""
        if self.speculator:
            self.speculator.recover()
        pages_survived = self.runner.recover()
        if not tasks_intact:
            return self._abandon("a step of the engine failed")
        self.scheduler.preempt_all()
        if not pages_survived:
            self.scheduler.store = self.new_scheduler().store

    def _abandon(self, error: str) -> None:
        tasks, self.tasks, self.scheduler = self.tasks, {}, self.new_scheduler()
        for sequence in tasks:
            sequence.tail = -1
        for task in dict.fromkeys(tasks.values()):
            task.fail(error)
            task.done = True
