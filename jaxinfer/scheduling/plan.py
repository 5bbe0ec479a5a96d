"""What the scheduler knows of a sequence, and what it asks of one step. Integers only."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Sequence:
    """Tokens on their way through the model. Those from `computed` on have no keys and values yet."""

    tokens: list[int]
    limit: int = 0  # it samples until it has this many tokens; 0: it only reads its own
    wanted: range = range(0)  # positions whose logits are still to be reported
    interactive: bool = False  # somebody watches its tokens arrive
    synthetic: int = 0  # leading tokens that count as computed, on random pages (for benchmarks)
    owner: Any = None

    computed: int = 0
    pages: list[int] = field(default_factory=list)  # its page table
    tail: int = -1  # while it runs
    shared: list[Any] = field(default_factory=list)  # the prefix cache's entries for its leading pages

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
    past: int
    tokens: list[int]  # the last `drafted` are guesses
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
