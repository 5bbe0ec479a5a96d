"""/v1/messages through Anthropic's client, on random weights whose output is forced by masks."""

import re
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse

from jaxinfer import SamplingParams
from tests.server.serving import serving
from tests.server.test_nanbeige import FORECAST, JSON_CALL, TOOLS

HI = [{"role": "user", "content": "Hi"}]
OFFERED = [{"name": "forecast", "input_schema": FORECAST, "cache_control": {"type": "ephemeral"}}]
THOUGHT = "<think>\nHm.\n</think>\n\n"
NO_THINKING = {"type": "disabled"}


@pytest.fixture(scope="module")
def server(reasoner):
    with serving(reasoner, defaults=SamplingParams(seed=3), api_key="k") as server:
        yield server


def send(server, messages=HI, max_tokens=300, **options):
    """The whole reply, once a stream is seen to add up to it."""
    options |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    whole = server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert [block.to_dict() for block in streamed.content] == [block.to_dict() for block in whole.content]
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert (prompt_tokens(streamed), streamed.usage.output_tokens) == (prompt_tokens(whole), whole.usage.output_tokens)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_it_gives_the_librarys_answer_and_counts_its_prompt(server, reasoner):
    rules = "Be brief. " * 7
    (expected,) = reasoner.chat(
        [{"role": "system", "content": rules}, *HI], SamplingParams(seed=3, max_tokens=9, min_tokens=9)
    )
    assert expected.text
    system = [{"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}]
    reply = send(server, max_tokens=9, system=system, metadata={"user_id": "1"}, extra_body={"min_tokens": 9})
    assert (reply.content[0].text, reply.stop_reason, reply.model) == (expected.text, "max_tokens", "tiny")
    assert (prompt_tokens(reply), reply.usage.cache_read_input_tokens) == (len(expected.prompt_tokens), 64)
    count = server.anthropic.messages.count_tokens
    assert count(model="any", messages=HI, system=rules).input_tokens == len(expected.prompt_tokens)
    assert count(model="any", messages=HI, system=rules + "x" * 3000).input_tokens == prompt_tokens(reply) + 3000


def test_thinking_is_a_block_with_a_budget_and_a_switch(server, force):
    prompts = force(f"{THOUGHT}四 😀<|im_end|>")
    thought, text = (reply := send(server, thinking={"type": "adaptive"})).content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "四 😀", "end_turn")
    force("<think>abc")
    assert send(server, max_tokens=30, thinking={"type": "enabled", "budget_tokens": 3}).content[0].thinking == "abc"
    send(server, max_tokens=1, thinking=NO_THINKING, output_config={"effort": "high"})
    assert prompts[-1].rstrip().endswith("</think>")


def test_a_tool_round_trip_has_the_prompts_of_the_chat_route(server, force):
    prompts = force(f"{THOUGHT}Wait.\n{JSON_CALL}\n{JSON_CALL}<|im_end|>")
    reply = send(server, tools=OFFERED)
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use", "tool_use"]
    first, second = reply.content[2:]
    assert (reply.stop_reason, second.name, second.input) == ("tool_use", "forecast", {"city": "北京", "days": 3})
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(send(server, tools=OFFERED, tool_choice=one).content) == 3
    message = server.chat(tools=TOOLS).choices[0].message
    assert len(set(prompts)) == 1
    counted = server.anthropic.messages.count_tokens(model="any", messages=HI, tools=OFFERED)
    assert counted.input_tokens == prompt_tokens(reply)

    force("Sunny.<|im_end|>")
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "21 °C"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "busy", "is_error": True},
    ]
    turns = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert send(server, turns, tools=OFFERED).content[0].text == "Sunny."
    server.chat([*HI, message, *({"role": "tool", "content": text} for text in ("21 °C", "Error: busy"))], tools=TOOLS)
    assert prompts[-1] == prompts[-2] and f"{THOUGHT}Wait.\n{JSON_CALL}" in prompts[-1]


def test_random_weights_obey_tool_choice_and_a_schema(server):
    class Verdict(pydantic.BaseModel):
        label: Literal["good", "bad"]

    for choice in {"type": "any"}, {"type": "tool", "name": "forecast"}:
        call = send(server, max_tokens=1000, tools=OFFERED, tool_choice=choice, thinking=NO_THINKING).content[0]
        assert 1 <= call.input["days"] <= 7
    hidden = send(server, max_tokens=1, tools=OFFERED, tool_choice={"type": "none"})
    assert prompt_tokens(hidden) == prompt_tokens(send(server, max_tokens=1))
    options = {"model": "any", "messages": HI, "max_tokens": 300, "thinking": NO_THINKING}
    assert isinstance(server.anthropic.messages.parse(output_format=Verdict, **options).parsed_output, Verdict)


def test_a_last_assistant_turn_goes_on_and_a_stop_sequence_is_named(server, force):
    prompts = force("two, thré, four")
    reply = send(server, [*HI, *HI, {"role": "assistant", "content": "One,"}], stop_sequences=["four", "é"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("two, thr", "stop_sequence", "é")
    assert prompts[0].endswith("One,") and "user\nHi\nHi<|im_end|>" in prompts[0]


def test_a_full_context_is_told_from_max_tokens(server):
    reply = send(server, system="x" * 2010, extra_body={"ignore_eos": True})
    assert (reply.stop_reason, prompt_tokens(reply) + reply.usage.output_tokens) == (
        "model_context_window_exceeded",
        2048,
    )


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "messages is required"),
        (with_block({"type": "image", "source": {}}), r"messages\[0\].content\[0\] has the type.*text only"),
        (with_block({"type": "tool_use", "id": "1", "name": "f", "input": {}}), "does not belong"),
        (with_block({"type": "tool_result", "content": "1"}), "needs tool_use_id"),
        ({"system": "x" * 2100}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only tools with a name"),
        ({"tool_choice": {"type": "required"}}, "must be auto, any, tool or none"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"extra_body": {"sytem": "Be brief."}}, "did you mean 'system'"),
    ],
)
def test_mistakes_get_anthropics_errors(server, options, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(**{"model": "any", "messages": HI, "max_tokens": 1, **options})
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error" and re.search(cause, error.message)


def test_a_wrong_key_and_a_failed_stream_raise_in_the_client(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.anthropic.with_options(api_key="kk").messages.count_tokens(model="any", messages=HI)
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    impossible = {"regex": "aa", "logit_bias": [[97, False]]}
    options = {"model": "any", "messages": HI, "max_tokens": 5, "thinking": NO_THINKING}
    with pytest.raises(anthropic.APIStatusError, match="bans every token"):
        list(server.anthropic.messages.create(stream=True, extra_body=impossible, **options))
