"""What the scheduler knows of a sequence, what it asks of one step, and what the step draws."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

PageKey = tuple["CachedPage | None", tuple[int, ...]]  # the page before, and the page's own tokens


@dataclass(eq=False)
class CachedPage:
    """A whole page in the prefix cache. Any sequence with the same tokens up to its end may read it."""

    key: PageKey
    pages: list[int]  # its id; a sequence's first page brings its sink page too
    users: int = 0


@dataclass(eq=False)
class Sequence:
    """Tokens on their way through the model. Those from `computed` on have no keys and values yet."""

    tokens: list[int]
    limit: int = 0  # it samples until it has this many tokens; 0: it only reads its own
    wanted: range = range(0)  # positions whose logits are still to be reported
    interactive: bool = False  # somebody watches its tokens arrive

    computed: int = 0
    pages: list[int] = field(default_factory=list)  # its page table
    tail: int = -1  # which buffer holds its unfinished page; -1 unless it is running
    shared: list[CachedPage] = field(default_factory=list)  # its leading pages that are in the prefix cache

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.limit > 0 and self.pending == 1

    @property
    def reusable(self) -> int:
        """Leading tokens whose logits nobody needs."""
        return self.wanted.start if self.wanted else len(self.tokens) - 1


class Span(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    past: int  # its tokens that are in the cache already
    tokens: list[int]  # the last `drafted` of them are draft tokens
    drafted: int = 0

    @property
    def end(self) -> int:
        return self.past + len(self.tokens)

    @property
    def samples(self) -> bool:
        return self.sequence.limit > 0 and self.end >= len(self.sequence.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]


class DrawnToken(NamedTuple):
    """One sampled token, on the host. The fields are those of the sampler's `Sampled`."""

    token: int
    failed: bool
    logprob: float
    top_tokens: np.ndarray
    top_logprobs: np.ndarray
    mu: float
