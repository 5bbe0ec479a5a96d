"""A reply's constraint: free reasoning within its budget, then an answer that follows the grammar."""

import sys
import threading
from enum import Enum, auto
from typing import Any

import numpy as np

from jaxinfer.errors import InputError, warn_once
from jaxinfer.grammar import masks
from jaxinfer.grammar.lark import AnswerGrammar, answer_grammar
from jaxinfer.grammar.matcher import Compiler, Matcher
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.markup import ReplyFormat, ThinkMarkers
from jaxinfer.text.tokenizer import Tokenizer

_NO_THINKING = ThinkMarkers("", "", (), ())


class Constraints:
    """Starts the constraints of one model's requests, and holds what they share. It costs nothing until used."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self._compiler: Compiler | None = None
        self._building = threading.Lock()
        self._reasoning_masks: dict[tuple[bytes, ...], np.ndarray] = {}
        self._latest: tuple[SamplingParams, ReplyFormat, AnswerGrammar | None] | None = None

    def start(self, params: SamplingParams, reply: ReplyFormat) -> "Constraint | None":
        """None if the reply is free. Raises InputError for a constraint that cannot be enforced."""
        may_reason = reply.starts_in_reasoning or reply.may_open_reasoning
        if params.thinking_budget is not None and reply.think is None:
            warn_once("thinking_budget is ignored: it applies to chats whose template has a <think> block")
        budget = params.thinking_budget if may_reason else None
        grammar = self._written(params, reply)
        if grammar is None:
            return None if budget is None else Constraint(self, reply, budget, None, None)
        setting = next(
            (n for n in ("json_schema", "regex", "choices") if getattr(params, n) is not None), "tool_choice"
        )

        def matcher(lead: str) -> Matcher:
            return self._grammars().matcher(f"start: {lead} answer\n{grammar.rules}", setting)

        # Each lead is blank space that the model expects to write and that the output drops.
        direct = None if reply.starts_in_reasoning else matcher('" "?' if reply.drops_leading_space else "")
        if direct and reply.begun and not direct.skip(self.tokenizer.encode_parts([reply.begun], False, whole=False)):
            raise InputError(f"continue_final_message goes on with {reply.begun!r:.80}, which does not fit {setting}")
        return Constraint(self, reply, budget, direct, matcher(r"/\n{1,2}/?") if may_reason else None, grammar)

    def reasoning_mask(self, begun: bytes, close: bytes) -> np.ndarray:
        """Forbids ending the turn, and any token that would close the reasoning and go on into the answer.

        `begun` is the start of `close` that the text so far ends with.
        """
        key = (begun, close)
        if key not in self._reasoning_masks:
            texts = enumerate(self._grammars().texts)
            overruns = [token for token, text in texts if (begun + text).partition(close)[2].strip(b"\r\n")]
            self._reasoning_masks[key] = ~masks.only([*overruns, *self.tokenizer.eos_ids], self.vocab_size)
        return self._reasoning_masks[key]

    def _written(self, params: SamplingParams, reply: ReplyFormat) -> AnswerGrammar | None:
        """Written once for all the choices of a request."""
        latest = self._latest
        if latest is None or latest[0] is not params or latest[1] != reply:
            latest = self._latest = params, reply, answer_grammar(params, reply, self.tokenizer.controls.ids)
        return latest[2]

    def _grammars(self) -> Compiler:
        with self._building:
            if self._compiler is None:
                if not self.tokenizer.vocab_size:
                    raise InputError(f"structured output needs a tokenizer, and {self.tokenizer.name} has none")
                self._compiler = Compiler(self.tokenizer, self.vocab_size)
            return self._compiler


class _Phase(Enum):
    OPENING = auto()  # the model may yet open a think block
    REASONING = auto()
    ANSWER = auto()


class Constraint:
    """Follows one reply. `direct` is the grammar for a reply without reasoning, `reasoned` for what follows it."""

    def __init__(
        self,
        shared: Constraints,
        reply: ReplyFormat,
        budget: int | None,
        direct: Matcher | None,
        reasoned: Matcher | None,
        grammar: AnswerGrammar | None = None,
    ) -> None:
        self._grammar, self._begun = grammar, reply.begun
        self.has_grammar = direct is not None or reasoned is not None
        self._shared, self._think = shared, reply.think or _NO_THINKING
        self._matcher, self._reasoned = direct, reasoned
        self._budget = sys.maxsize if budget is None else budget
        self._phase = _Phase.OPENING if reply.may_open_reasoning else _Phase.ANSWER
        self._phase = _Phase.REASONING if reply.starts_in_reasoning else self._phase
        self._count = 0  # tokens in this phase
        self._tail = b""  # the end of this phase's text
        self._mask: np.ndarray | None = None

    @property
    def lookahead(self) -> int:
        """For how many tokens `mask` holds."""
        if self.has_grammar:
            return 1
        if self._phase is _Phase.ANSWER:
            return sys.maxsize
        return max(1, self._budget - (self._count if self._phase is _Phase.REASONING else 0))

    @property
    def complete(self) -> bool:
        return self._phase is _Phase.ANSWER and self._matcher is not None and self._matcher.complete

    @property
    def error(self) -> str | None:
        cause = self._matcher.error if self._matcher else None
        return cause and f"the output's grammar failed: {cause}"

    def mismatch(self, text: str, tool_calls: list[dict[str, Any]]) -> str | None:
        """Why the finished answer fails a part of its schema that the grammar could not enforce."""
        return self._grammar.mismatch(self._begun + text, tool_calls) if self._grammar else None

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next; None allows all."""
        if self._mask is None:
            self._mask = self._next_mask()
        return self._mask

    def accept(self, token: int) -> None:
        tokenizer = self._shared.tokenizer
        if token in tokenizer.eos_ids and self.has_grammar:
            return
        if self._phase is _Phase.ANSWER:
            if self._matcher:
                self._matcher.accept(token)
        else:
            text = tokenizer.token_bytes(token)
            hidden = tokenizer.is_control(token) and text not in (self._think.open.encode(), self._think.close.encode())
            self._tail += b"" if hidden else text
            self._count += 1
            if self._phase is _Phase.OPENING:
                self._accept_opening(token)
            else:
                self._accept_reasoning()
        self._mask = None

    def _accept_opening(self, token: int) -> None:
        opener, text = self._think.open.encode(), self._tail.lstrip()
        if self.has_grammar:
            opening = token == self._think.open_ids[self._count - 1]
            opened = opening and self._count == len(self._think.open_ids)
            if self._matcher and (not opening or masks.allows(self._matcher.mask(), token)):
                self._matcher.accept(token)
            else:
                self._matcher = None
        else:
            opening, opened = opener.startswith(text), text.startswith(opener)
        if opened:
            self._phase, self._count, self._tail = _Phase.REASONING, 0, text[len(opener) :]
        elif not opening:
            self._phase = _Phase.ANSWER

    def _accept_reasoning(self) -> None:
        close = self._think.close.encode()
        if close in self._tail:
            self._phase, self._matcher = _Phase.ANSWER, self._reasoned
        self._tail = self._tail[-len(close) :]

    def _next_mask(self) -> np.ndarray | None:
        vocab_size = self._shared.vocab_size
        if self._phase is _Phase.REASONING and self._count >= self._budget:
            forced = self._think.close_ids
            return masks.only([forced[(self._count - self._budget) % len(forced)]], vocab_size)
        if not self.has_grammar:
            return None
        if self._phase is _Phase.REASONING:
            close = self._think.close.encode()
            begun = next(close[:cut] for cut in reversed(range(len(close))) if self._tail.endswith(close[:cut]))
            return self._shared.reasoning_mask(begun, close)
        if self._phase is _Phase.OPENING:
            opener = masks.only([self._think.open_ids[self._count]], vocab_size)
            return opener | self._matcher.mask() if self._matcher else opener
        assert self._matcher is not None
        return self._matcher.mask()
