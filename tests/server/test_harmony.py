"""gpt-oss's template and control tokens on tiny random weights, through the engine and the server."""

import json

import jsonschema
import pytest

from jaxinfer import LLM, SamplingParams
from tests.server.serving import serving
from tests.server.test_nanbeige import FORECAST, TOOLS, streamed
from tests.text.vocabularies import user, write_harmony_folder
from tests.tiny_models import write_folder

pytestmark = pytest.mark.filterwarnings("error::jaxinfer.errors.JaxinferWarning")

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    weights = write_folder(tmp_path_factory.mktemp("weights"), max_position_embeddings=2048)
    tokenizer = write_harmony_folder(tmp_path_factory.mktemp("tokenizer"))
    with LLM(weights, tokenizer=tokenizer, max_batch=2, progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm) as server:
        yield server


def test_the_turn_goes_on_past_end_at_the_effort_asked_for(server, force):
    prompts = force(f"{THOUGHT}<|channel|>final<|message|>四<|return|>")
    for choice in server.chat(reasoning_effort="high").choices[0], streamed(server, reasoning_effort="high"):
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Hm.", "四", "stop")
    assert "Reasoning: high" in prompts[0]


def test_a_call_ends_the_turn_and_goes_back_with_its_reasoning(server, force):
    arguments = '{"city": "Cork", "days": 3}'
    prompts = force(f"{THOUGHT}<|channel|>commentary to=functions.forecast<|message|>{arguments}<|call|>")
    for choice in streamed(server, tools=TOOLS), server.chat(tools=TOOLS).choices[0]:
        (call,) = choice.message.tool_calls
        assert (call.function.arguments, choice.finish_reason) == (arguments, "tool_calls")
    server.chat([user("Hi"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}], tools=TOOLS)
    assert f"{THOUGHT} to=functions.forecast<|channel|>commentary json<|message|>{arguments}<|call|>" in prompts[-1]


@pytest.mark.parametrize("effort", ["none", "low"])
def test_random_weights_follow_a_schema_and_a_forced_call(server, effort):
    schema = FORECAST | {"additionalProperties": False}
    options = {"reasoning_effort": effort, "seed": 1, "extra_body": {"thinking_budget": 5}}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    jsonschema.validate(json.loads(server.chat(response_format=form, **options).choices[0].message.content), schema)
    (call,) = server.chat(tools=TOOLS, tool_choice="required", **options).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), FORECAST)


def test_the_budget_holds_when_several_tokens_are_drawn_at_once(llm):
    begun = [user("Hi"), {"role": "assistant", "reasoning_content": "Let"}]
    letter = llm.tokenizer.encode("x")[0]
    params = SamplingParams(max_tokens=50, temperature=0, thinking_budget=20, logit_bias={letter: 100})
    result = llm.chat(begun, params, continue_final_message=True)[0]
    assert (result.reasoning, result.text) == ("x" * 20, "x" * (50 - 20 - 4 - len("assistantfinal")))
