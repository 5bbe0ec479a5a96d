"""Engines over several devices: copies of a model that share the work, and one model split over several processes."""

import hashlib
import random
import secrets
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxinfer.engine.core import BaseEngine, Engine, StepPlan
from jaxinfer.engine.requests import Prompts, Task
from jaxinfer.errors import InputError
from jaxinfer.runtime.devices import Group
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Span
from jaxinfer.scheduling.speculation import Speculator
from jaxinfer.sharding import SHARES, WHOLE, make_mesh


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


class Peers:
    """Every call waits until all the processes have made it."""

    def __init__(self, group: Group) -> None:
        mesh = make_mesh(group)
        self._rows = NamedSharding(mesh, SHARES)
        self._gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, WHOLE))

    def exchange(self, *numbers: float) -> np.ndarray:
        """Everybody's numbers, float64 [devices, numbers]."""
        words = np.array([numbers], np.float64).view(np.uint32)  # JAX would round anything wider
        rows = jax.make_array_from_callback((self._rows.num_devices, words.size), self._rows, lambda _: words)
        return np.array(self._gather(rows).block_until_ready()).view(np.float64)


def digest(value: object) -> int:
    """A hash of the `repr` that is the same in every process, and that a float64 holds exactly."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())


class LockstepEngine(Engine):
    """Each process makes the same calls and schedules for itself, so they share their seeds and measured times."""

    def __init__(
        self, runner: Runner, prompts: Prompts, prefix_cache: bool, speculator: Speculator | None, peers: Peers
    ) -> None:
        super().__init__(runner, prompts, prefix_cache, speculator)
        self._peers = peers
        prompts.seeds = random.Random(int(peers.exchange(secrets.randbits(48))[0, 0]))

    def _plan(self, spans: list[Span]) -> StepPlan:
        work = [
            (past, tokens, sequence.pages, sequence.wanted, task.reads, getattr(task, "params", None))
            for sequence, past, tokens, _ in spans
            for task in [self.tasks[sequence]]
        ]
        own_costs = (self.speculator.token_cost, self.speculator.draft_cost) if self.speculator else ()
        digests, seconds, *costs = self._peers.exchange(digest(work), self._step_seconds, *own_costs).T
        if len(set(digests)) > 1:  # going on would mix different prompts' attention heads, or deadlock
            raise InputError(
                "the processes that share this model were asked for different things; make the same calls in each, "
                "from one thread, with the same prompts and settings"
            )
        self._step_seconds = float(seconds.max())
        if self.speculator:
            self.speculator.token_cost, self.speculator.draft_cost = (float(each.max()) for each in costs)
        return super()._plan(spans)
