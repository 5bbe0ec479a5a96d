"""From what a user passes to checked work for the engine, and the state of its answers. Never imports JAX."""

import math
import operator
import random
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, Self

from jaxinfer.errors import CapacityError, InputError, warn_once
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.results import Choice, Chunk, FinishReason, Result, Timings, TokenLogprob
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.scheduling.sequences import DrawnToken, Mark, Sequence
from jaxinfer.text.chat.template import ChatPrompt, ChatTemplate, raw_prompt
from jaxinfer.text.reply.markup import ReplyFormat
from jaxinfer.text.reply.output import Delta, Output
from jaxinfer.text.retrieval import Retrieval

NOT_FINITE = "the model produced NaN or infinity for this prompt; its weights may be damaged"
ALL_BANNED = "logit_bias bans every token that the other settings allow"
# A chat prompt's last tokens open the answer, and the next turn may spell them otherwise, as when it drops `<think>`.
OPENING_TOKENS = 16


def token_logprob(
    token: int, logprob: float, top: Iterable[int], top_logprobs: Iterable[float], keep: int
) -> TokenLogprob:
    return TokenLogprob(token, logprob, dict(list(zip(top, top_logprobs, strict=True))[:keep]))


class Reads(Enum):
    """What each of a sequence's `wanted` positions yields."""

    SCORES = "scores"  # the next token's `TokenLogprob`
    LOGITS = "logits"  # float32 [V]
    STATES = "states"  # the final stream, float32 [D], which needs no output matrix


class Task:
    """What the engine runs: one or more sequences, and a place for what they yield."""

    reads = Reads.SCORES

    def __init__(self, prompt: list[int], sequences: list[Sequence]) -> None:
        self.prompt, self.sequences = prompt, sequences
        self.answers: dict[Sequence, Answer] = {}  # of the sequences that sample
        self.error: str | None = None
        self.done = False
        self.scores: list[TokenLogprob] = []
        self.top = 0  # alternatives to keep beside each score

    def with_adapter(self, number: int) -> Self:
        """Before it runs. The number is from `Prompts.adapter`."""
        for sequence in self.sequences:
            sequence.adapter = number
        return self

    def started(self, cached: int) -> None:
        """One of its sequences is in the step that begins now, with `cached` tokens in the cache."""

    def targets(self, sequence: Sequence, positions: range) -> list[int]:
        """The tokens to score after the sequence's next wanted positions."""
        return self.prompt[positions.start + 1 : positions.stop + 1]

    def take(self, sequence: Sequence, read: list[Any]) -> None:
        """Gets what it `reads` at the sequence's next wanted positions. Each comes once, even after preemption."""
        self.scores += read

    def computed(self, sequence: Sequence) -> None:
        """A sequence that samples nothing has been read to its end, and still holds its pages."""
        self.done = True

    def fail(self, error: str) -> None:
        self.error, self.done = error, True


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
        sequences = [
            Sequence(list(prompt), self.limit, interactive=stream, settled=len(prompt) - 1) for _ in range(params.n)
        ]
        super().__init__(prompt, sequences)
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
            steps=sum(choice.steps for choice in self.choices),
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
        self.steps = 0  # of the model, that drew its tokens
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


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and _is_message(prompt[0])


def refuse_table(given: Any) -> None:
    """Iterating over a data frame gives its columns or their names, never its rows."""
    if hasattr(given, "columns"):
        raise InputError("a data frame is not a list; pass one column, as in frame['text'], or a list of its rows")


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "model_dump")  # the openai client's replies are Pydantic models


