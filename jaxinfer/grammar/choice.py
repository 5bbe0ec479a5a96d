"""Which tokens a choice may draw: free reasoning within its budget, then an answer that follows the grammar."""

import hashlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfer.errors import InputError, warn_once
from jaxinfer.grammar import masks
from jaxinfer.grammar.channels import Channels
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.grammar.think_block import ThinkBlock
from jaxinfer.sampling_params import SamplingParams, answer_forms
from jaxinfer.text.reply.markup import ReplyFormat

if TYPE_CHECKING:  # these import libraries that only a request with a grammar should wait for
    from jaxinfer.grammar.lark import AnswerGrammar
    from jaxinfer.grammar.matcher import Matcher

MAX_STEPS = 64  # the most tokens that one dispatch may draw for a row


class Constraint:
    """Follows one reply, which may be free. One that cannot be enforced raises InputError."""

    def __init__(self, shared: Constraints, params: SamplingParams, reply: ReplyFormat) -> None:
        self._shared, self.begun = shared, reply.begun
        if params.thinking_budget is not None and reply.think is None:
            warn_once("thinking_budget is ignored: it applies to chats whose template has a <think> block")
        budget = sys.maxsize if params.thinking_budget is None else params.thinking_budget
        self.has_grammar = bool(forms := answer_forms(params))
        self._grammar = shared.written(params, reply) if forms else None
        if not forms and any(tool.get("strict") is True for tool in reply.tools):
            warn_once("a tool is strict, but only forced calls follow their schema; set tool_choice to force one")
        direct, reasoned = self._matchers(self._grammar, forms[0], reply) if self._grammar else (None, None)
        self._reply: ThinkBlock | Channels
        if reply.is_harmony:
            self._reply = Channels(shared.tokenizer, shared.vocab_size, reply, budget, direct)
        else:
            self._reply = ThinkBlock(shared, reply, budget, direct, reasoned)
        self._mask: np.ndarray | None = None

    def _matchers(
        self, grammar: "AnswerGrammar", setting: str, reply: ReplyFormat
    ) -> tuple["Matcher | None", "Matcher | None"]:
        """For an answer that comes first, and for one that follows a think block."""

        def matcher(lead: str) -> "Matcher":
            return self._shared.compiler().matcher(f"start: {lead} answer\n{grammar.rules}", setting)

        # Each lead is blank space that the model expects to write and that the output drops.
        direct = None if reply.starts_in_reasoning else matcher('" "?' if reply.drops_leading_space else "")
        encode = self._shared.tokenizer.encode_parts
        if direct and reply.begun and not direct.skip(encode([reply.begun], False, whole=False)):
            raise InputError(f"continue_final_message goes on with {reply.begun!r:.80}, which does not fit {setting}")
        return direct, matcher(r"/\n{1,2}/?") if reply.starts_in_reasoning or reply.may_open_reasoning else None

    @property
    def lookahead(self) -> int:
        """For how many tokens `mask` holds."""
        return 1 if self.has_grammar else self._reply.lookahead

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied and allows nothing more."""
        return self._reply.in_answer and self._reply.matcher is not None and self._reply.matcher.complete

    @property
    def error(self) -> str | None:
        cause = self._reply.matcher.error if self._reply.matcher else None
        return cause and f"the output's grammar failed: {cause}"

    def mismatch(self, text: str, tool_calls: list[dict[str, Any]]) -> str | None:
        """Why the finished answer fails a part of its schema that the grammar could not enforce."""
        return self._grammar.mismatch(self.begun + text, tool_calls) if self._grammar else None

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next; None allows all."""
        if self._mask is None:
            self._mask = self._reply.mask()
        return self._mask

    def accept(self, token: int) -> None:
        if token in self._shared.tokenizer.eos_ids and self.has_grammar:
            return
        self._reply.accept(token)
        self._mask = None


def random_key(seed: int, choice: int) -> np.ndarray:
    """int32 [2]. With the position, it is all that a draw's random number depends on."""
    return np.frombuffer(hashlib.blake2b(f"{seed},{choice}".encode(), digest_size=8).digest(), "<i4")


def check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(params, name) or [0])) >= vocab_size:
            raise InputError(f"{name} names token {highest}, but the model's ids end at {vocab_size - 1}")


class ChoiceSampler(Constraint):
    """The sampling state of one choice. It lives on the host, so preemption loses none of it.

    `params` must be resolved. A setting that this model or prompt cannot follow raises InputError.
    """

    def __init__(
        self,
        params: SamplingParams,
        choice: int,
        prompt_ids: Sequence[int],
        constraints: Constraints,
        reply: ReplyFormat | None = None,
    ) -> None:
        assert params.seed is not None
        check_token_ids(params, constraints.vocab_size)
        self.params, self.prompt_ids = params, prompt_ids
        self.key = random_key(params.seed, choice)
        self.generated: list[int] = []
        self.mu = 2 * params.mirostat_tau
        super().__init__(constraints, params, reply or ReplyFormat())
        # After a finished grammar only an end token is allowed, so there it counts even with `ignore_eos`.
        ignores_eos = params.ignore_eos and not self.has_grammar
        self._end_ids = {*params.stop_token_ids, *(() if ignores_eos else constraints.tokenizer.eos_ids)}

    def accept(self, token: int, mu: float = 0.0) -> None:
        """Records a kept token, with the mirostat threshold that the sampler returned beside it."""
        self.generated.append(int(token))
        if self.params.mirostat:
            self.mu = float(mu)
        super().accept(int(token))

    def ends_turn(self, token: int) -> bool:
        return token in self._end_ids

    def mask(self, drafted: int = 0) -> np.ndarray | None:
        """The tokens allowed at the next `lookahead` positions, or after `drafted` more tokens. None allows all."""
        mask = super().mask()
        if self._shared.unsuppressed is not None:
            mask = masks.narrowed(mask, self._shared.unsuppressed)
        if len(self.generated) + drafted >= self.params.min_tokens:
            return mask
        return masks.narrowed(mask, ~masks.only(self._end_ids, self._shared.vocab_size))

    @property
    def lookahead(self) -> int:
        """How many tokens may be drawn under the present mask."""
        short = self.params.min_tokens - len(self.generated)
        limit = min(short, MAX_STEPS) if short > 0 else MAX_STEPS
        return min(limit, super().lookahead)

    @property
    def can_speculate(self) -> bool:
        """Mirostat's threshold and a grammar's mask are known only once the token before has been drawn."""
        return not self.params.mirostat and super().lookahead > MAX_STEPS
