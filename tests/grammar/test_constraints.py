"""Random walks through the masks: whatever a model prefers, the parsed output obeys the request."""

import json
import re
from dataclasses import replace

import jsonschema
import pydantic
import pytest

from jaxinfer import errors
from jaxinfer.errors import InputError, JaxinferWarning
from jaxinfer.grammar import masks
from jaxinfer.grammar.choice import MAX_STEPS, ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.grammar.relax import MAX_REFERENCE_LEVELS
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer
from tests.grammar.replies import Reply
from tests.text.vocabularies import byte_tokenizer

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
RECORD = {
    "type": "object",
    "properties": {"name": SHORT, "marks": {"type": "array", "items": DIGIT, "maxItems": 3}},
    "required": ["name", "marks"],
}
BOOKING = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "nights": DIGIT,
        "room": {"$ref": "#/$defs/room"},
        "guest": {"$ref": "#/$defs/guest"},
        "note": {"anyOf": [{"const": "late"}, {"type": "null"}]},
    },
    "required": ["city", "code", "nights", "room", "guest"],
    "$defs": {"room": {"enum": ["single", "double"]}, "guest": RECORD},
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "parameters": BOOKING}},
    {"type": "function", "function": {"name": "get_time"}},
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("template", "vocabulary"), [(None, "bytes"), ("qwen3", "bytes"), ("nanbeige", "nanbeige"), ("mistral", "nanbeige")]
)
def test_answers_follow_their_constraint(template, vocabulary, seed):
    def answer(**settings):
        budget = 4 if template in ("qwen3", "nanbeige") else None
        return Reply(template, vocabulary, thinking_budget=budget, **settings).wander(seed).text

    jsonschema.validate(json.loads(answer(json_schema=RECORD)), RECORD)
    assert re.fullmatch(r"\d{3}/[a-fé]{2,4}", answer(regex=r"\d{3}/[a-fé]{2,4}"))
    choices = ["yes", "yes, but", 'a "b" | c\\', "是的 😀", "\x7f/"]
    assert answer(choices=choices) in choices


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tool_choice", ["required", "book"])
@pytest.mark.parametrize(
    ("template", "vocabulary"),
    [
        ("nanbeige", "nanbeige"),
        ("nanbeige", "bytes"),
        ("qwen3", "bytes"),
        *((name, "bytes") for name in ("llama3.1", "nemo", "mistral-small", "ministral", "lfm2", "granite3")),
        ("gemma4", "gemma-4"),
        ("gemma4", "bytes"),
    ],
)
def test_forced_calls_parse_with_valid_arguments(template, vocabulary, tool_choice, seed):
    budget = 3 if template in ("qwen3", "nanbeige", "ministral", "granite3") else None
    output = Reply(template, vocabulary, TOOLS, tool_choice=tool_choice, thinking_budget=budget).wander(seed)
    assert output.text == ""
    names = [call["function"]["name"] for call in output.tool_calls]
    assert names == ["book"] if tool_choice == "book" else names
    for name, call in zip(names, output.tool_calls, strict=True):
        schema = BOOKING if name == "book" else {"maxProperties": 0}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def forced_xml(parameter, value):
    """The arguments of a forced call whose one parameter is written as `value`, or None if that is not allowed."""
    tools = [{"name": "f", "parameters": {"properties": {"a": parameter}, "$defs": BOOKING["$defs"]}}]
    reply = Reply("nanbeige", "bytes", tools, {"enable_thinking": False}, tool_choice="f")
    if not reply.write(f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"):
        return None
    reply.output.finish()
    return json.loads(reply.output.tool_calls[0]["function"]["arguments"])


@pytest.mark.parametrize(
    ("longest", "more"), [(100, {}), (255, {"pattern": "<b", "minLength": 2}), (5000, {}), (5000, {"pattern": "^a"})]
)
def test_a_forced_xml_string_may_have_a_long_limit(longest, more):
    parameter = {"type": "string", "maxLength": longest, **more}
    assert forced_xml(parameter, "a <b>\né</b>") == {"a": "a <b>\né</b>"}
    assert forced_xml(parameter, "a <b><parameter=b>") is None
    assert (forced_xml(parameter, "a <b>" + "c" * 96) is None) == (longest == 100)


def test_forced_xml_strings_never_gain_quotes():
    assert forced_xml({"description": "Anything"}, "Paris") == {"a": "Paris"}
    assert forced_xml({}, "[1]") == {"a": [1]}
    room = {"allOf": [{"$ref": "#/$defs/room"}], "description": "As Pydantic 1 writes it"}
    assert (forced_xml(room, "single"), forced_xml(room, '"single"')) == ({"a": "single"}, None)


def test_xml_alternatives_do_not_multiply_without_end():
    with pytest.raises(InputError, match="4,096 forms"):
        forced_xml({"anyOf": [{}] * 70, "oneOf": [{}] * 70}, "a")


@pytest.mark.parametrize("nesting", [0, 1, 50])
def test_references_nest_up_to_a_limit_that_the_stack_holds(nesting):
    def chain(links):
        definitions = {str(links): DIGIT}
        for link in range(links):
            schema = {"$ref": f"#/$defs/{link + 1}"}
            for _ in range(nesting):
                schema = {"type": "array", "items": schema}
            definitions[str(link)] = schema
        return {"$ref": "#/$defs/0", "$defs": definitions}

    most = (MAX_REFERENCE_LEVELS - 1) // (nesting + 3)
    assert Reply(json_schema=chain(most)).write("[]" if nesting else "1")
    with pytest.raises(InputError, match="limit is 1,024"):
        Reply(json_schema=chain(most + 1))


@pytest.mark.parametrize("vocabulary", ["bytes", "nanbeige"])
def test_reasoning_is_free_but_cannot_end_the_turn(vocabulary):
    reply = Reply("nanbeige", vocabulary, choices=["yes", "no"])
    assert reply.write("Anything {at} all </thin k>\n")
    assert not reply.tokenizer.eos_ids & set(reply.allowed())
    assert reply.write("</think>")
    assert not reply.write("maybe")
    assert reply.write("\n\nno") and reply.sampler.complete
    assert (reply.output.reasoning, reply.output.text) == ("Anything {at} all </thin k>", "no")


def test_no_token_closes_the_reasoning_and_starts_the_answer():
    reply = Reply("nanbeige", "nanbeige", choices=["yes"])
    assert reply.write("so </think")
    texts = {reply.tokenizer.token_bytes(token) for token in reply.allowed()}
    assert {text.strip(b"\r\n") for text in texts if text.startswith(b">")} == {b">"}


def test_a_model_that_may_reason_has_the_choice():
    assert Reply("qwen3", choices=["<b>"]).write("<b>")
    assert Reply("qwen3", choices=["<b>"]).write("<think>hm</think>\n\n<b>")
    assert not Reply("qwen3", choices=["yes"]).write("<b")
    assert not Reply("qwen3", template_args={"enable_thinking": False}, choices=["yes"]).write("<")


@pytest.mark.parametrize(("template", "opening"), [("nanbeige", ""), ("qwen3", "\n<think>")])
def test_the_budget_closes_the_reasoning_and_then_lets_go(template, opening):
    reply = Reply(template, thinking_budget=5)
    assert reply.write(opening + "abc") and reply.sampler.lookahead == 2 and not reply.sampler.can_speculate
    assert reply.write("de") and not reply.write("f")
    assert reply.write("</think>")
    assert reply.sampler.mask() is None and reply.sampler.lookahead == MAX_STEPS and reply.sampler.can_speculate


def test_gemma4_may_reason_within_a_budget_before_a_forced_call():
    def reply(**settings):
        return Reply("gemma4", "gemma-4", TOOLS, {"enable_thinking": True}, tool_choice="get_time", **settings)

    call = "<|tool_call>call:get_time{}<tool_call|>"
    assert reply().write(call) and reply().write(f"<|channel>thought\nHello<channel|>{call}")
    assert not reply().write("<|channel>thought\n<|tool_response>") and not reply().write("<|channel>Hello")
    short = reply(thinking_budget=2)
    assert short.write("<|channel>thought\nHello") and not short.write("Hello")
    assert short.write(f"<channel|>{call}") and short.sampler.complete


def test_suppressed_tokens_are_never_allowed():
    a, b = byte_tokenizer().encode("ab")
    tokenizer = Tokenizer(replace(byte_tokenizer().vocabulary, suppressed_ids={b}), "bytes")
    shared = Constraints(tokenizer, tokenizer.vocab_size)
    for settings in {}, {"regex": "[ab]"}, {"min_tokens": 1}:
        mask = ChoiceSampler(SamplingParams(**settings).resolved(), 0, [1], shared).mask()
        assert masks.allows(mask, a) and not masks.allows(mask, b)


def test_a_budget_without_reasoning_warns(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(JaxinferWarning, match="thinking_budget"):
        assert Reply("llama3.1", thinking_budget=0).write("free")


def test_whitespace_is_bounded():
    assert Reply(json_schema=RECORD).write('{\n    "name": "a",\n    "marks": [1, 2]\n}')
    for blank in (" " * 40, "\n" * 3, "\n" + "\t" * 40):
        assert not Reply(json_schema=RECORD).write("{" + blank)


def test_a_json_number_ends_but_other_digits_go_on():
    assert Reply(json_schema={"type": "number"}).write("1" * 20 + "." + "2" * 20)
    assert not Reply(json_schema={"type": "number"}).write("0." + "2" * 21)
    assert Reply(json_schema={"type": "string"}).write('"' + "2" * 40)
    assert Reply(json_schema={"type": "string", "pattern": "^[0-9]{40}$"}).write('"' + "2" * 40)
    assert Reply(regex=r"\d+").write("2" * 40)


def test_objects_take_only_listed_properties_unless_the_schema_says_so():
    class Point(pydantic.BaseModel):
        x: int

    text = '{"x": 1, "y": 2}'
    assert not Reply(json_schema=Point).write(text)
    assert Reply(json_schema={**Point.model_json_schema(), "additionalProperties": True}).write(text)
    assert Reply(json_schema={"type": "object"}).write(text)
    parts = [{"properties": {name: DIGIT}, "required": [name]} for name in "xy"]
    assert Reply(json_schema={"allOf": parts}).write(text)


def test_a_schema_leaves_room_for_offered_tools():
    call = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    assert Reply("qwen2.5", tools=TOOLS, json_schema=DIGIT).write(call)
    assert not Reply("qwen2.5", tools=TOOLS, json_schema=DIGIT, tool_choice="none").write(call)


def test_min_tokens_holds_back_the_end():
    reply = Reply(min_tokens=3, stop_token_ids=[7])
    ends = {7, *reply.tokenizer.eos_ids}
    assert reply.write("a") and reply.sampler.lookahead == 2
    assert set(range(reply.vocab_size)) - set(reply.allowed()) == ends
    assert reply.sampler.mask(drafted=2) is None
    assert reply.write("bc") and reply.sampler.mask() is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "text"}}, r"json_schema.*type cannot be \['text'\]"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"$ref": "other.json#/a"}}, "other.json.*leads nowhere"),
        ({"json_schema": {"$ref": "#"}}, "'#' leads back to itself"),
        ({"json_schema": {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"allOf": [{"$ref": "#"}]}}}}, "to itself"),
        (
            {"template": "nanbeige", "tools": [{"name": "f", "parameters": {"$ref": "#"}}], "tool_choice": "f"},
            "'f'.*itself",
        ),
        ({"template": "qwen3", "tools": [{"name": "f", "parameters": SHORT}], "tool_choice": "f"}, "must be an object"),
        ({"json_schema": {"pattern": "(a"}}, "pattern.*cannot be read"),
        ({"json_schema": {"pattern": "(?=a)((a{999}){999}){999}"}}, "100,000 times"),
        ({"json_schema": {"properties": {f"f{at}": {} for at in range(1025)}}}, "1,025 optional.*limit is 1,024"),
        ({"json_schema": {"required": [f"f{at}" for at in range(8193)]}}, "limit is 8,192"),
        ({"json_schema": json.loads('{"items": ' * 62 + "{}" + "}" * 62)}, "60 levels"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"properties": 3, "required": 4}}, "json_schema"),
        ({"regex": "(a"}, "regex.*unclosed group"),
        ({"regex": "(?<=a)b"}, "look-"),
        ({"tool_choice": "required"}, "no tools"),
        ({"template": "qwen3", "tools": TOOLS, "tool_choice": "cook"}, "'cook'.*book, get_time"),
        ({"logit_bias": {9999: 1}}, "logit_bias names token 9999"),
    ],
)
def test_what_cannot_be_enforced_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Reply(**settings)


def test_a_token_too_long_for_llguidance_is_never_offered():
    known = byte_tokenizer().vocabulary
    longest = replace(known, tokens=[*known.tokens, "a" * 1000, "a" * 5000], types=[*known.types, 1, 1])
    size = len(longest.tokens)
    params = SamplingParams(regex="a+").resolved()
    mask = ChoiceSampler(params, 0, [1], Constraints(Tokenizer(longest, "long"), size), None).mask()
    assert masks.allows(mask, size - 2) and not masks.allows(mask, size - 1)


def test_a_continued_answer_follows_the_rest_of_its_grammar():
    def continuing(text, **settings):
        begun = [{"role": "assistant", "content": text}]
        return Reply("qwen3", template_args={"continue_final_message": True}, begun=begun, **settings)

    reply = continuing('{"name": "Al', json_schema=RECORD)
    jsonschema.validate(json.loads('{"name": "Al' + reply.wander(0).text), RECORD)
    assert continuing("yes", choices=["yes", "no"]).wander(0).text == ""
    with pytest.raises(InputError, match="does not fit json_schema"):
        continuing("Sure: ", json_schema=RECORD)
    with pytest.raises(InputError, match="only a call"):
        continuing("Sure: ", tools=TOOLS, tool_choice="required")