class Prompts:
    """Makes tasks, without weights. Any thread may call it; a prompt that cannot run raises a JaxinferError."""

    def __init__(
        self,
        template: ChatTemplate,
        vocab_size: int,
        context: int,
        defaults: Mapping[str, Any],
        retrieval: Retrieval | None = None,
        adapter_names: tuple[str, ...] = (),
    ) -> None:
        self.template, self.tokenizer, self.retrieval = template, template.tokenizer, retrieval
        self.vocab_size, self.context, self.defaults = vocab_size, context, defaults
        self.adapter_names = adapter_names
        self.constraints = Constraints(self.tokenizer, vocab_size)
        self.seeds: random.Random | None = None  # where several processes must draw the same ones

    def completion(self, prompt: Any, params: SamplingParams, *, stream: bool = False) -> Request:
        return self._request(self.token_ids(prompt), params, None, stream)

    def chat(
        self,
        messages: Any,
        params: SamplingParams,
        tools: Any = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        stream: bool = False,
    ) -> Request:
        prompt = self.render(messages, None if params.tool_choice == "none" else tools, template_args)
        request = self._request(prompt.ids, params, prompt.reply, stream)
        last = messages[-1]
        role = last.get("role") if isinstance(last, Mapping) else getattr(last, "role", None)
        for sequence in request.sequences:
            sequence.settled = max(0, len(prompt.ids) - OPENING_TOKENS)
            sequence.ending = Mark.TOOL_RESULT if role == "tool" else Mark.PROMPT
        return request

    def render(
        self, messages: Any, tools: Any, template_args: Mapping[str, Any] | None, *, skip_reasoning: bool = False
    ) -> ChatPrompt:
        prompt = self.template.prompt(messages, tools, template_args, skip_reasoning=skip_reasoning)
        self.check_ids(prompt.ids)
        return prompt

    def token_ids(self, prompt: Any) -> list[int]:
        """Text is encoded with its control tokens and one BOS, and ids are taken as they are."""
        if isinstance(prompt, Mapping) and prompt.keys() & {"prompt", "prompt_token_ids"}:  # as vLLM takes them
            raise InputError("a prompt is the text or the list of token ids itself, without a dict around it")
        if is_conversation(prompt) or _is_message(prompt):
            raise InputError("this prompt is chat messages; pass them to chat")
        ids = raw_prompt(self.tokenizer, prompt) if isinstance(prompt, str) else integers(prompt)
        return self.check_ids(ids or raw_prompt(self.tokenizer, ""))

    def adapter(self, name: Any) -> int:
        """`Sequence.adapter` for a request's `lora`. A name is only ever looked up, and never opened as a path."""
        if name is None:
            return 0
        if not isinstance(name, str) or name not in self.adapter_names:
            known = f"its adapters are {', '.join(map(repr, self.adapter_names)):.400}" if self.adapter_names else None
            remedy = "adapters get names when it is loaded, from lora={name: adapter} or --lora NAME=ADAPTER"
            raise InputError(f"the model has no adapter named {name!r:.60}; {known or remedy}")
        return 1 + self.adapter_names.index(name)

    def check_length(self, tokens: int, room: int = 0) -> None:
        if tokens + room > self.context:
            why = ", which leaves no room to answer" if tokens <= self.context else ""
            # LangChain and LiteLLM know an overflow by the first phrase or the second, and then trim or fall back.
            raise CapacityError(
                f"the prompt is too long and exceeds the available context size: it has {tokens:,} tokens and the "
                f"context is {self.context:,}{why}; shorten it, or load the model with a larger context "
                "(`jaxinfer plan` shows what fits)"
            )

    def _request(self, ids: list[int], params: SamplingParams, reply: ReplyFormat | None, stream: bool) -> Request:
        self.check_length(len(ids), room=1)
        if self.retrieval and self.retrieval.pooling.mode:
            warn_once(f"{self.retrieval.pooling.name} is made to embed or rerank, so what it generates means little")
        if self.seeds and params.seed is None:
            params = replace(params, seed=self.seeds.getrandbits(31))
        params = params.resolved(self.defaults)
        request = Request(ids, params, self.context, self.constraints, reply, stream=stream)
        return request.with_adapter(self.adapter(params.lora))

    def check_ids(self, ids: list[int]) -> list[int]:
        if ids and (min(ids) < 0 or max(ids) >= self.vocab_size):
            bad = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise InputError(f"token id {bad} is outside the model's vocabulary of 0 to {self.vocab_size - 1}")
        return ids


def integers(prompt: Any) -> list[int]:
    refuse_table(prompt)
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    try:
        if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray | set | frozenset | Mapping):
            raise TypeError
        items = list(items)
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        return [operator.index(item) for item in items]
    except TypeError:
        raise InputError(f"a prompt is text or a flat list of integer token ids, not {prompt!r:.80}") from None
