"""The compiler, grammars and masks that all of a model's requests share."""

import threading
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.errors import InputError
from jaxinfer.grammar import masks
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.markup import ReplyFormat
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # these import libraries that only a request with a grammar should wait for
    from jaxinfer.grammar.lark import AnswerGrammar
    from jaxinfer.grammar.matcher import Compiler


class Constraints:
    """What the constraints of one model's requests share. It costs nothing until used."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        suppressed = tokenizer.vocabulary.suppressed_ids
        self.unsuppressed = ~masks.only(suppressed, vocab_size) if suppressed else None
        self._compiler: Compiler | None = None
        self._building = threading.Lock()
        self._reasoning_masks: dict[tuple[bytes, ...], np.ndarray] = {}
        self._latest: tuple[SamplingParams, ReplyFormat, AnswerGrammar] | None = None

    def reasoning_mask(self, begun: bytes, close: bytes) -> np.ndarray:
        """Forbids ending the turn, and any token that would close the reasoning and go on into the answer.

        `begun` is the start of `close` that the text so far ends with.
        """
        key = (begun, close)
        if key not in self._reasoning_masks:
            texts = enumerate(self.compiler().texts)
            overruns = [token for token, text in texts if (begun + text).partition(close)[2].strip(b"\r\n")]
            self._reasoning_masks[key] = ~masks.only([*overruns, *self.tokenizer.eos_ids], self.vocab_size)
        return self._reasoning_masks[key]

    def written(self, params: SamplingParams, reply: ReplyFormat) -> "AnswerGrammar":
        """Written once for all the choices of a request."""
        from jaxinfer.grammar.lark import answer_grammar

        latest = self._latest
        if latest is None or latest[0] is not params or latest[1] != reply:
            latest = self._latest = params, reply, answer_grammar(params, reply, self.tokenizer.controls)
        return latest[2]

    def compiler(self) -> "Compiler":
        from jaxinfer.grammar.matcher import Compiler

        with self._building:
            if self._compiler is None:
                if not self.tokenizer.vocab_size:
                    raise InputError(f"structured output needs a tokenizer, and {self.tokenizer.name} has none")
                self._compiler = Compiler(self.tokenizer, self.vocab_size)
            return self._compiler
