"""Which tokens a harmony reply may draw: analysis within its budget, then a message that follows the grammar."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.grammar import masks
from jaxinfer.text.reply.harmony import Framer, marker_tokens
from jaxinfer.text.reply.markup import ANALYSIS, CHANNEL, COMMENTARY, FINAL, MESSAGE, NEXT_MESSAGE, ReplyFormat
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.grammar.matcher import Matcher


class Channels:
    """Follows one reply. The `matcher`'s grammar starts after a <|channel|>, or in an answer that the prompt opens."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, reply: ReplyFormat, budget: int, matcher: "Matcher | None"
    ) -> None:
        opening = reply.harmony_opening or ""
        self.matcher, self._tokenizer, self._vocab_size = matcher, tokenizer, vocab_size
        self._framer, self._markers = Framer(opening), marker_tokens(tokenizer)
        self._analysis, self._next_message = map(tokenizer.marker_ids, (ANALYSIS + MESSAGE, NEXT_MESSAGE))
        self._answers: list[list[int]] = [[]]  # how a header may go on once the reasoning is over
        if matcher is None:
            channels = [FINAL + MESSAGE, COMMENTARY] if reply.tools else [FINAL + MESSAGE]
            self._answers = list(map(tokenizer.marker_ids, channels))
        self._left = budget  # tokens of reasoning
        self._may_reason = not opening  # under a grammar, the next channel may still be `analysis`
        self._scripts: list[list[int]] = []  # if there are any, the reply goes on with one of them
        if opening == CHANNEL:  # thinking is off
            self._left, self._scripts = 0, list(filter(None, self._answers))
        elif matcher and not opening:
            self._scripts = [tokenizer.marker_ids(CHANNEL)]
        self._close_if_spent()

    @property
    def in_answer(self) -> bool:
        header = self._framer.header
        return header is not None and (header.channel == FINAL or bool(header.recipient))

    @property
    def lookahead(self) -> int:
        """For how many tokens `mask` holds, without a grammar."""
        if self._scripts:
            return 1
        return sys.maxsize if self.in_answer else max(1, self._left)

    def mask(self) -> np.ndarray | None:
        if self._scripts:
            return masks.only([script[0] for script in self._scripts], self._vocab_size)
        if self.matcher is None:
            return None
        if self._is_reasoning:  # only <|end|> leads out of it
            others = self._markers.keys() - {self._next_message[0]}
            return ~masks.only([*others, *self._tokenizer.eos_ids], self._vocab_size)
        return self.matcher.mask() | masks.only(self._analysis[:1] if self._may_reason else [], self._vocab_size)

    def accept(self, token: int) -> None:
        if self._scripts:
            self._scripts = [script[1:] for script in self._scripts if script[0] == token and len(script) > 1]
        elif self._is_reasoning:
            self._left -= 1
            if self.matcher and token == self._next_message[0]:
                self._scripts = [self._next_message[1:]]
        elif self.matcher:
            if self._may_reason and token == self._analysis[0]:
                self._scripts = [self._analysis[1:]]
            else:
                self.matcher.accept(token)
            self._may_reason = False
        data = b"" if self._tokenizer.is_control(token) else self._tokenizer.token_bytes(token)
        self._framer.feed(data.decode(errors="replace"), self._markers.get(token, ""))
        self._close_if_spent()

    @property
    def _is_reasoning(self) -> bool:
        return self._framer.header is not None and self._framer.header.is_reasoning

    def _close_if_spent(self) -> None:
        """The next channel is fixed too, or the model could start another analysis."""
        if self._is_reasoning and self._left <= 0 and not self._scripts:
            self._scripts = [self._next_message + answer for answer in self._answers]
