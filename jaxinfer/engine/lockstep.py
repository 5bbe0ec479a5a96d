"""The engine of a model that is split over several processes, each of which makes the same calls."""

import random
import secrets

from jaxinfer.engine.core import Engine, StepPlan
from jaxinfer.engine.prompts import Prompts
from jaxinfer.errors import InputError
from jaxinfer.runtime.peers import Peers, digest
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.plan import Span
from jaxinfer.scheduling.speculation import Speculator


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
