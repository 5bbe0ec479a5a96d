"""What the Responses and Messages APIs share: a turn is a row of blocks, each of reasoning, text or one tool call."""

import secrets
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxinfer.engine.requests import Request
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.protocol.calls import Call, chat_call
from jaxinfer.protocol.fields import Json, objects, required, unknown_fields
from jaxinfer.protocol.replies import Reply
from jaxinfer.results import Chunk, Result
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer

Kind = Literal["reasoning", "text", "call"]
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Conversation:
    """Collects blocks into chat messages. Neighbours of one role make one message, and each tool result its own."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        content = self._turn(role)["content"]
        if text:
            content.append({"type": "text", "text": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant")["content"].append({"type": "thinking", "thinking": text})

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def text_of(content: Any, where: str) -> str:
    """Content that is text, or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{where} must be text or a list of text parts, not {content!r:.60}")
    return "\n".join(text_of_part(part, place) for part, place in objects(content, where))


def text_of_part(part: Json, where: str) -> str:
    if (kind := required(part, "type", str, where)) not in _TEXT_PARTS:
        raise UnsupportedError(f"{where} has the type {kind!r:.40}; jaxinfer takes text only, so send it as text")
    return required(part, "refusal" if kind == "refusal" else "text", str, where)


def function_tool(tool: Json, schema_field: str, where: str) -> Json:
    """In the chat API's form, so that a tool gives the same prompt through every route."""
    function = {
        "name": required(tool, "name", str, where),
        "description": tool.get("description"),
        "parameters": tool.get(schema_field),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def translated_call(
    body: Json,
    own_fields: Collection[str],
    translated: Json,
    defaults: SamplingParams,
    template_args: Mapping[str, Any] | None,
) -> Call:
    """The chat call in which `translated` replaces the API's `own_fields`. The rest, such as `seed`, pass through."""
    if body.get("n", 1) != 1 or body.get("logprobs") or body.get("top_logprobs"):
        raise UnsupportedError(
            "this route gives one answer, without logprobs; /v1/chat/completions takes n and logprobs"
        )
    rest = {name: value for name, value in body.items() if name not in own_fields}
    translated = {name: value for name, value in translated.items() if value is not None}
    if twice := sorted(rest.keys() & translated.keys()):
        raise InputError(f"{twice[0]} belongs to /v1/chat/completions, and this request sets it in another way too")
    call = chat_call(rest | translated | {"n": 1}, defaults, template_args)
    if call.params.n != 1:
        raise UnsupportedError("this route gives one answer; /v1/chat/completions takes n")
    return replace(call, ignored=unknown_fields(call.ignored, own_fields))


@dataclass
class Block:
    kind: Kind
    index: int
    call: Json  # in the chat API's form; empty for the other kinds
    pieces: list[str] = field(default_factory=list)  # of the text, or of the call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """One answer. A stream begins a new block whenever the kind changes, and the whole reply is a stream's outcome."""

    def __init__(self, call: Call, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(call, requests, model, tokenizer)
        (self.request,) = requests
        self.id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self.blocks: list[Block] = []

    @property
    def result(self) -> Result:
        assert self.request.result is not None
        return self.request.result

    def whole(self) -> Json:
        result = self.result
        list(self.events(0, Chunk(result.text, result.reasoning, finish_reason=result.finish_reason)))
        return self._finished()

    def events(self, place: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning:
            yield from self._add("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._add("text", chunk.text)
        if chunk.finish_reason:
            for call in self._calls(self.result.choices[0]):
                yield from self._add("call", call["function"]["arguments"], call)
            if not self.blocks:  # programs read the first block without looking whether there is one
                yield from self._add("text", "")
            yield from self._end(self.blocks[-1], last=True)

    def reasoning_tokens(self) -> int:
        """The engine does not note where the reasoning ends, so its text is encoded again."""
        if not self.result.reasoning:
            return 0
        return min(
            len(self.result.tokens), len(self.tokenizer.encode_parts([self.result.reasoning], False, whole=False))
        )

    def _add(self, kind: Kind, piece: str, call: Json | None = None) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind or call:
            if self.blocks:
                yield from self._end(self.blocks[-1], last=False)
            self.blocks.append(Block(kind, len(self.blocks), call or {}))
            yield from self._begin(self.blocks[-1])
        self.blocks[-1].pieces.append(piece)
        yield self._delta(self.blocks[-1], piece)

    @abstractmethod
    def _begin(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _end(self, block: Block, last: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self) -> Json:
        """The whole reply, once every block has ended."""
