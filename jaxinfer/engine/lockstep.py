"""The engine of a model that is split over several processes, each of which makes the same calls."""

import hashlib
import random
import secrets

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxinfer.engine.core import Engine, StepPlan
from jaxinfer.engine.prompts import Prompts
from jaxinfer.errors import InputError
from jaxinfer.runtime.devices import Group
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Span
from jaxinfer.scheduling.speculation import Speculator
from jaxinfer.sharding import SHARES, WHOLE, make_mesh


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
    """Every process schedules for itself, so whatever a decision rests on is shared: seeds and measured times."""

    def __init__(
        self, runner: Runner, prompts: Prompts, prefix_cache: bool, speculator: Speculator | None, peers: Peers
    ) -> None:
        super().__init__(runner, prompts, prefix_cache, speculator)
        self._peers = peers
        prompts.seeds = random.Random(int(peers.exchange(secrets.randbits(48))[0, 0]))

    def _plan(self, spans: list[Span]) -> StepPlan:
        work = [
            (past, tokens, sequence.pages, sequence.wanted, task.logits is None, getattr(task, "params", None))
            for sequence, past, tokens, _ in spans
            for task in [self.tasks[sequence]]
        ]
        token_cost = self.speculator.token_cost if self.speculator else 0
        digests, seconds, costs = self._peers.exchange(digest(work), self._step_seconds, token_cost).T
        if len(set(digests)) > 1:  # going on would mix different prompts' attention heads, or deadlock
            raise InputError(
                "the processes that share this model were asked for different things; make the same calls in each, "
                "from one thread, with the same prompts and settings"
            )
        self._step_seconds = float(seconds.max())
        if self.speculator:
            self.speculator.token_cost = float(costs.max())
        return super()._plan(spans)
