"""Budgets and grammars in gpt-oss's harmony replies."""

import json

import jsonschema
import pytest

from tests.grammar.replies import Reply

SCHEMA = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
SCHEMA |= {"additionalProperties": False}
TOOLS = [{"name": "tide", "parameters": SCHEMA}, {"name": "now"}]
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL, CALL = "<|channel|>final<|message|>", "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
DAYS = '{"days": 2}'
OFF = {"enable_thinking": False}


def forced(reply):
    """What the masks leave no choice about."""
    text = b""
    while len(allowed := reply.allowed()) == 1:
        assert reply.sampler.lookahead == 1
        reply.push(allowed[0])
        text += reply.tokenizer.token_bytes(allowed[0])
    return text.decode()


def test_a_free_reply_has_no_masks():
    reply = Reply("gpt-oss", tools=TOOLS)
    for text in "", ANALYSIS, "Hm", NEXT, FINAL:
        assert reply.write(text) and reply.sampler.mask() is None and reply.sampler.can_speculate


@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_ends_the_analysis_and_opens_the_answer(budget):
    reply = Reply("gpt-oss", thinking_budget=budget)
    assert reply.write(ANALYSIS) and reply.sampler.lookahead == max(1, budget) and reply.write("a" * budget)
    assert forced(reply) == NEXT + FINAL
    assert reply.sampler.can_speculate


def test_the_budget_covers_all_analyses_and_leaves_a_call_possible():
    reply = Reply("gpt-oss", tools=TOOLS, thinking_budget=4)
    assert reply.write(f"{ANALYSIS}a{NEXT}{ANALYSIS}bc") and forced(reply) == f"{NEXT}<|channel|>"
    assert not reply.write("analysis") and reply.write(CALL.removeprefix("<|channel|>") + DAYS)
    reply.output.finish()
    assert reply.output.tool_calls[0]["function"] == {"name": "tide", "arguments": DAYS}


def test_a_call_on_the_analysis_channel_is_not_reasoning():
    assert Reply("gpt-oss", tools=TOOLS, thinking_budget=1).write(CALL.replace("commentary", "analysis") + DAYS)


def test_without_thinking_a_reply_with_tools_may_answer_or_call():
    for text, allowed in (FINAL + "a", True), (CALL + DAYS, True), (ANALYSIS, False):
        assert Reply("gpt-oss", tools=TOOLS, template_args=OFF).write(text.removeprefix("<|channel|>")) == allowed


@pytest.mark.parametrize("before", ["", f"{ANALYSIS}Not JSON.{NEXT}"])
@pytest.mark.parametrize(
    ("settings", "text", "allowed"),
    [
        ({"json_schema": SCHEMA}, FINAL + DAYS, True),
        ({"json_schema": SCHEMA}, "<|channel|>final <|constrain|>json<|message|>" + DAYS, True),
        ({"json_schema": SCHEMA}, CALL + DAYS, True),
        ({"json_schema": SCHEMA}, FINAL + "Two", False),
        ({"json_schema": SCHEMA}, "<|channel|>commentary<|message|>", False),
        ({"regex": "[0-9]{2}"}, FINAL + "42", True),
        ({"choices": ["yes", "no"]}, FINAL + "no", True),
        ({"choices": ["yes", "no"]}, CALL, False),
        ({"tool_choice": "required"}, CALL + DAYS, True),
        ({"tool_choice": "required"}, FINAL, False),
        ({"tool_choice": "now"}, CALL, False),
    ],
)
def test_a_grammar_applies_after_the_analysis(before, settings, text, allowed):
    reply = Reply("gpt-oss", tools=TOOLS, **settings)
    assert reply.write(before) and reply.write(text) == allowed == reply.sampler.complete


def test_under_a_grammar_only_end_leaves_the_analysis():
    reply = Reply("gpt-oss", regex="a")
    assert reply.write(ANALYSIS)
    assert not any(map(reply.write, ["<|return|>", "<|call|>", "<|start|>", "<|channel|>"]))
    assert reply.write("<|end|>") and forced(reply) == f"<|start|>assistant{FINAL}a"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arguments", [None, OFF])
def test_any_path_through_the_masks_fits(seed, arguments):
    output = Reply("gpt-oss", template_args=arguments, json_schema=SCHEMA, thinking_budget=9).wander(seed)
    jsonschema.validate(json.loads(output.text), SCHEMA)
    output = Reply("gpt-oss", "bytes", TOOLS, arguments, tool_choice="tide", thinking_budget=9).wander(seed)
    (call,) = output.tool_calls
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    assert not output.text


@pytest.mark.parametrize(
    ("begun", "rest"), [({"content": "4"}, "2"), ({"reasoning_content": "Let"}, f" me{NEXT}{FINAL}42")]
)
def test_a_continued_reply_follows_the_grammar(begun, rest):
    reply = Reply("gpt-oss", begun=[{"role": "assistant", "prefix": True, **begun}], regex="[0-9]{2}")
    assert reply.write(rest) and reply.sampler.complete
