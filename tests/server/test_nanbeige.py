"""Nanbeige's own tokenizer and template on tiny random weights, whose output is forced by masks."""

import json

import jsonschema
import pytest

from jaxinfer import LLM
from tests.server.serving import serving
from tests.text.vocabularies import write_nanbeige_folder
from tests.tiny_models import write_folder

FORECAST = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": FORECAST}}]
XML_CALL = (
    "<tool_call>\n<function=forecast>\n<parameter=city>\n北京\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
JSON_CALL = '<tool_call>\n{"name": "forecast", "arguments": {"city": "北京", "days": 3}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sizes = {"vocab_size": 166144, "hidden_size": 32, "tie_word_embeddings": True, "max_position_embeddings": 1024}
    weights = write_folder(tmp_path_factory.mktemp("weights"), "nanbeige", **sizes)
    tokenizer = write_nanbeige_folder(tmp_path_factory.mktemp("tokenizer"))
    with LLM(weights, tokenizer=tokenizer, max_batch=2, progress=False) as llm, serving(llm) as server:
        yield server


def streamed(server, **options):
    messages = [{"role": "user", "content": "Hi"}]
    with server.client.chat.completions.stream(model="any", messages=messages, **options) as stream:
        stream.until_done()
        return stream.current_completion_snapshot.choices[0]


def test_reasoning_is_a_field_of_its_own(server, force):
    prompts = force("Two and two.\n</think>\n\n四 😀<|im_end|>")
    for choice in (server.chat().choices[0], streamed(server)):
        assert (choice.message.reasoning_content, choice.message.content) == ("Two and two.", "四 😀")
        assert choice.finish_reason == "stop"
    assert prompts[0].rstrip().endswith("<think>")


@pytest.mark.parametrize(
    "switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}], ids=str
)
def test_thinking_can_be_switched_off(server, force, switch):
    prompts = force("Four.<|im_end|>")
    assert server.chat(extra_body=switch).choices[0].message.to_dict() == {"role": "assistant", "content": "Four."}
    assert prompts[0].rstrip().endswith("</think>")


@pytest.mark.parametrize("preserve", [False, True])
def test_earlier_reasoning_is_kept_on_request(server, force, preserve):
    prompts = force("<|im_end|>")
    earlier = {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."}
    messages = [{"role": "user", "content": "Hi"}, earlier, {"role": "user", "content": "Bye"}]
    server.chat(messages, extra_body={"chat_template_kwargs": {"preserve_thinking": preserve}})
    assert ("A greeting." in prompts[0]) == preserve


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (XML_CALL, {}),
        (XML_CALL, {"tool_choice": "required"}),
        (JSON_CALL, {"extra_body": {"chat_template_kwargs": {"tool_call_format": "json"}}, "tool_choice": "required"}),
    ],
    ids=["xml", "required xml", "required json"],
)
def test_a_tool_is_called_and_its_result_comes_back(server, force, call, options):
    prompts = force(f"I need data.\n</think>\n\n{call}\n{call}<|im_end|>")
    whole = server.chat(tools=TOOLS, **options).choices[0]
    for choice in (whole, streamed(server, tools=TOOLS, **options)):
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I need data.")
        assert not choice.message.content and len({call.id for call in choice.message.tool_calls}) == 2
        for made in choice.message.tool_calls:
            assert (made.function.name, json.loads(made.function.arguments)) == (
                "forecast",
                {"city": "北京", "days": 3},
            )
    assert len(server.chat(tools=TOOLS, parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1

    force("Done.\n</think>\n\nSunny.<|im_end|>")
    results = [{"role": "tool", "tool_call_id": made.id, "content": "21 °C"} for made in whole.message.tool_calls]
    messages = [{"role": "user", "content": "Hi"}, whole.message, *results]
    assert (
        server.chat(messages, tools=TOOLS, extra_body=options.get("extra_body")).choices[0].message.content == "Sunny."
    )
    assert call in prompts[-1] and "<tool_response>\n21 °C\n</tool_response>" in prompts[-1]


def test_random_weights_obey_a_named_tool_and_a_schema_after_their_budget(server):
    options = {"seed": 1, "logprobs": True, "extra_body": {"thinking_budget": 6}}
    named = {"type": "function", "function": {"name": "forecast"}}
    (call,) = server.chat(tools=TOOLS, tool_choice=named, **options).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), FORECAST)
    form = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": FORECAST}}
    choice = server.chat(response_format=form, **options).choices[0]
    jsonschema.validate(json.loads(choice.message.content), FORECAST)
    assert choice.message.reasoning_content and choice.logprobs.content[6].token == "</think>"


def test_a_budget_alone_closes_the_reasoning_inside_a_scan(server):
    choice = server.chat(seed=2, max_tokens=30, logprobs=True, extra_body={"thinking_budget": 11}).choices[0]
    assert choice.logprobs.content[11].token == "</think>" and choice.message.content
