import json
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.reply.markup import TOOL_FORMATS
from jaxinfer.text.reply.output import Output
from jaxinfer.text.reply.tool_calls import parse_calls, typed_arguments
from tests.text.vocabularies import byte_chat, gemma4_chat, user

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "options": {"type": "object"}}
TOOLS = [{"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}, {"name": "now"}]
WEATHER, NOW = ("weather", {"city": "1984", "days": 2}), ("now", {})

XML = "<tool_call>\n<function=weather>\n<parameter=city>\n1984\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
XML += "</function>\n</tool_call>"
OBJECT = '{"name": "weather", "arguments": {"city": "1984", "days": 2}}'
JSON = f"<tool_call>\n{OBJECT}\n</tool_call>"
LLAMA = OBJECT.replace("arguments", "parameters")
MISTRAL = f"[TOOL_CALLS][{OBJECT}]"
ARGS = '[TOOL_CALLS]weather[ARGS]{"city": "1984", "days": 2}'
CALL_ID = ARGS.replace("[ARGS]", "[CALL_ID]123456789[ARGS]")
SAMPLES = {"nanbeige": XML, "qwen2.5": JSON, "llama3.1": LLAMA, "nemo": MISTRAL}
SAMPLES |= {"mistral-small": CALL_ID, "ministral": ARGS}
GEMMA = '<|tool_call>call:weather{city:<|"|>1984<|"|>,days:2}<tool_call|>'
PYTHON = '<|tool_call_start|>[weather(city="1984", days=2)]<|tool_call_end|>'
GRANITE = f"<|tool_call|>[{OBJECT}]"
SAMPLES |= {"gemma4": GEMMA, "lfm2": PYTHON, "granite3": GRANITE}
THOUGHT = "<|channel>thought\n%s<channel|>"


def reply_to(template, generated, question="Hi", tools=TOOLS, cut_off=False):
    arguments = {"enable_thinking": False} if template == "nanbeige" and "</think>" not in generated else {}
    chat = gemma4_chat() if template == "gemma4" else byte_chat(template)
    prompt = chat.prompt([user(question)], tools, {"enable_thinking": True} if template == "gemma4" else arguments)
    output = Output(chat.tokenizer, prompt.ids, reply=prompt.reply)
    ids = chat.tokenizer.encode(generated, add_bos=False, special=True)
    deltas = [*map(output.push, ids), output.finish(cut_off=cut_off)]
    assert "".join(delta.text for delta in deltas) == output.text
    assert "".join(delta.reasoning for delta in deltas) == output.reasoning
    return output


def calls_of(output):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]


@pytest.mark.parametrize(
    ("template", "generated", "text", "calls"),
    [
        ("nanbeige", f"Hmm {JSON}\n</think>\n\nOne moment.\n\n{XML}\n", "One moment.", [WEATHER]),
        ("nanbeige", XML.replace("\n", ""), "", [WEATHER]),
        ("nanbeige", XML.replace(">\n<", ">\r\n \t<"), "", [WEATHER]),
        ("nanbeige", f"{XML}\n<tool_call><function=now></function></tool_call>", "", [WEATHER, NOW]),
        ("nanbeige", JSON, "", [WEATHER]),
        (
            "nanbeige",
            XML.replace("1984", " a\n</parameter>b\n"),
            "",
            [("weather", {"city": " a\n</parameter>b\n", "days": 2})],
        ),
        ("qwen3", f"<think>a</think>\n{JSON}\n{JSON}\nDone", "Done", [WEATHER, WEATHER]),
        ("qwen2.5", JSON.replace("2}", '"2"}'), "", [WEATHER]),
        ("qwen2.5", JSON.replace("1984", "</tool_call>"), "", [("weather", {"city": "</tool_call>", "days": 2})]),
        ("qwen2.5", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [NOW]),
        ("qwen2.5", f"<tool_call>oops\n{JSON}\n{JSON[:30]}", f"<tool_call>oops\n{JSON[:30]}", [WEATHER]),
        ("llama3.1", f"<|python_tag|>{LLAMA}", "", [WEATHER]),
        ("llama3.2", f' {LLAMA}; {{"type": "function", "name": "now", "parameters": {{}}}}', "", [WEATHER, NOW]),
        ("nemo", f'Sure.[TOOL_CALLS] [{OBJECT}, {{"name": "now", "id": "x"}}]', "Sure.", [WEATHER, NOW]),
        ("nemo", '[TOOL_CALLS]now{}[TOOL_CALLS]weather[ARGS]{"city": "1984", "days": 2}', "", [NOW, WEATHER]),
        ("mistral-small", f"[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}{CALL_ID}", "", [NOW, WEATHER]),
        ("ministral", f"[THINK]Hmm[/THINK]Wait.{ARGS}", "Wait.", [WEATHER]),
        ("qwen3.5", f"Hmm\n</think>\n\n{XML}", "", [WEATHER]),
        ("smollm3", f"<think>\nHmm\n</think>\n{JSON}", "", [WEATHER]),
        ("granite4", f"{JSON}\n{JSON}", "", [WEATHER, WEATHER]),
        ("granite3", f'<tool_call>[{OBJECT}, {{"name": "now", "arguments": {{}}}}]', "", [WEATHER, NOW]),
        ("gemma4", f"{THOUGHT % 'Hmm'}Wait.{GEMMA}<|tool_call>call:now{{}}<tool_call|>", "Wait.", [WEATHER, NOW]),
        (
            "gemma4",
            GEMMA.replace("1984", 'a",b:}\\n<channel|>'),
            "",
            [("weather", {"city": 'a",b:}\\n<channel|>', "days": 2})],
        ),
        (
            "gemma4",
            """<|tool_call>call:weather{options:{<|"|>a:b<|"|>:[-1.5e3, null],'c-d':{},"e":true}}<tool_call|>""",
            "",
            [("weather", {"options": {"a:b": [-1500, None], "c-d": {}, "e": True}})],
        ),
        ("lfm2", f"{PYTHON.replace(')]', '), now()]')}Checking.", "Checking.", [WEATHER, NOW]),
        ("lfm2", PYTHON.replace('"1984"', "'L'Aquila'"), "", [("weather", {"city": "L'Aquila", "days": 2})]),
        ("lfm2", PYTHON.replace("1984", "\\ud83d\\ude00\\d"), "", [("weather", {"city": "😀\\d", "days": 2})]),
        ("lfm2", f"<|tool_call_start|>[{OBJECT}]<|tool_call_end|>", "", [WEATHER]),
    ],
)
def test_calls_are_parsed(template, generated, text, calls):
    output = reply_to(template, generated)
    assert (output.text, calls_of(output)) == (text, calls)


@pytest.mark.parametrize("template", SAMPLES)
def test_every_cut_off_call_stays_text(template):
    for end in range(len(SAMPLES[template])):
        output = reply_to(template, SAMPLES[template][:end])
        assert (output.text, output.tool_calls) == (SAMPLES[template][:end], [])


@pytest.mark.parametrize(
    ("template", "generated"),
    [
        *((template, sample.replace("weather", "unknown")) for template, sample in SAMPLES.items()),
        ("nanbeige", XML.replace("</parameter>\n", "", 1)),
        ("qwen2.5", JSON.replace("2}", "NaN}")),
        ("qwen2.5", JSON.replace("2}", "1e999}")),
        ("qwen2.5", JSON.replace("1984", "\\ud800")),
        ("qwen2.5", JSON.replace("2}", "[" * 99 + "]" * 99 + "}")),
        ("qwen2.5", JSON.replace("arguments", "args")),
        ("llama3.1", '{"name": "now", "age": 3}\n'),
        ("llama3.1", f"Call it like this: {LLAMA}"),
        ("nemo", "[TOOL_CALLS][]"),
        ("gemma4", GEMMA.replace('<|"|>,', ",")),
        ("gemma4", GEMMA.replace(",", " ")),
        *(
            ("lfm2", PYTHON.replace("days=2", wrong))
            for wrong in ("2", "days=", "days=1+1", "days=len('a')", "days=1e999", "days=" + "[" * 99 + "]" * 99)
        ),
        *(("lfm2", PYTHON.replace("1984", escape)) for escape in ("\\ud800", "\\U00110000")),
    ],
)
def test_malformed_calls_stay_text(template, generated):
    output = reply_to(template, generated)
    assert (output.text, output.tool_calls) == (generated, [])


@pytest.mark.parametrize(
    ("template", "generated", "reasoning", "text", "calls"),
    [
        ("nanbeige", f"Look.\n{XML}</think>\n\n", "Look.", "", [WEATHER]),
        ("qwen3", f"<think>Look.\n{JSON}", "Look.", "", [WEATHER]),
        ("qwen3", f"<think>{JSON}\nYes:\n{JSON}</think>", "Yes:", "", [WEATHER]),
        ("ministral", f"[THINK]Look.{ARGS}[/THINK]", "Look.", "", [WEATHER]),
        ("gemma4", f"<|channel>thought\nLook.{GEMMA}", "Look.", "", [WEATHER]),
        ("qwen3", f"<think>Maybe {JSON} or <tool</think>No.", f"Maybe {JSON} or <tool", "No.", []),
        ("qwen3", "<think>Maybe <tool</think>No.", "Maybe <tool", "No.", []),
        ("qwen3", f'<think>{JSON}</think><tool_call>{{"name": "now"}}</tool_call>', JSON, "", [NOW]),
        ("qwen3", f"<think>Look. {JSON[:30]}</think>", f"Look. {JSON[:30]}", "", []),
    ],
)
def test_a_call_in_the_reasoning_counts_if_no_answer_follows(template, generated, reasoning, text, calls):
    output = reply_to(template, generated)
    assert (output.reasoning, output.text, calls_of(output)) == (reasoning, text, calls)


@pytest.mark.parametrize(
    ("template", "generated", "reasoning", "text"),
    [
        ("gemma4", THOUGHT % "a\nb\n" + "Yes", "a\nb", "Yes"),
        ("gemma4", "<|channel>thought<channel|>Yes", "", "Yes"),
        ("gemma4", "thought <chan", "", "thought <chan"),
        ("gemma4", f"{THOUGHT % 'a'}Yes{THOUGHT % ''}, no<channel|>", "a", "Yes, no"),
        ("gemma4", f"<|channel>{THOUGHT % ''}Yes", "", "Yes"),
        ("granite3", "<think>a</think><response>Yes</response>", "a", "Yes"),
        ("granite3", "<think>a</think>Yes</response>", "a", "Yes</response>"),
        ("granite3", "<response>Yes</response>", "", "<response>Yes</response>"),
    ],
)
def test_each_family_has_its_reasoning_split_off(template, generated, reasoning, text):
    output = reply_to(template, generated, tools=None)
    assert (output.reasoning, output.text) == (reasoning, text)


def test_a_call_in_reasoning_that_was_cut_off_is_only_a_thought():
    output = reply_to("qwen3", f"<think>Maybe {JSON} but", cut_off=True)
    assert (output.reasoning, output.tool_calls) == (f"Maybe {JSON} but", [])


def test_nothing_is_parsed_without_tools():
    assert reply_to("qwen2.5", JSON, tools=None).text == JSON


def test_ids_are_repeatable_and_distinct():
    def ids(question):
        return [call["id"] for call in reply_to("qwen2.5", JSON * 2, question).tool_calls]

    assert ids("a") == ids("a") and len({*ids("a"), *ids("b")}) == 4


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text('aé\n"<'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(city=st.text(st.characters(codec="utf-8")), option=json_values)
def test_pythons_own_literals_are_read(city, option):
    text = f"<|tool_call_start|>[weather(city={city!r}, options={ {'x': option}!r})]<|tool_call_end|>"
    assert parse_calls(text, TOOL_FORMATS["lfm2"], TOOLS) == (
        "",
        [("weather", {"city": city, "options": {"x": option}})],
    )


@pytest.mark.parametrize("template", SAMPLES)
@settings(derandomize=True, max_examples=30, deadline=None)
@given(city=st.text('aé 1"\n\\{<'), days=st.integers(), option=json_values)
def test_what_a_template_writes_is_parsed_and_accepted_back(template, city, days, option):
    def render(calls):
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "ok"}
        return byte_chat(template).prompt([user("Hi"), {"role": "assistant", "tool_calls": calls}, result], TOOLS).text

    arguments = {"city": city, "days": days, "options": {"x": option}}
    text = render([{"id": "abcdefgh1", "function": {"name": "weather", "arguments": arguments}}])
    start = text.rindex(SAMPLES[template][: 18 if template in ("llama3.1", "lfm2") else 12])
    ends = "<|im_end|>", "<|eot_id|>", "</s>", "<|tool_response>", "<|end_of_text|>"
    end = min(at for marker in ends if (at := text.find(marker, start)) >= 0)
    output = reply_to(template, text[start:end])
    assert (output.text, calls_of(output)) == ("", [("weather", arguments)])
    assert render(output.tool_calls) == text.replace("abcdefgh1", output.tool_calls[0]["id"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, " 3.0 ", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "array"}, "[1, 2]", [1, 2]),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "True", "True"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Zip"}, "10115", "10115"),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({}, "Paris", "Paris"),
    ],
)
def test_xml_values_take_the_type_of_their_schema(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Zip": {"type": "string"}}}
    typed = typed_arguments({"x": text}, parameters, raw=True)["x"]
    assert (typed, type(typed)) == (value, type(value))


@pytest.mark.parametrize("template", SAMPLES)
def test_fuzzed_calls_never_raise_and_stream_as_they_parse(template):
    generator, sample = random.Random(template), SAMPLES[template] * 2
    prompt = byte_chat(template).prompt([user("Hi")], TOOLS)
    fragments = [
        *'{}[]",:\\<>\n é0',
        "<tool_call>",
        "</tool_call>",
        "</parameter>",
        "<parameter=",
        "null",
        sample[:12],
    ]
    parsed = 0
    for _ in range(150):
        text = sample
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text))
            text = text[:at] + generator.choice(fragments) + text[at + generator.choice([0, 1, 9]) :]
        output = reply_to(template, text)
        rest, calls = parse_calls(text, prompt.reply.tool_format, TOOLS)
        assert calls_of(output) == calls
        assert output.text.strip() == rest.strip() if calls else output.text == text
        parsed += bool(calls)
    assert 0 < parsed < 150


@pytest.mark.parametrize("form", TOOL_FORMATS.values(), ids=TOOL_FORMATS)
def test_huge_hostile_replies_take_linear_time(form):
    units = ["[", '{"a":', " ", "9", '"', "a", "<function=weather><parameter=city>", "</parameter>  "]
    units += ["call:weather{a:", '<|"|>', "[weather(a='", "[weather(a "]
    start = time.process_time()
    for unit in units:
        for text in form.open + unit * 100_000, (form.open + unit) * 20_000:
            assert parse_calls(text, form, TOOLS) == (text, [])
    assert time.process_time() - start < 20  # a cap on the fuzzing; quadratic work would take far longer
