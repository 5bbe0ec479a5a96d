"""Which tokens a reply may draw: a think block within its budget, then an answer that follows the grammar."""

import sys
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.grammar import masks
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.text.reply.markup import ReplyFormat, ThinkFormat

if TYPE_CHECKING:
    from jaxinfer.grammar.matcher import Matcher

_NO_THINKING = ThinkFormat("", "")


class _Phase(Enum):
    OPENING = auto()  # the model may yet open a think block
    REASONING = auto()
    ANSWER = auto()


class ThinkBlock:
    """Follows one reply. `direct` matches an answer that comes first, and `reasoned` one after reasoning."""

    def __init__(
        self,
        shared: Constraints,
        reply: ReplyFormat,
        budget: int,
        direct: "Matcher | None",
        reasoned: "Matcher | None",
    ) -> None:
        self._shared, self._think, self._budget = shared, reply.think or _NO_THINKING, budget
        self._open_ids, self._close_ids = (
            shared.tokenizer.marker_ids(marker) if marker else [] for marker in (self._think.open, self._think.close)
        )
        self.matcher, self._reasoned = direct, reasoned
        self._has_grammar = bool(direct or reasoned)
        self._phase = _Phase.OPENING if reply.may_open_reasoning else _Phase.ANSWER
        self._phase = _Phase.REASONING if reply.starts_in_reasoning else self._phase
        self._count = 0  # tokens in this phase
        self._tail = b""  # the end of this phase's text

    @property
    def in_answer(self) -> bool:
        return self._phase is _Phase.ANSWER

    @property
    def lookahead(self) -> int:
        """For how many tokens `mask` holds, without a grammar."""
        if self._phase is _Phase.ANSWER:
            return sys.maxsize
        return max(1, self._budget - (self._count if self._phase is _Phase.REASONING else 0))

    def mask(self) -> np.ndarray | None:
        vocab_size = self._shared.vocab_size
        if self._phase is _Phase.REASONING and self._count >= self._budget:
            forced = self._close_ids
            return masks.only([forced[(self._count - self._budget) % len(forced)]], vocab_size)
        if not self._has_grammar:
            return None
        if self._phase is _Phase.REASONING:
            close = self._think.close.encode()
            begun = next(close[:cut] for cut in reversed(range(len(close))) if self._tail.endswith(close[:cut]))
            return self._shared.reasoning_mask(begun, close)
        if self._phase is _Phase.OPENING:
            opener = masks.only([self._open_ids[self._count]], vocab_size)
            return opener | self.matcher.mask() if self.matcher else opener
        assert self.matcher is not None
        return self.matcher.mask()

    def accept(self, token: int) -> None:
        tokenizer = self._shared.tokenizer
        if self._phase is _Phase.ANSWER:
            if self.matcher:
                self.matcher.accept(token)
        else:
            text = tokenizer.token_bytes(token)
            hidden = tokenizer.is_control(token) and token not in (*self._open_ids, *self._close_ids)
            self._tail += b"" if hidden else text
            self._count += 1
            if self._phase is _Phase.OPENING:
                self._accept_opening(token)
            else:
                self._accept_reasoning()

    def _accept_opening(self, token: int) -> None:
        opener, text = self._think.open.encode(), self._tail.lstrip()
        if self._has_grammar:
            opening = token == self._open_ids[self._count - 1]
            opened = opening and self._count == len(self._open_ids)
            if self.matcher and (not opening or masks.allows(self.matcher.mask(), token)):
                self.matcher.accept(token)
            else:
                self.matcher = None
        else:
            opening, opened = opener.startswith(text), text.startswith(opener)
        if opened:
            self._phase, self._count, self._tail = _Phase.REASONING, 0, text[len(opener) :]
        elif not opening:
            self._phase = _Phase.ANSWER

    def _accept_reasoning(self) -> None:
        close = self._think.close.encode()
        if close in self._tail:
            self._phase, self.matcher = _Phase.ANSWER, self._reasoned
        self._tail = self._tail[-len(close) :]
