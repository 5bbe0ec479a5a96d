"""/v1/responses through the official client, on random weights whose output is forced by masks."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jaxinfer import SamplingParams
from tests.server.serving import events_of, serving
from tests.server.test_nanbeige import FORECAST, JSON_CALL, TOOLS

FUNCTIONS = [{"type": "function", "name": "forecast", "parameters": FORECAST, "description": None, "strict": None}]
THOUGHT = "<think>\nHm.\n</think>\n\n"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(reasoner):
    with serving(reasoner, defaults=SamplingParams(seed=3, max_tokens=300)) as server:
        yield server


def respond(server, input="Hi", **options):
    """The whole reply, once it and a stream have passed the client's types and are seen to agree."""
    whole = server.client.responses.create(model="any", input=input, **options)
    Response.model_validate(whole.to_dict(), strict=True)
    events = list(server.client.responses.create(model="any", input=input, stream=True, **options))
    for event in events:
        EVENT.validate_python(event.to_dict(), strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert [item.model_dump(exclude="id") for item in output] == [
        item.model_dump(exclude="id") for item in whole.output
    ]
    for item in output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return whole


def test_it_gives_the_librarys_answer(server, reasoner):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (expected,) = reasoner.chat(messages, SamplingParams(seed=3, max_tokens=9, top_k=20, temperature=1.5))
    assert expected.text
    reply = respond(server, instructions="Be brief.", max_output_tokens=9, temperature=1.5, extra_body={"top_k": 20})
    assert (reply.output_text, reply.model, reply.instructions) == (expected.text, "tiny", "Be brief.")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(expected.prompt_tokens), 9)
    assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"


def test_reasoning_is_an_item_and_can_be_switched_off(server, force):
    force(f"{THOUGHT}四 😀<|im_end|>")
    reply = respond(server, reasoning={"effort": "high", "summary": "auto"})
    assert [(item.type, item.content[0].text) for item in reply.output] == [("reasoning", "Hm."), ("message", "四 😀")]
    assert (reply.status, reply.usage.output_tokens_details.reasoning_tokens) == ("completed", len("Hm."))
    prompts = force("<|im_end|>")
    assert [item.content[0].text for item in respond(server, reasoning={"effort": "none"}).output] == [""]
    assert prompts[-1].rstrip().endswith("</think>")


def test_a_tool_round_trip_has_the_prompts_of_the_chat_route(server, force):
    prompts = force(f"{THOUGHT}Wait.\n{JSON_CALL}\n{JSON_CALL}<|im_end|>")
    reply = respond(server, tools=FUNCTIONS)
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
    calls = reply.output[2:]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("forecast", {"city": "北京", "days": 3})
    ] * 2
    assert len(respond(server, tools=FUNCTIONS, parallel_tool_calls=False).output) == 3
    message = server.chat(tools=TOOLS).choices[0].message
    assert len(set(prompts)) == 1

    force("Sunny.<|im_end|>")
    question = {"role": "user", "content": "Hi"}
    outputs = ["21 °C", [{"type": "input_text", "text": "dry"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    assert respond(server, [question, *reply.output, *results], tools=FUNCTIONS).output_text == "Sunny."
    server.chat([question, message, *({"role": "tool", "content": text} for text in ("21 °C", "dry"))], tools=TOOLS)
    assert prompts[-1] == prompts[-2] and f"{THOUGHT}Wait.\n{JSON_CALL}" in prompts[-1]


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "forecast"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "forecast"}]},
    ],
    ids=["required", "named", "allowed"],
)
def test_random_weights_obey_tool_choice(server, choice):
    options = {"reasoning": {"effort": "none"}, "parallel_tool_calls": False, "max_output_tokens": 1000}
    (call,) = respond(server, tools=FUNCTIONS, tool_choice=choice, **options).output
    assert call.name == "forecast" and 1 <= json.loads(call.arguments)["days"] <= 7


def test_the_clients_helpers_parse_a_schema(server):
    class Verdict(pydantic.BaseModel):
        label: Literal["good", "bad"]

    options = {"model": "any", "input": "Hi", "text_format": Verdict, "reasoning": {"effort": "none"}}
    whole = server.client.responses.parse(**options)
    with server.client.responses.stream(**options) as stream:
        assert isinstance(whole.output_parsed, Verdict)
        assert stream.get_final_response().output_parsed == whole.output_parsed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported.*whole conversation"),
        ({"conversation": "conv_1"}, "stores nothing"),
        ({"background": True}, "stores no replies"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\[0\] refers to a stored item"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "text only"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, r"input\[0\] needs call_id"),
        ({"input": [{"role": "tool", "content": "1"}]}, "has the role"),
        ({"input": []}, "input is required"),
        ({"input": "x" * 2100}, "prompt is too long"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"include": ["message.output_text.logprobs"]}, "no logprobs"),
        ({"truncation": "auto"}, "shorten the prompt"),
        ({"extra_body": {"n": 2}}, "one answer"),
        ({"extra_body": {"instruction": "Be brief."}}, "did you mean 'instructions'"),
        ({"extra_body": {"messages": [{"role": "user", "content": "Lost"}]}}, "belongs to /v1/chat/completions"),
    ],
)
def test_what_cannot_be_followed_is_refused(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.responses.create(**{"model": "any", "input": "Hi", **options})


def test_a_hint_that_has_no_effect_is_logged(server, caplog):
    server.client.responses.create(model="any", input="Hi", max_output_tokens=1, text={"verbosity": "low"})
    assert "'text.verbosity'" in caplog.text


def test_a_stream_that_fails_raises_in_the_client(server):
    impossible = {"regex": "aa", "logit_bias": [[97, False]], "enable_thinking": False}
    with pytest.raises(openai.APIError, match="bans every token"):
        list(server.client.responses.create(model="any", input="Hi", stream=True, extra_body=impossible))
    events = events_of(server.send("/v1/responses", {"input": "Hi", "stream": True, **impossible})[1])
    *_, error, failed = map(EVENT.validate_python, events)
    assert (error.type, failed.response.status, failed.response.error.message) == ("error", "failed", error.message)
