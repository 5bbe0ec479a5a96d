"""From a row to the engine's request, and from its result to the row's line of output."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from jaxinfer.batch.inputs import Item
from jaxinfer.batch.job import VERSION, Settings
from jaxinfer.batch.records import Record, Schema, is_openai
from jaxinfer.batch.state import Done
from jaxinfer.engine.requests import Prompts, Request
from jaxinfer.errors import InputError, warn_once
from jaxinfer.protocol.calls import Call, chat_call, completion_call
from jaxinfer.protocol.replies import LOWEST_LOGPROB, start_reply
from jaxinfer.results import Choice, Result, TokenLogprob
from jaxinfer.sampling_params import SamplingParams

Json = dict[str, Any]
OUTPUT_FIELDS = frozenset(
    {"id", "text", "finish_reason", "error", "line", "reasoning", "tool_calls", "logprobs", "choices"}
    | {"prompt_logprobs", "prompt_tokens", "completion_tokens", "seed"}
)
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split lines at these


@dataclass(frozen=True)
class Work:
    item: Item
    request: Request
    text: Callable[[], str]  # the prompt as the model sees it
    call: Call | None = None


def row_seed(job_seed: int, item: Item) -> int:
    """48 bits, which a JSON reader that has only doubles keeps exact."""
    name = item.position + 1 if item.id is None else item.id
    return int.from_bytes(hashlib.sha256(f"{job_seed} {name}".encode(errors="surrogatepass")).digest()[:6])


class Answers:
    """`date` is what a chat template that reads the clock takes for today, and `round` the redo under way."""

    def __init__(
        self,
        settings: Settings,
        prompts: Prompts,
        date: str | None,
        openai: bool,
        round: int = 0,
        version: int = VERSION,
    ) -> None:
        self._version = version
        self.settings, self.prompts, self.openai, self._round = settings, prompts, openai, round
        self.schema = Schema(settings.template, settings.keep)
        self._template_args = ({"date": date} if date else {}) | settings.template_args
        self._params = settings.params
        self._overrides = {name: value for name, value in settings.overrides.items() if name != "seed"}
        if (settings.system is not None or settings.template_args) and not prompts.template.available:
            prompts.render([], None, None)  # raises with the remedy, once for the whole job

    def start(self, item: Item) -> Work:
        """Raises a JaxinferError for a row that cannot run."""
        defaults = replace(self._params, seed=row_seed(self._params.seed or 0, item))
        if self._is_call(item):
            return self._start_call(item, defaults)
        record = self.schema.record(item.row)
        params = SamplingParams.from_dict(record.sampling | self._overrides, defaults)
        if (messages := self._messages(record)) is None:
            return self._completion(item, self._raw_ids(record.pieces) if record.pieces else record.prompt, params)
        return self._chat(item, messages, params, record.tools, self._template_args | record.template_args)

    def finished(self, work: Work) -> tuple[Done, bytes]:
        result = work.request.result
        assert result is not None
        if result.error:
            return self.failed(work.item, result.error)
        cut = any(choice.finish_reason == "length" for choice in result.choices)
        counts = len(result.prompt_tokens), sum(len(choice.tokens) for choice in result.choices)
        row = self._reply(work, work.call) if work.call else self._row(work.item, result, None, *counts)
        return Done(work.item.position, work.item.digest, self._round, "length" if cut else "ok", *counts), _encoded(
            row
        )

    def failed(self, item: Item, error: str) -> tuple[Done, bytes]:
        error = f"line {item.row.line}: {error}"
        if self._is_call(item):
            row = _envelope(item, None, {"code": "invalid_request", "message": error, "line": item.row.line})
        else:
            row = self._row(item, Result([], [Choice()]), error, 0, 0)
        return Done(item.position, item.digest, self._round, "error", 0, 0), _encoded(row)

    def _is_call(self, item: Item) -> bool:
        """In a file that has OpenAI's rows, so is every row without a prompt of its own, malformed ones included."""
        return self.openai and not item.row.fields.keys() & {"prompt", "messages"}

    def _messages(self, record: Record) -> Any:
        """None if the prompt goes in as it is."""
        system = self.settings.system if record.system is None else record.system
        messages = record.messages
        if messages is None:
            wants_chat = system is not None or bool(record.tools or record.template_args)
            if self.settings.raw or not isinstance(record.prompt, str):
                if wants_chat and isinstance(record.prompt, str | list):
                    raise InputError(
                        "a raw prompt or token ids skip the chat template, so system and tools cannot apply"
                    )
                return None
            if not wants_chat and not self.prompts.template.available:
                return None
            messages = [{"role": "user", "content": record.prompt}]
        return self._with_system(messages, system)

    @staticmethod
    def _with_system(messages: Any, system: str | None) -> Any:
        """A conversation's own system message stands."""
        if system is None or not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
            return messages
        has_own = str(messages[0].get("role")).strip().lower() in ("system", "developer")
        return messages if has_own else [{"role": "system", "content": system}, *messages]

    def _raw_ids(self, pieces: list[str]) -> list[int]:
        """Control tokens count in the template's own text, and stay text in the row's values."""
        tokenizer = self.prompts.tokenizer
        parts: list[Any] = []
        for place, piece in enumerate(pieces):
            parts += [piece] if place % 2 else tokenizer.controls.split(piece)
        runs = groupby(parts, lambda part: isinstance(part, str))
        return tokenizer.encode_parts([p for is_text, run in runs for p in (["".join(run)] if is_text else run)], None)

    def _chat(self, item: Item, messages: Any, params: SamplingParams, tools: Any, arguments: Json) -> Work:
        request = self.prompts.chat(messages, params, tools, arguments)
        offered = None if params.tool_choice == "none" else tools
        return Work(item, request, lambda: self.prompts.render(messages, offered, arguments).text)

    def _completion(self, item: Item, prompt: Any, params: SamplingParams) -> Work:
        request, spell = self.prompts.completion(prompt, params), self.prompts.tokenizer.token_bytes
        return Work(item, request, lambda: b"".join(map(spell, request.prompt)).decode(errors="replace"))

    def _start_call(self, item: Item, defaults: SamplingParams) -> Work:
        fields = item.row.fields
        if item.row.error:
            raise InputError(item.row.error)
        if not is_openai(fields) or self.schema.id_of(item.row) is None:
            raise InputError("this file is in OpenAI's batch format, where each row has a custom_id, a url and a body")
        if str(fields.get("method", "POST")).strip().upper() != "POST":
            raise InputError(f"the method must be POST, not {fields['method']!r:.40}")
        body = fields["body"]
        url = str(fields.get("url") or ("/v1/chat/completions" if "messages" in body else "/v1/completions"))
        route = url.strip().lower().strip("/").removeprefix("v1/")
        if route not in ("chat/completions", "completions"):
            raise InputError(f"the url must be /v1/chat/completions or /v1/completions, not {url!r:.60}")
        call = (
            completion_call(body, defaults)
            if route == "completions"
            else chat_call(body, defaults, self._template_args)
        )
        if len(call.prompts) > 1:
            raise InputError(f"the row has {len(call.prompts)} prompts; give each a row of its own")
        if call.ignored:
            warn_once(f"the field {call.ignored[0]!r} in a request's body is not known, and is ignored")
        call = replace(call, params=SamplingParams.from_dict(self._overrides, call.params), stream=False)
        if not call.is_chat:
            return replace(self._completion(item, call.prompts[0], call.params), call=call)
        messages = self._with_system(call.prompts[0], self.settings.system)
        return replace(self._chat(item, messages, call.params, call.tools, call.template_args), call=call)

    def _reply(self, work: Work, call: Call) -> Json:
        """Nothing in it depends on the clock or on what was cached."""
        item = work.item
        reply = start_reply(call, [work.request], item.row.fields["body"].get("model") or "", self.prompts.tokenizer)
        body: Json = reply.whole() | {"id": f"{reply.id_prefix}-{item.digest}", "created": 0}
        del body["usage"]["prompt_tokens_details"]
        return _envelope(item, {"status_code": 200, "request_id": f"req_{item.digest}", "body": body}, None)

    def _row(self, item: Item, result: Result, error: str | None, prompt_tokens: int, completion_tokens: int) -> Json:
        first = self._choice(result.choices[0])
        row = {"id": item.id, "text": result.text, "finish_reason": result.finish_reason, "error": error, **first}
        if error:
            row["line"] = item.row.line
        if len(result.choices) > 1:
            row["choices"] = list(map(self._choice, result.choices))
        if result.prompt_logprobs is not None:
            row["prompt_logprobs"] = [entry and self._logprob(entry) for entry in result.prompt_logprobs]
        row |= {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "seed": result.seed}
        extras = self.schema.extras(item.row)
        for name, value in extras.items():
            free = name
            while free in OUTPUT_FIELDS or (free != name and (free in extras or free in row)):
                free = f"input_{free}"
            row[free] = value
        return row

    def _choice(self, choice: Choice) -> Json:
        return {
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "reasoning": choice.reasoning,
            "tool_calls": choice.tool_calls,
            "logprobs": None if choice.logprobs is None else list(map(self._logprob, choice.logprobs)),
        }

    def _logprob(self, entry: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            text = self.prompts.tokenizer.token_bytes(token).decode(errors="replace")
            return {"token": token, "text": text, "logprob": max(logprob, LOWEST_LOGPROB)}

        return {**described(entry.token, entry.logprob), "top": [described(*top) for top in entry.top.items()]}


def _envelope(item: Item, response: Json | None, error: Json | None) -> Json:
    row = {"id": f"batch_req_{item.position + 1}", "custom_id": item.id, "response": response, "error": error}
    taken = {*row, "method", "url", "body"}
    return row | {name: value for name, value in item.row.fields.items() if name not in taken}


def _encoded(row: Json) -> bytes:
    try:
        text = json.dumps(row, ensure_ascii=False, allow_nan=False)
    except ValueError:  # an infinity among the fields that are carried through
        text = json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None), ensure_ascii=False)
    return (text if text.isascii() else text.translate(_LINE_BREAKS)).encode(errors="backslashreplace")
