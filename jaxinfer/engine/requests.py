"""Work for the engine, and the state of its answers. Never imports JAX."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxinfer.grammar.choice import ChoiceSampler, Constraints
from jaxinfer.results import Choice, Chunk, FinishReason, Result, Timings, TokenLogprob
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.scheduling.sequences import DrawnToken, Sequence
from jaxinfer.text.reply.markup import ReplyFormat
from jaxinfer.text.reply.output import Delta, Output

NOT_FINITE = "the model produced NaN or infinity for this prompt; its weights may be damaged"
ALL_BANNED = "logit_bias bans every token that the other settings allow"


def token_logprob(
    token: int, logprob: float, top: Iterable[int], top_logprobs: Iterable[float], keep: int
) -> TokenLogprob:
    return TokenLogprob(token, logprob, dict(list(zip(top, top_logprobs, strict=True))[:keep]))


class Task:
    """What the engine runs: one or more sequences, and a place for what they yield."""

    def __init__(self, prompt: list[int], sequences: list[Sequence]) -> None:
        self.prompt, self.sequences = prompt, sequences
        self.answers: dict[Sequence, Answer] = {}  # of the sequences that sample
        self.error: str | None = None
        self.done = False
        # A sequence's `wanted` positions yield the next token's score, or their logits if that list is not None.
        self.scores: list[TokenLogprob] = []
        self.logits: list[np.ndarray] | None = None
        self.top = 0  # alternatives to keep beside each score

    def started(self, cached: int) -> None:
        """One of its sequences is in the step that begins now, with `cached` tokens in the cache."""

    def computed(self, sequence: Sequence) -> None:
        """A sequence that samples nothing has been read to its end, and still holds its pages."""
        self.done = True

    def fail(self, error: str) -> None:
        self.error, self.done = error, True


class Reading(Task):
    """Runs tokens through the model without sampling, for the scores or logits of the `wanted` positions."""

    def __init__(self, tokens: list[int], wanted: range, *, logits: bool = False) -> None:
        super().__init__(tokens, [Sequence(tokens[: wanted.stop], wanted=wanted)])
        self.logits, self.top = [] if logits else None, 1
        self.done = not wanted


class Request(Task):
    """A prompt to continue. `result` is set once it is `done`, and with `stream` its `chunks` fill meanwhile."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        context: int,
        constraints: Constraints,
        reply: ReplyFormat | None = None,
        *,
        stream: bool = False,
    ) -> None:
        self.limit = min(context, len(prompt) + (params.max_tokens or context))  # the longest that a choice can get
        super().__init__(prompt, [Sequence(list(prompt), self.limit, interactive=stream) for _ in range(params.n)])
        self.params, self.stream = params, stream
        self.top = params.prompt_logprobs or 0
        self.chunks: deque[Chunk] = deque()
        self.result: Result | None = None
        self.cached = 0
        self.engine_failed = False  # otherwise an `error` comes from what was asked for
        self._created, self._started, self._first_token = time.perf_counter(), 0.0, 0.0
        self.choices = [Answer(self, index, constraints, reply) for index in range(params.n)]
        self.answers = dict(zip(self.sequences, self.choices, strict=True))
        self._unfinished = params.n
        if params.prompt_logprobs is not None:
            self.sequences[0].wanted = range(len(prompt) - 1)

    def started(self, cached: int) -> None:
        if not self._started:
            self._started, self.cached = time.perf_counter(), cached

    def fail(self, error: str) -> None:
        for choice in self.choices:
            choice.fail(error)

    def emit(self, chunk: Chunk) -> None:
        self._first_token = self._first_token or time.perf_counter()
        self._unfinished -= chunk.finish_reason is not None
        if not self._unfinished:
            self.result = self._result()
            chunk = replace(chunk, result=self.result)
        if self.stream:
            self.chunks.append(chunk)
        self.done = not self._unfinished  # last, since another thread may be watching it

    def _result(self) -> Result:
        now = time.perf_counter()
        start, first = self._started or now, self._first_token if self._started else now
        return Result(
            prompt_tokens=self.prompt,
            choices=[choice.final for choice in self.choices if choice.final],
            error=self.error,
            seed=self.params.seed,
            cached_tokens=self.cached,
            prompt_logprobs=None if self.params.prompt_logprobs is None else [None, *self.scores],
            timings=Timings(self._started, start - self._created, first - start, now - first),
        )


class Answer:
    """One of a request's `n` choices while it is being written."""

    def __init__(self, request: Request, index: int, constraints: Constraints, reply: ReplyFormat | None) -> None:
        params, prompt = request.params, request.prompt
        self.task, self.index = request, index
        self.sampler = ChoiceSampler(params, index, prompt, constraints, reply)
        self.output = Output(constraints.tokenizer, prompt, params.stop, reply)
        self.sequence = request.sequences[index]
        self.end_tokens = [*params.stop_token_ids, *(() if params.ignore_eos else constraints.tokenizer.eos_ids)]
        self.logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self.final: Choice | None = None

    def accept(self, draw: DrawnToken) -> None:
        """Adds a token, turns it into text, and ends the answer if that is its last."""
        if draw.failed:
            bans = -math.inf in (self.task.params.logit_bias or {}).values()
            if self.sampler.error or bans:
                return self._end_with(self.sampler.error or f"{ALL_BANNED}, or else {NOT_FINITE}")
            return self.fail(NOT_FINITE + ", or the sampling settings allow no token")
        token, sampler, params = draw.token, self.sampler, self.task.params
        self.sequence.tokens.append(token)
        sampler.accept(token, draw.mu)
        if self.logprobs is not None:
            tops = draw.top_tokens.tolist(), draw.top_logprobs.tolist()
            self.logprobs.append(token_logprob(token, draw.logprob, *tops, params.logprobs or 0))
        ends = sampler.ends_turn(token)
        delta = Delta() if ends else self.output.push(token, check_stop=len(sampler.generated) >= params.min_tokens)
        reason: FinishReason | None = None
        if sampler.error:
            self.task.error, reason = sampler.error, "error"
        elif ends or delta.stopped or sampler.complete:
            reason = "stop"
        elif len(self.sequence.tokens) >= self.sequence.limit:
            reason = "length"
        self._emit(
            Chunk(delta.text, delta.reasoning, [token], self.logprobs and self.logprobs[-1:], self.index, reason)
        )

    def fail(self, error: str) -> None:
        if self.final is None:
            self.task.engine_failed |= not self.task.error
            self._end_with(error)

    def _end_with(self, error: str) -> None:
        self.task.error = self.task.error or error
        self._emit(Chunk(index=self.index, finish_reason="error"))

    def _emit(self, chunk: Chunk) -> None:
        if reason := chunk.finish_reason:
            output = self.output
            rest = output.finish(cut_off=reason != "stop")
            if (
                reason == "stop"
                and not rest.stopped
                and (fault := self.sampler.mismatch(output.text, output.tool_calls))
            ):
                self.task.error, reason = self.task.error or fault, "error"
            reason = "tool_calls" if reason == "stop" and output.tool_calls else reason
            tokens = list(self.sampler.generated)
            self.final = Choice(output.text, tokens, reason, output.reasoning, output.tool_calls, self.logprobs)
            text, reasoning = chunk.text + rest.text, chunk.reasoning + rest.reasoning
            chunk = replace(chunk, text=text, reasoning=reasoning, finish_reason=reason)
        self.task.emit(chunk)
