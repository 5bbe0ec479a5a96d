"""Speculation with a trained draft, whose cache every step of the target keeps up to date."""

import time
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from jaxinfer.models.drafts.draft import Drafter
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Sequence, Span
from jaxinfer.scheduling.speculation import DECAY, PromptLookup, Row

FIRST_CHANCE, FIRST_WEIGHT = 0.75, 3
MOST_CHANCE = 0.98
# While a draft does not pay it is still tried now and then, at growing distances in tokens. That needs no verifying:
# plain decoding shows how far the guess was right.
FIRST_PAUSE, LONGEST_PAUSE = 8, 64


@dataclass
class _Record:
    """How the draft has done on one sequence."""

    guess: list[int] = field(default_factory=list)  # what is left of the latest, for the tokens from `checked` on
    confidence: list[float] = field(default_factory=list)
    checked: int = 0
    tries: float = 0.0
    hits: float = 0.0
    promised: float = 0.0  # the hits that its confidence foretold
    pause: int = FIRST_PAUSE
    next_try: int = 0  # the sequence's length at which the pause ends

    @property
    def chance(self) -> float:
        """Of a guess that is yet to be made."""
        return (self.hits + FIRST_WEIGHT * FIRST_CHANCE) / (self.tries + FIRST_WEIGHT)

    def chances(self) -> list[float]:
        """Of the latest guess: the draft's confidence, corrected by how that has held up."""
        trust = (self.hits + 1) / (self.promised + 1)
        return [min(confidence * trust, MOST_CHANCE) for confidence in self.confidence]

    def check(self, tokens: list[int]) -> None:
        for token in tokens[self.checked : self.checked + len(self.guess)]:
            is_right = self.guess.pop(0) == token
            self.tries, self.hits = DECAY * self.tries + 1, DECAY * self.hits + is_right
            self.promised = DECAY * self.promised + self.confidence.pop(0)
            if not is_right:
                self.guess, self.confidence = [], []
                break
        self.checked = len(tokens)


def _expected_hits(chances: list[float]) -> float:
    return sum(accumulate(chances, mul))


class TrainedDraft(PromptLookup):
    """Runs the draft for the rows where that is expected to pay. Lookup costs nothing, so its guess serves where it
    promises more, as in a long copy, and in batches too wide for the draft."""

    def __init__(self, runner: Runner, drafter: Drafter, token_cost: float, draft_cost: float) -> None:
        """`draft_cost` is one run of the draft's layers."""
        super().__init__(token_cost, draft_cost)
        self.runner, self.drafter = runner, drafter
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, rows: list[Row], room: int) -> list[list[int]]:
        guesses, chances = self.look_up(rows)
        if len(rows) <= self.drafter.rows(self.runner.sizes.logit_rows):
            if self.needs_plain_step(rows):
                return [[] for _ in rows]
            for row, record in self._draft(rows, chances, room).items():
                guesses[row], chances[row] = record.guess, record.chances()
        return [guess[:length] for guess, length in zip(guesses, self.worthwhile(chances, room), strict=True)]

    def _draft(self, rows: list[Row], looked_up: list[list[float]], room: int) -> dict[int, _Record]:
        """Runs the draft for the rows that gain from it or are due for a try, and returns their records."""
        records, hopes = [self._records.setdefault(sequence, _Record()) for sequence, _ in rows], []
        for (sequence, sampler), record, rival in zip(rows, records, looked_up, strict=True):
            record.check(sequence.tokens)
            hope = [record.chance] * min(self.drafter.length, sequence.limit - len(sequence.tokens) - 1)
            hopes.append(hope if sampler.can_speculate and _expected_hits(hope) > _expected_hits(rival) else [])
        is_stepwise = self.drafter.is_stepwise
        # Rows draft together, so they share each further step. A block costs the same however much of it is used.
        costs = (self.draft_cost / len(rows), 0.0) if is_stepwise else (0.0, self.draft_cost)
        lengths, chosen = self.worthwhile(hopes, room, *costs), {}
        for row, ((sequence, _), record) in enumerate(zip(rows, records, strict=True)):
            if lengths[row] or (hopes[row] and len(sequence.tokens) >= record.next_try):
                record.pause = FIRST_PAUSE if lengths[row] else min(2 * record.pause, LONGEST_PAUSE)
                record.next_try, chosen[row] = len(sequence.tokens) + record.pause, record
        if any(lengths):
            self.max_plain_steps = 1  # if it has no confidence now, it may at the next token
        if chosen:
            steps = (max(lengths) or 2) if is_stepwise else self.drafter.length
            sequences, began = [rows[row][0] for row in chosen], time.perf_counter()
            guesses = self.runner.guess([Span(each, each.computed, each.tokens[-1:]) for each in sequences], steps)
            self.draft_timed(len(rows), (time.perf_counter() - began) / (steps if is_stepwise else 1))
            for record, guess in zip(chosen.values(), guesses, strict=True):
                record.guess, record.confidence = guess
        return chosen
