"""What every reply does, and OpenAI's chat and completion replies."""

import codecs
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxinfer.engine.requests import Request
from jaxinfer.protocol.calls import Call
from jaxinfer.protocol.fields import Json
from jaxinfer.results import Choice, Chunk, TokenLogprob
from jaxinfer.text.tokenizer import Tokenizer

Event = Json | str
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def written(events: Iterable[Event]) -> str:
    """As server-sent events. Those that have a type are named after it, which Anthropic's clients go by."""

    def one(event: Event) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    return "".join(map(one, events))


class Reply(ABC):
    """The answer to one call: `whole`, or a stream of `opening`, each chunk's `events`, and `closing` or `failure`."""

    id_prefix: str

    def __init__(self, call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        self.call, self.requests, self.model, self.tokenizer = call, requests, model, tokenizer
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Iterable[Event]:
        return ()

    @abstractmethod
    def events(self, place: int, chunk: Chunk) -> Iterable[Event]:
        """For the next chunk of the prompt at `place`."""

    @abstractmethod
    def closing(self) -> Iterable[Event]: ...

    @abstractmethod
    def failure(self, status: int, message: str) -> Iterable[Event]: ...

    def _calls(self, choice: Choice) -> list[Json]:
        return choice.tool_calls if self.call.parallel_tool_calls else choice.tool_calls[:1]


class ChoicesReply(Reply):
    """Choices are numbered through all the call's prompts."""

    whole_kind: str
    event_kind: str

    def __init__(self, call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(call, requests, model, tokenizer)
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": self.created, "model": model}
        self._begun: set[int] = set()

    def whole(self) -> Json:
        """Only its `id`, `created` and `usage.prompt_tokens_details` differ between two runs of a seeded call."""
        choices = [
            {
                "index": place * self.call.params.n + answer.index,
                **self._whole_choice(place, answer.index, answer.final),
            }
            for place, request in enumerate(self.requests)
            for answer in request.choices
            if answer.final
        ]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def events(self, place: int, chunk: Chunk) -> Iterator[Json]:
        index = place * self.call.params.n + chunk.index
        first = index not in self._begun
        self._begun.add(index)
        for part in self._streamed_parts(place, chunk, first):
            choice = {"index": index, "logprobs": None, "finish_reason": None, **part}
            yield {**self._head, "object": self.event_kind, "choices": [choice]}

    def closing(self) -> Iterator[Event]:
        if self.call.stream_usage:
            yield {**self._head, "object": self.event_kind, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def failure(self, status: int, message: str) -> Iterator[Json]:
        yield error_body(status, message)

    def _whole_choice(self, place: int, index: int, choice: Choice) -> Json:
        raise NotImplementedError

    def _streamed_parts(self, place: int, chunk: Chunk, first: bool) -> Iterator[Json]:
        raise NotImplementedError

    def _usage(self) -> Json:
        results = [request.result for request in self.requests if request.result]
        prompt = sum(len(result.prompt_tokens) for result in results)
        written = 0 if self.call.prompt_only else sum(len(c.tokens) for result in results for c in result.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
        }

    def _spelling(self, token: int) -> str:
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_choice(self, place: int, index: int, choice: Choice) -> Json:
        calls = self._calls(choice)
        message = {"role": "assistant", "content": None if calls and not choice.text else choice.text}
        message |= _present(reasoning_content=choice.reasoning, tool_calls=calls)
        return {"message": message, "logprobs": self._logprobs(choice.logprobs), "finish_reason": choice.finish_reason}

    def _streamed_parts(self, place: int, chunk: Chunk, first: bool) -> Iterator[Json]:
        if first:
            yield {"delta": {"role": "assistant", "content": ""}}
        if (delta := _present(reasoning_content=chunk.reasoning, content=chunk.text)) or chunk.logprobs:
            yield {"delta": delta, "logprobs": self._logprobs(chunk.logprobs)}
        if chunk.finish_reason and (choice := self.requests[place].choices[chunk.index].final):
            for number, call in enumerate(self._calls(choice)):
                yield {"delta": {"tool_calls": [{"index": number, **call}]}}
            yield {"delta": {}, "finish_reason": chunk.finish_reason}

    def _logprobs(self, entries: list[TokenLogprob] | None) -> Json | None:
        def described(token: int, logprob: float) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": data}

        if entries is None:
            return None
        content = [
            {**described(entry.token, entry.logprob), "top_logprobs": [described(*top) for top in entry.top.items()]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(call, requests, model, tokenizer)
        self._cursors: dict[tuple[int, int], _Cursor] = {}

    def _whole_choice(self, place: int, index: int, choice: Choice) -> Json:
        chunk = Chunk(choice.text, "", choice.tokens, choice.logprobs, index, choice.finish_reason)
        return next(self._streamed_parts(place, chunk, first=True))

    def _streamed_parts(self, place: int, chunk: Chunk, first: bool) -> Iterator[Json]:
        request, given = self.requests[place], self.call.prompts[place]
        if self.call.prompt_only:
            chunk = replace(chunk, text="", tokens=[], logprobs=[], finish_reason="length")
        text, tokens, entries, offsets = chunk.text, chunk.tokens, list[Any](chunk.logprobs or []), []
        if first:
            prompt = given if isinstance(given, str) else self.tokenizer.decode(request.prompt)
            self._cursors[place, chunk.index] = _Cursor(self.tokenizer, len(prompt))
            if self.call.echo:
                text, tokens, entries = prompt + text, request.prompt + tokens, [None, *request.scores, *entries]
                offsets = _Cursor(self.tokenizer, 0).offsets(request.prompt, prompt)
        logprobs = None
        if self.call.params.logprobs is not None:
            logprobs = {
                "tokens": list(map(self._spelling, tokens)),
                "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
                "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
                "text_offset": offsets + self._cursors[place, chunk.index].offsets(chunk.tokens),
            }
        if text or logprobs or chunk.finish_reason:
            yield {"text": text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stands."""
        spelt: dict[str, float] = {}
        for token, logprob in {**entry.top, entry.token: entry.logprob}.items():
            spelt.setdefault(self._spelling(token), _finite(logprob))
        return spelt


class _Cursor:
    """Counts the characters before each token."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._at = tokenizer, start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def offsets(self, tokens: Sequence[int], text: str | None = None) -> list[int]:
        """Given their `text`, what encoding added to it (a BOS, a leading space) is not counted."""
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
            if text is None:
                self._at += 0 if self._tokenizer.is_control(token) else len(piece)
            elif text.startswith(piece, self._at):
                self._at += len(piece)
            elif not self._tokenizer.is_control(token):
                self._at += len(piece.removeprefix(" "))
        return offsets


def start_reply(call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> Reply:
    return (ChatReply if call.is_chat else CompletionReply)(call, requests, model, tokenizer)


def _present(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value}


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
