"""Speculation with a smaller model of the same vocabulary."""

import sys
import time
from dataclasses import dataclass

from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Sequence, Span
from jaxinfer.scheduling.speculation import DECAY, Row, Speculator

FIRST_CHANCE, FIRST_WEIGHT = 0.8, 4
RETRY_TOKENS = 64  # a row that has backed off is tried again after this many


@dataclass
class _DraftState:
    """A sequence as the draft model has seen it."""

    sequence: Sequence
    guess: list[int]  # for the tokens after its own
    tries: float = 0.0
    hits: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + FIRST_WEIGHT * FIRST_CHANCE) / (self.tries + FIRST_WEIGHT)

    def check_guess(self, tokens: list[int]) -> None:
        """Keeps the keys and values of the guesses that came true."""
        own = self.sequence
        for index, (guess, token) in enumerate(zip(self.guess, tokens[len(own.tokens) :], strict=False)):
            self.tries, self.hits = DECAY * self.tries + 1, DECAY * self.hits + (guess == token)
            if guess != token:
                break
            own.computed += index < len(self.guess) - 1  # the last guess was never fed back
        self.guess = []
        if len(tokens) - len(own.tokens) > RETRY_TOKENS:
            self.tries = self.hits = 0.0


class DraftModel(Speculator):
    """The draft samples with the row's own settings and random numbers, so it tends to draw the same token.

    Its cache is f16, where taking tokens back costs nothing. `draft_cost` is one of its steps.
    """

    def __init__(self, runner: Runner, token_cost: float, draft_cost: float) -> None:
        super().__init__(token_cost, draft_cost)
        self.runner = runner
        self.context = runner.sizes.tokens_in(runner.sizes.table_pages)
        self._reset()

    def propose(self, rows: list[Row], room: int) -> list[list[int]]:
        self.max_plain_steps = sys.maxsize
        if len(rows) > self.runner.sizes.rows or self.needs_plain_step(rows):
            return [[] for _ in rows]
        for gone in self.states.keys() - {sequence for sequence, _ in rows}:
            self.store.release(self.states.pop(gone).sequence)
        most = self.runner.max_steps
        chances = [self._chances(sequence, sampler, most) for sequence, sampler in rows]
        lengths = self.worthwhile(chances, room, self.draft_cost)
        steps = max(lengths)
        drafting = [row for row, length in zip(rows, lengths, strict=True) if length and self._catch_up(row[0], steps)]
        if drafting:
            states = [self.states[sequence] for sequence, _ in drafting]
            spans = [Span(own, own.computed, own.tokens[-1:]) for own in (state.sequence for state in states)]
            began = time.perf_counter()
            drawn = self.runner.decode(spans, [sampler for _, sampler in drafting], [], steps)
            self.draft_timed(len(rows), (time.perf_counter() - began) / steps)
            for state, draws in zip(states, drawn, strict=True):
                state.sequence.computed += 1
                state.guess = [draw.token for draw in draws]
        return [self.states[row[0]].guess[:length] if length else [] for row, length in zip(rows, lengths, strict=True)]

    def recover(self) -> None:
        self.runner.recover()
        self._reset()

    def close(self) -> None:
        self.runner.close()

    def _reset(self) -> None:
        self.store = self.runner.sizes.new_store(sharing=True)
        self.states: dict[Sequence, _DraftState] = {}

    def _chances(self, sequence: Sequence, sampler: ChoiceSampler, most: int) -> list[float]:
        if not sampler.can_speculate or len(sequence.tokens) + most > self.context:
            return []
        state = self.states.setdefault(sequence, _DraftState(Sequence([]), []))
        state.check_guess(sequence.tokens)
        return [state.chance] * min(most, sequence.limit - len(sequence.tokens) - 1)

    def _catch_up(self, sequence: Sequence, steps: int) -> bool:
        """Computes all but the last of the sequence's tokens, if there are pages for them and the draft."""
        own, store = self.states[sequence].sequence, self.store
        own.tokens += sequence.tokens[len(own.tokens) :]
        last = len(own.tokens) - 1
        own.computed = min(own.computed, last)
        if own.pages:  # the guesses that came true move its window on
            store.advance(own, own.computed, own.computed)
        if not own.pages:
            store.release(own)  # the tail from an attempt that found no pages
            store.attach(own, store.resumable(store.match(own, last)))
        if not store.grow(own, last + steps, store.total):
            return False
        while own.computed < last:
            span = Span(own, own.computed, own.tokens[own.computed : min(last, own.computed + self.runner.sizes.chunk)])
            store.open_window(own, span.end)
            self.runner.forward([span])
            store.advance(own, span.end, span.end)
        store.advance(own, last, last)
        store.open_window(own, last + steps)
        return True
