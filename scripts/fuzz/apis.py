"""Targets for the server's routes other than chat and completions. Each request goes to a server on loopback."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from mutations import damage_json, damage_value
from pydantic import TypeAdapter
from run import Case

from jaxinfer import LLM, JaxinferError, SamplingParams
from jaxinfer.protocol.fields import Json
from tests.retrieval_models import write_reranker
from tests.server.serving import Server, events_of, serving
from tests.text.vocabularies import TEMPLATES
from tests.tiny_models import write_folder

TEXT = "the cat <|im_end|> é\0"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
_ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": TEXT}]},
    {"type": "message", "role": "user", "content": "Hi"},
    {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "So"}, {"type": "refusal", "refusal": "No"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
    {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "2"}]},
]
_BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": ""},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "text", "text": "So"},
    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
]
_RESULT = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [{"type": "text", "text": "2"}]}
_TURNS = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": _BLOCKS},
    {"role": "user", "content": [_RESULT, {"type": "text", "text": "And?"}]},
    {"role": "assistant", "content": _BLOCKS[:3]},
]
_SHARED = {"model": "tiny", "stream": True, "temperature": 0.5, "top_p": 0.9, "seed": 1, "metadata": {"a": "b"}, "n": 1}
_EVENT: TypeAdapter[RawMessageStreamEvent] = TypeAdapter(RawMessageStreamEvent)


def _some(fields: Json, draw: Random) -> Json:
    return {name: value for name, value in fields.items() if draw.random() < 0.3}


def _responses_request(draw: Random) -> Json:
    named = {"type": "function", "name": "f"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    tools = {
        "tools": [named | {"description": "F", "parameters": SCHEMA, "strict": True}],
        "tool_choice": draw.choice(["auto", "none", "required", named, allowed]),
    }
    fields = _SHARED | {"instructions": "Be brief.", "max_output_tokens": 60, "parallel_tool_calls": False}
    fields |= {"reasoning": {"effort": draw.choice(["none", "low"]), "summary": "auto"}, "background": False}
    fields |= {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}, "verbosity": "low"}}
    fields |= {"include": ["reasoning.encrypted_content"], "previous_response_id": None, "truncation": "disabled"}
    given = draw.choice([TEXT, _ITEMS[: draw.randint(2, 6)], _ITEMS])
    return {"input": given} | _some(fields, draw) | draw.choice([{}, tools])


def _messages_request(draw: Random) -> Json:
    choice = {"type": draw.choice(["auto", "none", "any", "tool"]), "name": "f", "disable_parallel_tool_use": True}
    tools = {"tools": [{"name": "f", "description": "F", "input_schema": SCHEMA}], "tool_choice": choice}
    fields = _SHARED | {
        "system": [{"type": "text", "text": "Be brief."}],
        "max_tokens": 60,
        "stop_sequences": ["a", "{"],
    }
    fields |= {"thinking": {"type": draw.choice(["enabled", "adaptive", "disabled"]), "budget_tokens": 2}}
    fields |= {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}}
    return {"messages": _TURNS[: draw.randint(1, 4)]} | _some(fields, draw) | draw.choice([{}, tools])


def _send_damaged(server: Server, path: str, body: Json, draw: Random) -> None:
    """The reply is strict JSON and no server error. Anthropic's client also accepts what is meant for it."""
    for _ in range(draw.choice([0, 1, 1, 1, 2])):
        name = draw.choice(list(body))
        body[name] = damage_value(body[name], draw)
    data = json.dumps(body).encode()
    data = damage_json(data, draw) if draw.random() < 0.1 else data
    status, text, _ = server.send(path, data)
    replies = events_of(text) or [json.loads(text)]
    json.dumps(replies, allow_nan=False)
    errors = [reply["error"] for reply in replies if reply.get("error")]
    failed = any(error["type"] in ("server_error", "api_error") for error in errors)
    assert status in (200, 400) and not failed, (path, data[:2000], text[-500:])
    if path == "/v1/messages":
        for reply in replies:
            whole = {"error": ErrorResponse, "message": Message}.get(reply["type"])
            (whole.model_validate if whole else _EVENT.validate_python)(reply)
    if errors:
        raise JaxinferError(errors[0]["message"])


@contextmanager
def conversations(folder: Path) -> Iterator[Case]:
    """Odd values in any field of the Responses and Messages APIs."""
    model, defaults = write_folder(folder, max_position_embeddings=2048), SamplingParams(max_tokens=8)
    with LLM(model, chat_template=TEMPLATES["qwen3"], progress=False) as llm, serving(llm, defaults=defaults) as server:

        def case(draw: Random) -> None:
            path = draw.choice([*["/v1/responses"] * 3, *["/v1/messages"] * 2, "/v1/messages/count_tokens"])
            body = _responses_request(draw) if path == "/v1/responses" else _messages_request(draw)
            _send_damaged(server, path, body, draw)

        yield case


@contextmanager
def texts(folder: Path) -> Iterator[Case]:
    """The same for embedding, reranking and tokenizing."""
    shared = {"model": "tiny", "instruction": "Find it", "truncate": False}
    embedding = shared | {"dimensions": 8, "encoding_format": "base64", "pooling": "last"}
    reranking = shared | {"top_n": 1, "return_documents": True}
    switches = dict.fromkeys(("add_special", "add_special_tokens", "parse_special", "with_pieces"), True)
    chat = {"add_generation_prompt": False, "with_pieces": True, "tools": [{"name": "f", "parameters": SCHEMA}]}
    requests: list[tuple[str, Json, Json]] = [
        *(("/v1/embeddings", {"input": given}, embedding) for given in (TEXT, [1, 2], ["a", [3], TEXT])),
        *[("/v1/rerank", {"query": TEXT, "documents": ["a", {"text": TEXT}]}, reranking)] * 2,
        *(("/tokenize", {name: TEXT}, switches) for name in ("content", "prompt")),
        ("/tokenize", {"messages": _TURNS[:1]}, chat),
        ("/detokenize", {"tokens": [104, 195, 263, 287]}, {"model": "tiny"}),
    ]
    with LLM(write_reranker(folder), progress=False) as llm, serving(llm, pooling="mean") as server:

        def case(draw: Random) -> None:
            path, body, optional = draw.choice(requests)
            _send_damaged(server, path, body | _some(optional, draw), draw)

        yield case
