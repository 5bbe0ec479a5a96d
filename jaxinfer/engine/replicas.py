"""Several copies of a model that share the work."""

import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from jaxinfer.engine.core import BaseEngine, Engine
from jaxinfer.engine.requests import Task


class Replicas(BaseEngine):
    """A task goes whole to the copy with the least work. Each copy steps in a thread, and waits for no other."""

    def __init__(self, engines: list[Engine]) -> None:
        super().__init__(engines[0].prompts, sum(engine.rows for engine in engines))
        self.engines = engines
        self._threads = ThreadPoolExecutor(len(engines), "jaxinfer-replica")
        self._steps: dict[Engine, Future[list[Task]]] = {}
        self._assigned: dict[Task, tuple[Engine, int]] = {}  # with the most tokens that the task can reach
        self._assigning = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._steps) or any(engine.busy for engine in self.engines)

    def add(self, task: Task) -> None:
        tokens = sum(max(sequence.limit, len(sequence.tokens)) for sequence in task.sequences)
        with self._assigning:
            loads = dict.fromkeys(self.engines, 0)
            for owner, load in self._assigned.values():
                loads[owner] += load
            # A tie goes to the first, so the turns of a lone conversation find their prefix cached.
            engine = min(loads, key=loads.__getitem__)
            self._assigned[task] = engine, tokens
        engine.add(task)

    def cancel(self, task: Task, error: str = "cancelled") -> None:
        if engine := self._unassign(task):
            engine.cancel(task, error)

    def _close(self) -> None:
        self.closed = True
        self._threads.shutdown()
        self._steps.clear()
        for engine in self.engines:
            engine.close()

    def _step(self) -> list[Task]:
        """Returns when any copy has made a step. The others go on with theirs."""
        self.check_open()
        for engine in self.engines:
            if engine.busy and engine not in self._steps:
                self._steps[engine] = self._threads.submit(engine.step)
        ended = wait(self._steps.values(), return_when=FIRST_COMPLETED).done
        advanced: list[Task] = []
        for engine in [engine for engine, step in self._steps.items() if step in ended]:
            advanced += self._steps.pop(engine).result()
        for task in [task for task in list(self._assigned) if task.done]:
            self._unassign(task)
        return advanced

    def _unassign(self, task: Task) -> Engine | None:
        with self._assigning:
            return self._assigned.pop(task, (None, 0))[0]
