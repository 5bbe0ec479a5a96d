"""The likelihood of a continuation, and the logits of a text."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinfer.engine.requests import Prompts, Reads, Task, integers, is_conversation
from jaxinfer.errors import InputError
from jaxinfer.results import Score
from jaxinfer.scheduling.sequences import Sequence


class Scoring(Task):
    """Scores the tokens from `start` on."""

    def __init__(self, tokens: list[int], start: int) -> None:
        wanted = range(start - 1, len(tokens) - 1)
        super().__init__(tokens, [Sequence(tokens[: wanted.stop], wanted=wanted)])
        self.top, self.done = 1, not wanted

    @property
    def result(self) -> Score:
        if self.error:
            return failed_score(self.error)
        each, tokens = [entry.logprob for entry in self.scores], [entry.token for entry in self.scores]
        return Score(math.fsum(each), each, all(entry.token in entry.top for entry in self.scores), tokens)


class Logits(Task):
    reads = Reads.LOGITS

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens, [Sequence(list(tokens), wanted=range(len(tokens)))])
        self.rows: list[np.ndarray] = []

    def take(self, sequence: Sequence, read: list[np.ndarray]) -> None:
        self.rows += read


def failed_score(error: str) -> Score:
    return Score(math.nan, [], False, [], error)


def scoring(prompts: Prompts, pair: Any, template_args: Mapping[str, Any] | None = None) -> Scoring:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(f"score takes (context, continuation) pairs, not {pair!r:.80}")
    context, continuation = pair
    if is_conversation(context):
        chat = prompts.render(context, None, template_args)
        if isinstance(continuation, str):
            continuation = prompts.template.answer_ids(continuation, chat.reply, special=True)
        context = chat.ids
    elif template_args:
        raise InputError("template_args apply to chat messages, and this context is text or ids")
    whole, start = _joined(prompts, context, continuation)
    prompts.check_length(len(whole) - 1)
    return Scoring(whole, start)


def common_length(first: list[int], second: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _joined(prompts: Prompts, context: Any, continuation: Any) -> tuple[list[int], int]:
    """Two texts are encoded together, and the continuation starts at the first token that differs."""
    ids, tokenizer = prompts.token_ids(context), prompts.tokenizer
    if not isinstance(continuation, str):
        return ids + prompts.check_ids(integers(continuation)), len(ids)
    if isinstance(context, str) and context:
        whole = prompts.token_ids(context + continuation)
        start = common_length(ids, whole)
        if start > 0 and (start < len(whole) or not continuation):  # or nothing would predict it
            return whole, start
    starts_text = isinstance(context, str) and not context
    rest = tokenizer.encode_parts(tokenizer.controls.split(continuation), False, whole=starts_text)
    return ids + prompts.check_ids(rest), len(ids)
