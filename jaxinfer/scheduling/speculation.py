"""Guessing the next tokens, and deciding how many guesses are worth verifying. No result depends on either."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.scheduling.sequences import Sequence

MAX_DRAFT = 15
MAX_ROWS = 8  # a larger batch is bound by arithmetic, so verifying a draft is no cheaper than decoding
MATCHES = (2, 3, 4, 6, 8, 12, 20)  # lengths of a repeated ending that are told apart
PRIORS = (0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.92)  # how often the token after it repeats too
PRIOR_WEIGHT = 4  # a prior counts as this many observations
DECAY = 0.95  # of earlier observations, with each new one
PLAIN_EVERY = 64  # steps: drafts' costs are measured against a plain step, which has to be of about the same depth

Row = tuple[Sequence, ChoiceSampler]


class Speculator:
    """Verifies a guess when its chance of being kept pays for its place in the step.

    A step of n tokens is taken to cost `1 + token_cost * (n - 1)`, and a run of any draft `draft_cost` of the plain
    step. Both follow what is measured, so drafts shorten where they are dear: deep in a text, and in a wide batch.
    """

    def __init__(self, token_cost: float, draft_cost: float = 0.0) -> None:
        self.token_cost, self.draft_cost = token_cost, draft_cost
        self._usual_token_cost = token_cost
        self.max_plain_steps = sys.maxsize  # tokens to decode before `propose` is asked again
        self.drafted = 0
        self.replayed = 0.0  # the share of guesses that are computed again, as recurrent state is after a wrong one
        self._plain_seconds: dict[int, float] = {}  # by rows
        self._since_plain: dict[int, tuple[int, int]] = {}  # by rows: steps, and the tokens that the rows had then

    def propose(self, rows: list[Row], room: int) -> list[list[int]]:
        """A draft for each decoding row, of at most `room` tokens in all."""
        raise NotImplementedError

    def recover(self) -> None:
        """After an exception in a step."""

    def close(self) -> None:
        """Returns its memory."""

    def timed(self, rows: int, drafted: int, seconds: float) -> None:
        self.drafted += drafted
        plain = self._plain_seconds.get(rows)
        if not drafted:
            self._plain_seconds[rows] = seconds if plain is None else 0.7 * plain + 0.3 * seconds
            if self.draft_cost:  # a cost so high that it has ended all drafting would never be measured again
                self.token_cost -= 0.01 * max(0.0, self.token_cost - self._usual_token_cost)
        elif plain:
            measured = (seconds / plain - 1) * (1 + self.token_cost * (rows - 1)) / drafted
            self.token_cost += 0.2 * (min(max(measured, 0.02), 0.6) - self.token_cost)

    def draft_timed(self, rows: int, seconds: float) -> None:
        if plain := self._plain_seconds.get(rows):
            self.draft_cost += 0.2 * (min(seconds / plain, 1.0) - self.draft_cost)

    def needs_plain_step(self, rows: list[Row]) -> bool:
        """Whether to leave this step without drafts, so as to time it. A good draft would never leave one so."""
        depth = sum(len(sequence.tokens) for sequence, _ in rows)
        steps, then = self._since_plain.get(len(rows), (PLAIN_EVERY, depth))
        has_moved = abs(depth - then) > 512 + then // 4
        if has_moved:
            self._plain_seconds.pop(len(rows), None)
        is_due = has_moved or steps >= PLAIN_EVERY
        self._since_plain[len(rows)] = (0, depth) if is_due else (steps + 1, then)
        if is_due:
            self.max_plain_steps = 1
        return is_due

    def worthwhile(
        self, chances: list[list[float]], room: int, extra_cost: float = 0.0, fixed_cost: float = 0.0
    ) -> list[int]:
        """How many guesses to verify per row, from each one's chance of being right if those before it are.

        Guesses that are yet to be made cost `extra_cost` each, and `fixed_cost` plain steps for having any.
        """
        guesses = []
        for row, each in enumerate(chances):
            kept = 1.0
            for chance in each:
                kept *= chance
                guesses.append((kept, row))
        lengths = [0] * len(chances)
        gain, cost = float(len(chances)), 1 + self.token_cost * (len(chances) - 1)  # of the step without drafts
        plain_rate, cost = gain / cost, cost * (1 + fixed_cost)
        guess_cost = self.token_cost * (1 + self.replayed) + extra_cost
        for kept, row in sorted(guesses, reverse=True)[:room]:
            if kept / guess_cost <= 1.1 * gain / cost:  # 1.1: verifying also gives up the decode loop on the device
                break
            gain, cost = gain + kept, cost + guess_cost
            lengths[row] += 1
        return lengths if gain / cost > plain_rate else [0] * len(chances)


@dataclass
class _History:
    text: str = ""  # a character for each token, so that `rfind` does the searching
    guess: list[int] = field(default_factory=list)  # for the tokens after `text`
    matched: int = 0
    tries: Counter[int] = field(default_factory=Counter)  # by class of match
    hits: Counter[int] = field(default_factory=Counter)

    def catch_up(self, tokens: list[int]) -> None:
        """Adds the new tokens, counts how far the last guess matched them, verified or not, and guesses again."""
        new = tokens[len(self.text) :]
        self.text += "".join([chr(token % sys.maxunicode) for token in new])
        for offset, (guess, token) in enumerate(zip(self.guess, new, strict=False)):
            kind = _match_class(self.matched + offset)
            self.tries[kind] = DECAY * self.tries[kind] + 1  # type: ignore[assignment]
            self.hits[kind] = DECAY * self.hits[kind] + (guess == token)  # type: ignore[assignment]
            if guess != token:
                break
        self.guess, self.matched = self._look_up(tokens)

    def chances(self) -> list[float]:
        kinds = [_match_class(self.matched + offset) for offset in range(len(self.guess))]
        return [(self.hits[k] + PRIOR_WEIGHT * PRIORS[k]) / (self.tries[k] + PRIOR_WEIGHT) for k in kinds]

    def _look_up(self, tokens: list[int]) -> tuple[list[int], int]:
        """Finds the longest ending that occurred before. Returns what followed it last time, and its length."""
        following, matched = 0, 0
        for length in MATCHES:
            start = self.text.rfind(self.text[-length:], 0, following or -1) if length < len(tokens) else -1
            if start < 0:
                break
            following, matched = start + length, length
        guess = tokens[following : following + MAX_DRAFT] if matched else []
        return (guess * MAX_DRAFT)[:MAX_DRAFT], matched  # a guess that reaches the end of the text repeats


def _match_class(matched: int) -> int:
    return sum(length <= matched for length in MATCHES) - 1


class PromptLookup(Speculator):
    """Guesses that a sequence goes on as it did when its ending last occurred."""

    def __init__(self, token_cost: float, draft_cost: float = 0.0) -> None:
        super().__init__(token_cost, draft_cost)
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def propose(self, rows: list[Row], room: int) -> list[list[int]]:
        guesses, chances = self.look_up(rows)
        return [guess[:length] for guess, length in zip(guesses, self.worthwhile(chances, room), strict=True)]

    def look_up(self, rows: list[Row]) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's guess, and the chances of its tokens."""
        self.max_plain_steps = sys.maxsize
        if len(rows) > MAX_ROWS:
            return [[] for _ in rows], [[] for _ in rows]
        histories = []
        for sequence, sampler in rows:
            history = _History()
            if sampler.can_speculate:
                history = self._histories.setdefault(sequence, history)
                history.catch_up(sequence.tokens)
                if history.hits[len(MATCHES) - 1] > 4:  # it has copied long passages, and may soon again
                    self.max_plain_steps = 2
            histories.append(history)
        return [history.guess for history in histories], [history.chances() for history in histories]
