"""The job that generates an answer for each row, in jaxinfer's format or OpenAI's."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxinfer.batch.answers.base import Answers, Json, Work
from jaxinfer.batch.inputs import Item
from jaxinfer.batch.records import is_openai
from jaxinfer.batch.state import Done
from jaxinfer.engine.requests import Request
from jaxinfer.errors import InputError, warn_once
from jaxinfer.protocol.calls import Call, chat_call, completion_call
from jaxinfer.protocol.replies import LOWEST_LOGPROB, start_reply
from jaxinfer.results import Choice, Result, TokenLogprob
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.tool_calls import read_json

OUTPUT_FIELDS = frozenset(
    {"id", "text", "finish_reason", "error", "line", "reasoning", "tool_calls", "logprobs", "choices"}
    | {"prompt_logprobs", "prompt_tokens", "completion_tokens", "seed"}
)


def row_seed(job_seed: int, item: Item) -> int:
    """48 bits, which a JSON reader that has only doubles keeps exact."""
    name = item.position + 1 if item.id is None else item.id
    return int.from_bytes(hashlib.sha256(f"{job_seed} {name}".encode(errors="surrogatepass")).digest()[:6])


class Generating(Answers):
    def _prepare(self) -> None:
        self._params = self.settings.params
        self._overrides = {name: value for name, value in self.settings.overrides.items() if name != "seed"}

    def start(self, item: Item) -> Work:
        defaults = replace(self._params, seed=row_seed(self._params.seed or 0, item))
        if self._is_call(item):
            return self._start_call(item, defaults)
        record = self.schema.record(item.row)
        params = SamplingParams.from_dict(record.sampling | self._overrides, defaults)
        if (messages := self._messages(record)) is None:
            return self._completion(item, self._raw_ids(record.pieces) if record.pieces else record.prompt, params)
        return self._chat(item, messages, params, record.tools, self._template_args | record.template_args)

    def finished(self, work: Work) -> tuple[Done, bytes]:
        result = work.task.result
        if result.error:
            return self.failed(work.item, result.error)
        cut = any(choice.finish_reason == "length" for choice in result.choices)
        counts = len(result.prompt_tokens), sum(len(choice.tokens) for choice in result.choices)
        if work.call:
            row = self._reply(work, work.call)
        else:
            row = self._row(work.item, result, _parsed_answers(work.task), None, *counts)
        return self._saved(work.item, row, "length" if cut else "ok", *counts)

    def _error_row(self, item: Item, error: str) -> Json:
        if self._is_call(item):
            return _envelope(item, None, {"code": "invalid_request", "message": error, "line": item.row.line})
        return self._row(item, Result([], [Choice()]), [None], error, 0, 0)

    def _has_parsed(self, item: Item) -> bool:
        """Only with a schema, so that elsewhere a column of that name keeps it."""
        has_schema = self._params.json_schema is not None or self.schema.sets("json_schema", item.row)
        return has_schema and self._version > 1

    def _is_call(self, item: Item) -> bool:
        """In a file that has OpenAI's rows, so is every row without a prompt of its own, malformed ones included."""
        return self.openai and not item.row.fields.keys() & {"prompt", "messages"}

    def _chat(self, item: Item, messages: Any, params: SamplingParams, tools: Any, arguments: Json) -> Work:
        request = self.prompts.chat(messages, params, tools, arguments)
        offered = None if params.tool_choice == "none" else tools
        return Work(item, request, lambda: self.prompts.render(messages, offered, arguments).text)

    def _completion(self, item: Item, prompt: Any, params: SamplingParams) -> Work:
        request = self.prompts.completion(prompt, params)
        return Work(item, request, lambda: self._spelled(request.prompt))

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
        if self.prompts.adapter_names and body.get("model"):
            defaults = replace(defaults, lora=self._adapter_called(body["model"]))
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

    def _adapter_called(self, model: Any) -> str | None:
        """None for the base model. As in the server, any other name is taken for a mistake."""
        if model in self.prompts.adapter_names:
            return str(model)
        if model in self._base_names:
            return None
        names = ", ".join(map(repr, (*self._base_names[:1], *self.prompts.adapter_names)))
        raise InputError(f"there is no model named {model!r:.60}; choose among {names:.400}")

    def _reply(self, work: Work, call: Call) -> Json:
        """Nothing in it depends on the clock or on what was cached."""
        item = work.item
        reply = start_reply(call, [work.task], item.row.fields["body"].get("model") or "", self.prompts.tokenizer)
        body: Json = reply.whole() | {"id": f"{reply.id_prefix}-{item.digest}", "created": 0}
        del body["usage"]["prompt_tokens_details"]
        return _envelope(item, {"status_code": 200, "request_id": f"req_{item.digest}", "body": body}, None)

    def _row(
        self,
        item: Item,
        result: Result,
        parsed: list[Any],
        error: str | None,
        prompt_tokens: int,
        completion_tokens: int,
    ) -> Json:
        choices = list(map(self._choice, result.choices))
        if self._has_parsed(item):
            choices = [choice | {"parsed": value} for choice, value in zip(choices, parsed, strict=True)]
        row = {"id": item.id, "text": result.text, "finish_reason": result.finish_reason, "error": error, **choices[0]}
        if error:
            row["line"] = item.row.line
        if len(choices) > 1:
            row["choices"] = choices
        if result.prompt_logprobs is not None:
            row["prompt_logprobs"] = [entry and self._logprob(entry) for entry in result.prompt_logprobs]
        row |= {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "seed": result.seed}
        return self._with_extras(item, row, OUTPUT_FIELDS | row.keys())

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


def _parsed_answers(request: Request) -> list[Any]:
    """Each choice's JSON value. None for one that has no schema, was cut short or called a tool."""
    values = [None] * len(request.choices)
    for index, answer in enumerate(request.choices if request.params.json_schema is not None else ()):
        if answer.final and answer.final.finish_reason == "stop":
            with suppress(ValueError):  # a stop string may have ended it early
                values[index] = read_json((answer.sampler.begun + answer.final.text).strip(), 0, whole=True)[0]
    return values


def _envelope(item: Item, response: Json | None, error: Json | None) -> Json:
    row = {"id": f"batch_req_{item.position + 1}", "custom_id": item.id, "response": response, "error": error}
    taken = {*row, "method", "url", "body"}
    return row | {name: value for name, value in item.row.fields.items() if name not in taken}
