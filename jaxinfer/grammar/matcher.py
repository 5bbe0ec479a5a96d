"""llguidance, which is imported only when a request needs it."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from jaxinfer.errors import InputError
from jaxinfer.grammar import masks
from jaxinfer.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can stand for
_CACHED_GRAMMARS = 32


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, parser: Any, vocab_size: int, end_mask: np.ndarray) -> None:
        self._parser, self._vocab_size, self._end_mask = parser, vocab_size, end_mask

    def copy(self) -> "Matcher":
        return Matcher(self._parser.deep_copy(), self._vocab_size, self._end_mask)

    def mask(self) -> np.ndarray:
        mask = np.frombuffer(self._parser.compute_bitmask(), np.uint32).copy()
        mask[self._vocab_size // 32] &= np.uint32((1 << self._vocab_size % 32) - 1)  # the stand-in end token
        mask = mask[: len(self._end_mask)]
        return mask | self._end_mask if self._parser.is_accepting() else mask

    def accept(self, token: int) -> None:
        self._parser.consume_token(token)

    @property
    def complete(self) -> bool:
        return self._parser.is_stopped() and not self._parser.is_error()

    @property
    def error(self) -> str | None:
        return _cause(self._parser.get_error()) if self._parser.is_error() else None


class Compiler:
    """Compiles grammars for one vocabulary. Building it takes about a second for a large one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        import llguidance

        self._vocab_size = vocab_size
        self._end_mask = masks.only(tokenizer.eos_ids, vocab_size)
        self.texts = list(map(tokenizer.token_bytes, range(vocab_size)))
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer, self.texts)))
        self._start = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str, setting: str) -> Matcher:
        """A matcher at the grammar's start. `setting` names the user's option in an error."""
        start = self._start(grammar)
        if start.error:
            raise InputError(f"{setting} cannot be enforced: {start.error}")
        return start.copy()

    def _compile(self, grammar: str) -> Matcher:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        parser = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        return Matcher(parser, self._vocab_size, self._end_mask)


class _Vocabulary:
    """What llguidance asks of a tokenizer. A model has any number of end tokens, so one past the last stands in."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, texts: list[bytes]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = len(texts)
        self.tokens = [*texts, _SPECIAL + b"<end>"]
        for token in range(len(texts)):
            if tokenizer.is_control(token) or token in tokenizer.eos_ids:
                self.tokens[token] = _SPECIAL + self.tokens[token]
        self._byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Text that a grammar forces is offered in the tokens that the model saw in training."""
        ids = self._tokenizer.encode_parts([data.decode()], add_bos=False, whole=False)
        if b"".join(self.tokens[token] for token in ids if token < self.eos_token_id) == data:
            return ids
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]  # the encoder changed the text


def _cause(message: str) -> str:
    """llguidance's message without its quotation of the generated grammar."""
    message = re.split(r"\n\s*\d+ \| |\n<state>|\n<non-verbose", message)[0]
    return " ".join(re.sub(r"^(at )?\d+\(\d+\): ", "", message).split())[:400]
