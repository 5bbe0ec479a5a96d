"""Runs jobs side by side, a process each, so that one that fails, crashes or hangs takes no other with it."""

import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from gpu_check.report import Report
from gpu_check.worker import Result, Turn

SCRIPTS = Path(__file__).resolve().parents[1]
_WORKER = "from gpu_check.worker import main; main()"
_TIMINGS_BEGIN_BY = 0.6  # the share of the time after which timings pause the unfinished checks instead of waiting
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    name: str
    task: str  # "module:function"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    card_gib: float = 0  # a job that asks for more than the card has gets the card to itself
    needs: tuple[str, ...] = ()  # jobs that must have succeeded before this one starts
    is_build: bool = False  # it counts as no job, may be silent for long, and no timing waits for it


@dataclass(frozen=True)
class Limits:
    seconds: float
    silent_seconds: float  # a job that runs this long without a result has hung
    max_jobs: int  # at once
    card_gib: float


class Process:
    """A running job. What it sends lands in `events`, and None follows when it has ended."""

    def __init__(self, job: Job, log: Path, events: "queue.Queue[tuple[Process, Any]]") -> None:
        self.job, self.log, self.started = job, log, time.monotonic()
        self.turn: Turn | None = None  # that it waits for
        self.silent_seconds = 0.0
        self.has_failed = False
        paths = [str(SCRIPTS), str(SCRIPTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, **job.environment, "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-u", "-X", "faulthandler", "-c", _WORKER, job.name, job.task]
        with log.open("wb") as errors:
            self.child = psutil.Popen(
                [*command, pickle.dumps(job.arguments).hex()],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
            )
        threading.Thread(target=self._listen, args=[events], daemon=True).start()

    def _listen(self, events: "queue.Queue[tuple[Process, Any]]") -> None:
        for line in self.child.stdout:
            with suppress(ValueError):  # a line that a crash cut short
                kind, *fields = json.loads(line)
                events.put((self, {"Result": Result, "Turn": Turn}[kind](*fields)))
        self.child.wait()
        events.put((self, None))

    def begin_turn(self) -> None:
        self.turn, self.silent_seconds = None, 0.0
        with suppress(BrokenPipeError):
            self.child.stdin.write(b"\n")

    def signal_all(self, number: int) -> None:
        """The job and its descendants. A process group would miss the compilers, which ninja puts in their own."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.child, *self.child.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)


class Supervisor:
    """Starts jobs in the order given, as `max_jobs`, the card's memory and their needs allow."""

    def __init__(self, jobs: Sequence[Job], limits: Limits, report: Report, logs: Path) -> None:
        self.pending, self.limits, self.report, self.logs = list(jobs), limits, report, logs
        self.running: list[Process] = []
        self.succeeded: dict[str, bool] = {}  # by the name of each job that has ended
        self.timing: Process | None = None  # whose turn it is
        self.events: queue.Queue[tuple[Process, Any]] = queue.Queue()
        self.started = time.monotonic()

    def run(self) -> None:
        try:
            while (self.pending or self.running) and self._elapsed() < self.limits.seconds:
                if self.timing is None:
                    self._start_jobs()
                    self._grant_turn()
                before = time.monotonic()
                with suppress(queue.Empty):
                    self._handle(*self.events.get(timeout=_POLL_SECONDS))
                self._end_hung_jobs(time.monotonic() - before)
        finally:
            unfinished = [process.job.name for process in self.running] + [job.name for job in self.pending]
            for process in list(self.running):
                self._end(process, False)
            if unfinished:
                why = "Out of time" if self._elapsed() >= self.limits.seconds else "Interrupted"
                self._fail(why, f"{', '.join(unfinished)}. Run them with --sections, or raise --minutes")

    def _elapsed(self) -> float:
        return time.monotonic() - self.started

    def _fail(self, name: str, why: str) -> None:
        self.report.add(Result("problems", name, "", why, False))

    def _start_jobs(self) -> None:
        for job in list(self.pending):
            if failed := [name for name in job.needs if self.succeeded.get(name) is False]:
                self.pending.remove(job)
                self.succeeded[job.name] = False
                self._fail(job.name, f"not run, since it needs {failed[0]}")
            elif all(name in self.succeeded for name in job.needs) and self._has_room_for(job):
                self.pending.remove(job)
                self.running.append(Process(job, self.logs / f"{job.name}.log", self.events))

    def _has_room_for(self, job: Job) -> bool:
        if job.is_build:
            return True
        if len(self._working()) >= self.limits.max_jobs:
            return False
        held = sum(process.job.card_gib for process in self.running)
        if job.card_gib > self.limits.card_gib:
            earlier = self.pending[: self.pending.index(job)]
            return not held and not any(other.card_gib for other in earlier)
        return not job.card_gib or held + job.card_gib <= self.limits.card_gib

    def _working(self) -> list[Process]:
        return [process for process in self.running if not process.job.is_build and process.turn is None]

    def _grant_turn(self) -> None:
        if self._working() and self._elapsed() < _TIMINGS_BEGIN_BY * self.limits.seconds:
            return
        unfinished = {job.name for job in self.pending} | {process.job.name for process in self.running}
        self.timing = next((p for p in self.running if p.turn is not None and p.turn.after not in unfinished), None)
        if self.timing:
            self._signal_others(signal.SIGSTOP)
            self.timing.begin_turn()

    def _end_turn(self, process: Process) -> None:
        if process is self.timing:
            self._signal_others(signal.SIGCONT)
            self.timing = None

    def _signal_others(self, number: int) -> None:
        for process in self.running:
            if process is not self.timing:
                process.signal_all(number)

    def _handle(self, process: Process, event: Result | Turn | None) -> None:
        process.silent_seconds = 0.0
        if isinstance(event, Result):
            process.has_failed |= event.section == "problems"
            self.report.add(event)
        elif process not in self.running:  # it was ended for hanging
            return
        elif isinstance(event, Turn):
            process.turn = event
            self._end_turn(process)
        else:
            status = process.child.returncode
            if status < 0:
                self._fail(process.job.name, f"crashed: {signal.strsignal(-status)}")
            elif status and not process.has_failed:
                self._fail(process.job.name, f"ended with status {status}")
            self._end(process, status == 0)

    def _end_hung_jobs(self, seconds: float) -> None:
        """Time spent paused or waiting for a turn does not count."""
        for process in [self.timing] if self.timing else self._working():
            process.silent_seconds += seconds
            if process.silent_seconds > self.limits.silent_seconds:
                self._fail(process.job.name, f"hung: no result for {self.limits.silent_seconds:g} s")
                self._end(process, False)

    def _end(self, process: Process, succeeded: bool) -> None:
        process.signal_all(signal.SIGKILL)
        self._end_turn(process)
        self.running.remove(process)
        self.succeeded[process.job.name] = succeeded
        self.report.add_log(process.job.name, process.started - self.started, self._elapsed(), process.log)
