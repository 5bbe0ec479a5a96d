"""From what a user passes to checked requests. It needs no weights and never imports JAX."""

import operator
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jaxinfer.engine.requests import Reading, Request
from jaxinfer.errors import CapacityError, InputError
from jaxinfer.grammar.choice import Constraints
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat.template import ChatPrompt, ChatTemplate, raw_prompt
from jaxinfer.text.reply.markup import ReplyFormat


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and _is_message(prompt[0])


def refuse_table(given: Any) -> None:
    """Iterating over a data frame gives its columns or their names, never its rows."""
    if hasattr(given, "columns"):
        raise InputError("a data frame is not a list; pass one column, as in frame['text'], or a list of its rows")


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "model_dump")  # the openai client's replies are Pydantic models


class Prompts:
    """Every method raises a JaxinferError for a prompt that cannot run. Any thread may call them."""

    def __init__(self, template: ChatTemplate, vocab_size: int, context: int, defaults: Mapping[str, Any]) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.vocab_size, self.context, self.defaults = vocab_size, context, defaults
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
        return self._request(prompt.ids, params, prompt.reply, stream)

    def render(self, messages: Any, tools: Any, template_args: Mapping[str, Any] | None) -> ChatPrompt:
        prompt = self.template.prompt(messages, tools, template_args)
        self._check_ids(prompt.ids)
        return prompt

    def scoring(self, context: Any, continuation: Any) -> Reading:
        """Two texts are encoded together, and the continuation starts at the first token that differs."""
        ids = self.token_ids(context)
        if not isinstance(continuation, str):
            whole, start = ids + self._check_ids(_integers(continuation)), len(ids)
        elif isinstance(context, str) and context:
            whole = self.token_ids(context + continuation)
            start = next((at for at, (a, b) in enumerate(zip(ids, whole, strict=False)) if a != b), len(ids))
            if start == 0 or (start >= len(whole) and continuation):  # nothing would predict it
                return self.scoring(ids, continuation)
        else:
            rest = self.tokenizer.encode_parts(self.tokenizer.controls.split(continuation), False, whole=context == "")
            whole, start = ids + self._check_ids(rest), len(ids)
        self.check_length(len(whole) - 1)
        return Reading(whole, range(start - 1, len(whole) - 1))

    def token_ids(self, prompt: Any) -> list[int]:
        """Text is encoded with its control tokens and one BOS, and ids are taken as they are."""
        if is_conversation(prompt) or _is_message(prompt):
            raise InputError("this prompt is chat messages; pass them to chat")
        ids = raw_prompt(self.tokenizer, prompt) if isinstance(prompt, str) else _integers(prompt)
        return self._check_ids(ids or raw_prompt(self.tokenizer, ""))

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
        if self.seeds and params.seed is None:
            params = replace(params, seed=self.seeds.getrandbits(31))
        params = params.resolved(self.defaults)
        return Request(ids, params, self.context, self.constraints, reply, stream=stream)

    def _check_ids(self, ids: list[int]) -> list[int]:
        if ids and (min(ids) < 0 or max(ids) >= self.vocab_size):
            bad = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise InputError(f"token id {bad} is outside the model's vocabulary of 0 to {self.vocab_size - 1}")
        return ids


def _integers(prompt: Any) -> list[int]:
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
