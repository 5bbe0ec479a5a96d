"""Schemas as Pydantic, Zod and MCP servers write them: as an answer's form, and as a tool's parameters."""

import datetime
import decimal
import enum
import itertools
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from jaxinfer import errors
from jaxinfer.errors import InputError, JaxinferWarning
from jaxinfer.grammar import check, matcher, patterns
from tests.grammar.replies import Reply

pytestmark = pytest.mark.filterwarnings("ignore::jaxinfer.errors.JaxinferWarning")

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
CALLS = {
    "nanbeige": "<tool_call>\n<function=f>\n%s</function>\n</tool_call>",
    "qwen2.5": '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>',
    "llama3.1": '{"name": "f", "parameters": %s}',
    "nemo": '[TOOL_CALLS][{"name": "f", "arguments": %s}]',
    "mistral-small": "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]%s",
    "ministral": "[TOOL_CALLS]f[ARGS]%s",
    "granite3": '<|tool_call|>[{"name": "f", "arguments": %s}]',
    "gemma4": "<|tool_call>call:f%s<tool_call|>",
    "lfm2": "<|tool_call_start|>[f(%s)]<|tool_call_end|>",
}
FORMS = ["answer", "nanbeige", "qwen2.5", "gemma4", "lfm2"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def as_gemma4_writes(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_gemma4_writes(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma4_writes, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def outcome(form, schema, value, strict=False):
    """What becomes of a reply that holds `value`: "returned", "forbidden" by the grammar, or the check's message."""
    if form == "answer":
        reply, text = Reply(json_schema=schema, strict_schema=strict), json.dumps(value)
    else:
        arguments, written = {}, json.dumps(value)
        if form == "nanbeige":
            bare = {name: each if isinstance(each, str) else json.dumps(each) for name, each in value.items()}
            arguments = {"enable_thinking": False}
            written = "".join(f"<parameter={name}>\n{each}\n</parameter>\n" for name, each in bare.items())
        elif form == "gemma4":
            written = as_gemma4_writes(value)
        elif form == "lfm2":
            written = ", ".join(f"{name}={each!r}" for name, each in value.items())
        tools = [{"name": "f", "parameters": schema, "strict": strict}]
        reply, text = (
            Reply(form, "gemma-4" if form == "gemma4" else "bytes", tools, arguments, tool_choice="f"),
            CALLS[form] % written,
        )
    if not reply.write(text) or not reply.sampler.complete:
        return "forbidden"
    reply.output.finish()
    text, calls = reply.output.text, reply.output.tool_calls
    assert json.loads(calls[0]["function"]["arguments"] if calls else text) == value
    return reply.sampler.mismatch(text, calls) or "returned"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel):
    label: str
    branches: list["Tree"] = []


class Exact(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    stock: dict[Colour, int]
    pair: tuple[int, str]
    when: datetime.datetime
    key: uuid.UUID
    site: pydantic.HttpUrl | None


class Loose(pydantic.BaseModel):
    tags: set[int]
    price: decimal.Decimal
    secret: pydantic.SecretStr


EXACT = {"pet": {"kind": "cat", "lives": 3}, "stock": {"blue": 2}, "pair": [1, "a"], "when": "2028-02-29T10:00:00Z"}
EXACT |= {"key": "123e4567-e89b-42d3-a456-426614174000", "site": "https://example.org/a?b=c"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "id": "urn:example:a"}
# A schema that a grammar follows exactly, a value that it allows, and a change that it forbids.
ENFORCED = {
    "pydantic": (Exact.model_json_schema(), EXACT, {"stock": {"green": 2}}),
    "format": (record(a=TEXT | {"format": "date"}), {"a": "2026-01-31"}, {"a": "2026-04-31"}),
    "root reference": (Tree.model_json_schema(), {"label": "1", "branches": [{"label": "b"}]}, {"branches": [{}]}),
    "reference to the root": (
        record(a=TEXT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        {"a": "1", "next": {"a": "2", "next": None}},
        {"next": {"a": 2, "next": None}},
    ),
    "reference to a property": (
        record(**{"a/b c": {"anyOf": [TEXT, WHOLE]}, "d": {"items": {"$ref": "#/properties/a~1b%20c/anyOf/1"}}}),
        {"a/b c": "x", "d": [1]},
        {"d": ["x"]},
    ),
    "anchor": (
        record(a={"$ref": "#zip"}) | {"$defs": {"x": {"$anchor": "zip", "type": "string", "maxLength": 5}}},
        {"a": "10115"},
        {"a": "101150"},
    ),
    "record": (
        record(a={"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}),
        {"a": {"x": 1}},
        {"a": {"x": "y"}},
    ),
    "only a record": ({"type": "object", "additionalProperties": TEXT | {"maxLength": 1}}, {"x": "1"}, {"y": "12"}),
    "intersection": ({"allOf": [record(a=TEXT), record(b=WHOLE)]}, {"a": "1", "b": 2}, {"b": "x"}),
    "union": ({"oneOf": [record(k={"const": 1}, a=TEXT), record(k={"const": 2})]}, {"k": 1, "a": "1"}, {"k": 3}),
    "optional": (record(a={"anyOf": [{"not": {}}, WHOLE]}), {"a": 1}, {"a": "x"}),
    "alternatives in a pattern": (record(a=TEXT | {"pattern": "^a$|b"}), {"a": "cbc"}, {"a": "ac"}),
    "draft 4": (
        DRAFT_4 | record(a=WHOLE | {"minimum": 0, "exclusiveMinimum": True}, b={"type": "array", "items": [WHOLE]}),
        {"a": 1, "b": [1, "x"]},
        {"a": 0},
    ),
    "openapi": (record(a=WHOLE | {"nullable": True, "format": "int64", "enum": None}), {"a": None}, {"a": 1.5}),
}
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@\p{L}+$"
# The keyword that is relaxed, a schema, a value that it allows, and a change that only the check finds.
RELAXED = [
    ("uniqueItems", Loose.model_json_schema(), {"tags": [1, 2], "price": 1.5, "secret": "s"}, {"tags": [1, 1]}),
    ("pattern", record(a=TEXT | {"pattern": EMAIL}), {"a": "a.b@c"}, {"a": "a..b@c"}),
    ("not", record(a=WHOLE | {"not": {"const": 3}}), {"a": 2}, {"a": 3}),
    ("contains", record(a={"type": "array", "contains": {"multipleOf": 0.01}}), {"a": [0.07]}, {"a": [0.075]}),
    ("oneOf", record(a={"oneOf": [WHOLE, {"type": "number", "minimum": 5}]}), {"a": 1}, {"a": 6}),
    ("if", record(a=WHOLE) | {"if": record(a={"const": 1}), "then": record(b=WHOLE)}, {"a": 1, "b": 2}, {"b": [2]}),
    ("propertyNames", record(a={"type": "object", "propertyNames": {"maxLength": 1}}), {"a": {}}, {"a": {"bc": 1}}),
    ("maxProperties", {"properties": dict.fromkeys("abc", WHOLE), "maxProperties": 2}, {"a": 1, "b": 2}, {"c": 3}),
    ("dependent", {"properties": dict.fromkeys("abc", WHOLE), "dependencies": {"b": ["c"]}}, {"a": 1}, {"b": 2}),
    ("patternProperties", {"patternProperties": {"a": WHOLE, "b": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ENFORCED)
def test_ordinary_schemas_are_enforced_exactly(name, form):
    schema, good, change = ENFORCED[name]
    assert outcome(form, schema, good, strict=True) == "returned"
    assert outcome(form, schema, good | change) == "forbidden"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("keyword", "schema", "good", "change"), RELAXED, ids=[case[0] for case in RELAXED])
def test_what_cannot_be_enforced_is_named_and_checked(keyword, schema, good, change, form, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(JaxinferWarning) as seen:
        assert outcome(form, schema, good) == "returned"
        assert "does not satisfy" in outcome(form, schema, good | change)
    assert sum(f"schema's {keyword}" in str(warning.message) for warning in seen) == 1
    with pytest.raises(InputError, match=f"strict.*{keyword}"):
        outcome(form, schema, good, strict=True)


def test_a_bare_string_that_reads_as_a_forbidden_number_is_caught():
    schema = record(a={"anyOf": [TEXT, WHOLE | {"minimum": 0}]})
    assert "does not satisfy" in outcome("nanbeige", schema, {"a": -1}, strict=True)


def test_a_pattern_is_still_enforced_without_its_lookaround():
    assert outcome("answer", record(a=TEXT | {"pattern": EMAIL}), {"a": "nobody"}) == "forbidden"


@pytest.mark.parametrize("form", CALLS)
def test_a_forced_call_takes_its_arguments_in_any_order(form):
    inner = {"type": "object", "properties": {"x": WHOLE, "y": WHOLE}}
    schema = {"properties": {"a": TEXT, "b": WHOLE, "c": {"type": "array", "items": inner}}, "required": ["b"]}
    for order in itertools.permutations({"a": "1", "b": 2, "c": [{"y": 1, "x": 2}, {}]}.items()):
        assert outcome(form, schema, dict(order)) == "returned"
    assert outcome(form, schema, {"b": 2}) == "returned"
    assert outcome(form, schema, {"a": "1"}) == outcome(form, schema, {"b": 2, "d": 1}) == "forbidden"


def test_a_forced_call_names_no_argument_twice():
    tools = [{"name": "f", "parameters": {"properties": {"a": WHOLE, "b": WHOLE}}}]
    for start, more in ('{"b": 1, "', "b"), ('{"b": 1, "a": 2', ","):
        reply = Reply("llama3.1", tools=tools, tool_choice="f")
        assert reply.write('{"name": "f", "parameters": ' + start) and not reply.write(more)


@pytest.mark.parametrize("form", FORMS)
def test_wide_objects_run_to_their_end(form):
    wide = {"type": "object", "properties": {f"f{at}": {"type": "boolean"} for at in range(520)}}
    assert outcome(form, record(a=wide), {"a": {"f3": True, "f519": False}}) == "returned"
    names = [f"f{at}" for at in range(66)]
    order = names if form == "answer" else names[64:] + names[:64]
    assert outcome(form, record(**dict.fromkeys(names, WHOLE)), dict.fromkeys(order, 1)) == "returned"


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2000-02-29", "2000-02-30"),
        ("time", "23:59:00.5+01:00", "24:00:00Z"),
        ("duration", "P1DT2H30M", "PT"),
        ("email", "o'neil+a@mail.example.org", "a..b@example.org"),
        ("hostname", "a-b.example", "-a.example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001::db8::1"),
        ("ipv6", "::1", ":1"),
        ("uri", "urn:isbn:1#a%20b", "no scheme"),
    ],
)
def test_bare_strings_follow_their_format(name, good, bad):
    rule = patterns.lark_regex(patterns.FORMATS[name])
    assert matcher.accepts(rule, good) and not matcher.accepts(rule, bad)
    assert check.mismatch({"format": name}, good) is None and check.mismatch({"format": name}, bad)


def test_a_slow_pattern_cannot_hold_up_the_engine(monkeypatch):
    monkeypatch.setattr(check, "MAX_SECONDS", 0.05)
    assert "took more than" in check.mismatch({"pattern": "^(a|aa)+(?=b)"}, "a" * 80)
