"""Following a grammar with llguidance."""

import re
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np

from jaxinfer.errors import InputError
from jaxinfer.grammar import masks
from jaxinfer.text.tokenizer import Tokenizer

MAX_DIGITS = 20  # in a row, in a JSON number
_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can stand for
_CACHED_GRAMMARS = 32
_LONGEST_TOKEN = 1000  # bytes; llguidance panics beyond about 1,024
_BYTE_TOKENS = llguidance.LLTokenizer("byte")
# llguidance's own limits on a token's work end an answer halfway, for schemas that relax.py lets through.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=1 << 18, step_max_items=1 << 22, step_lexer_fuel=1 << 22, verbose_errors=False
)


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, parser: Any, tokens: "Compiler", is_json: bool) -> None:
        self._parser, self._tokens, self._is_json = parser, tokens, is_json
        self._digits = 0  # that the text ends with

    def mask(self) -> np.ndarray:
        tokens = self._tokens
        mask = np.frombuffer(self._parser.compute_bitmask(), np.uint32).copy()
        mask[len(tokens.texts) // 32] &= np.uint32((1 << len(tokens.texts) % 32) - 1)  # the stand-in end token
        mask = mask[: len(tokens.ends)]
        if self._parser.is_accepting():
            mask |= tokens.ends
        # JSON lets a number go on for ever, and small models do. Where a letter may follow, the digits are in a string.
        if self._is_json and self._digits >= MAX_DIGITS and not (mask & tokens.letter).any():
            return mask & ~tokens.digits if (mask & ~tokens.digits).any() else mask
        return mask

    def accept(self, token: int) -> None:
        self._parser.consume_token(token)
        text = self._tokens.texts[token]
        self._digits = len(text) - len(text.rstrip(b"0123456789")) + (self._digits if text.isdigit() else 0)

    def skip(self, tokens: Iterable[int]) -> bool:
        """Goes past tokens that the prompt already holds. False if the grammar does not allow them."""
        for token in tokens:
            if not self._parser.validate_tokens([token]):
                return False
            self.accept(token)
        return True

    @property
    def complete(self) -> bool:
        return self._parser.is_stopped() and not self._parser.is_error()

    @property
    def error(self) -> str | None:
        return _cause(self._parser.get_error()) if self._parser.is_error() else None


class Compiler:
    """Compiles grammars for one vocabulary. Building it takes about a second for a large one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.texts = list(map(tokenizer.token_bytes, range(vocab_size)))
        self.ends = masks.only(tokenizer.eos_ids, vocab_size)
        self.digits = masks.only((token for token, text in enumerate(self.texts) if text[:1].isdigit()), vocab_size)
        self.letter = masks.only((token for token, text in enumerate(self.texts) if text == b"a"), vocab_size)
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer, self.texts)))
        self._start = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._copying = threading.Lock()

    def matcher(self, grammar: str, setting: str) -> Matcher:
        """A matcher at the grammar's start. `setting` is the field of SamplingParams that the grammar stands for."""
        start = self._start(grammar)
        with self._copying:
            matcher = Matcher(start.deep_copy(), self, is_json=setting in ("json_schema", "tool_choice"))
        if matcher.error:
            raise InputError(f"{setting} cannot be enforced: {matcher.error}")
        return matcher

    def _compile(self, grammar: str) -> Any:
        parser = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
        parser.compute_bitmask()  # some limits show only now, and a dry run draws no token
        return parser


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
            if len(self.tokens[token]) > _LONGEST_TOKEN:
                self.tokens[token] = b""  # never offered; shorter tokens can spell the same text
        self._byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Text that a grammar forces is offered in the tokens that the model saw in training."""
        ids = self._tokenizer.encode_parts([data.decode()], add_bos=False, whole=False)
        if b"".join(self.tokens[token] for token in ids if token < self.eos_token_id) == data:
            return ids
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]  # the encoder changed the text


def compile_fault(expression: str) -> str | None:
    """Why llguidance cannot compile or begin to follow a Lark expression, which its rules may follow on later lines."""
    parser = _byte_parser(expression)
    parser.compute_bitmask()
    return _cause(parser.get_error()) if parser.is_error() else None


@lru_cache(4096)
def compiles(expression: str) -> bool:
    return compile_fault(expression) is None


def accepts(expression: str, text: str) -> bool:
    parser = _byte_parser(expression)
    return parser.consume_tokens(list(text.encode())) and parser.is_accepting()


def _byte_parser(expression: str) -> Any:
    return llguidance.LLMatcher(_BYTE_TOKENS, f"start: {expression}", log_level=0, limits=_LIMITS)


def _cause(message: str) -> str:
    """llguidance's message without its quotation of the generated grammar."""
    message = re.split(r"\n\s*\d+ \| |\n<state>|\n<non-verbose", message)[0]
    return " ".join(re.sub(r"^(at )?\d+\(\d+\): ", "", message).split())[:400]
