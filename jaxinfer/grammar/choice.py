"""The sampling state of one choice. It lives on the host, so preemption loses none of it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.errors import InputError
from jaxinfer.grammar import masks
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.markup import ReplyFormat

MAX_STEPS = 64  # the most tokens that one dispatch may draw for a row


def random_key(seed: int, choice: int) -> np.ndarray:
    """int32 [2]. With the position, it is all that a draw's random number depends on."""
    return np.frombuffer(hashlib.blake2b(f"{seed},{choice}".encode(), digest_size=8).digest(), "<i4")


def check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(params, name) or [0])) >= vocab_size:
            raise InputError(f"{name} names token {highest}, but the model's ids end at {vocab_size - 1}")


class ChoiceSampler:
    """`params` must be resolved. A setting that this model or prompt cannot follow raises InputError."""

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
        self._constraint = constraints.start(params, reply or ReplyFormat())
        self._vocab_size = constraints.vocab_size
        # After a finished grammar only an end token is allowed, so there it counts even with `ignore_eos`.
        ignores_eos = params.ignore_eos and not (self._constraint and self._constraint.has_grammar)
        self._end_ids = {*params.stop_token_ids, *(() if ignores_eos else constraints.tokenizer.eos_ids)}

    def accept(self, token: int, mu: float = 0.0) -> None:
        """Records a kept token, with the mirostat threshold that the sampler returned beside it."""
        self.generated.append(int(token))
        if self.params.mirostat:
            self.mu = float(mu)
        if self._constraint:
            self._constraint.accept(int(token))

    def ends_turn(self, token: int) -> bool:
        return token in self._end_ids

    def mask(self, drafted: int = 0) -> np.ndarray | None:
        """The tokens allowed at the next `lookahead` positions, or after `drafted` more tokens. None allows all."""
        mask = self._constraint.mask() if self._constraint else None
        if len(self.generated) + drafted >= self.params.min_tokens:
            return mask
        going_on = ~masks.only(self._end_ids, self._vocab_size)
        if mask is None:
            return going_on
        return mask & going_on if (mask & going_on).any() else mask

    @property
    def lookahead(self) -> int:
        """How many tokens may be drawn under the present mask."""
        short = self.params.min_tokens - len(self.generated)
        limit = min(short, MAX_STEPS) if short > 0 else MAX_STEPS
        return min(limit, self._constraint.lookahead) if self._constraint else limit

    @property
    def can_speculate(self) -> bool:
        """Mirostat's threshold and a grammar's mask are known only once the token before has been drawn."""
        return not self.params.mirostat and (not self._constraint or self._constraint.lookahead > MAX_STEPS)

    @property
    def complete(self) -> bool:
        """Whether the grammar is satisfied and allows nothing more."""
        return self._constraint is not None and self._constraint.complete

    @property
    def error(self) -> str | None:
        return self._constraint.error if self._constraint else None

    def mismatch(self, text: str, tool_calls: list[dict[str, Any]]) -> str | None:
        """Why the finished answer fails a part of its schema that the grammar could not enforce."""
        return self._constraint.mismatch(text, tool_calls) if self._constraint else None
