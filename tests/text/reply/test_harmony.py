"""gpt-oss's replies. The well-formed ones follow OpenAI's description of harmony, the others its users' reports."""

import json

import pytest

from jaxinfer.text.reply.output import Output
from tests.text.vocabularies import byte_chat, byte_tokenizer, user

TOOLS = [{"name": "tide", "parameters": {"properties": {"days": {"type": "integer"}}}}]
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"


def read(*pieces, stop=(), cut_off=False, tools=TOOLS):
    """The reasoning, text and calls. Control tokens are read in every other piece, starting with the first."""
    tokenizer, prompt = byte_tokenizer(), byte_chat("gpt-oss").prompt([user("Hi")], tools)
    output = Output(tokenizer, prompt.ids, stop, prompt.reply)
    for index, piece in enumerate(pieces):
        for token in tokenizer.encode(piece, special=index % 2 == 0):
            output.push(token)
    output.finish(cut_off=cut_off)
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]
    return output.reasoning, output.text, calls


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        (f"{ANALYSIS} Two and two.\n{NEXT}{FINAL}四 😀\n", "Two and two.", "四 😀\n"),
        (f"{FINAL}Four", "", "Four"),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", "a\n\nb", "c"),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}Four", "", "Wait.\n\nFour"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (f"<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}<|channel|>commentary{FINAL}b", "a", "b"),
        (f"{ANALYSIS}a<|start|>assistant{FINAL}b", "a", "b"),
        (f"{ANALYSIS}a{FINAL}b<|end|>", "a", "b"),
        (f"<|channel|>We need a sum.{NEXT}{FINAL}Four", "We need a sum.", "Four"),
        ("<|channel|>final Four", "", "Four"),
        ("to be or not", "", "to be or not"),
    ],
)
def test_channels_are_sorted(reply, reasoning, text):
    assert read(reply) == read(reply, tools=None) == (reasoning, text, [])


@pytest.mark.parametrize(
    "header",
    [
        CALL,
        "<|channel|>commentary to=functions.tide<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.tide<|message|>",
        " to=functions.tide<|channel|>commentary json<|message|>",
        " to=functions.tide<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.tide code<|message|>",
        "<|channel|>commentary to=functions.tide<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.tidejson<|message|>",
    ],
)
def test_a_recipient_makes_a_call(header):
    call = [("tide", {"days": 2})]
    assert read(f'{header}{{"days": "2"}}') == ("", "", call)
    before = f"{ANALYSIS}Hm{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
    assert read(f'{before}{header}{{"days":2}}\n') == ("Hm", "Wait.", call)


@pytest.mark.parametrize("arguments", ['{"days": 2', "[2]", "{} and so on", '{"days": NaN}'])
def test_a_malformed_call_stays_text(arguments):
    assert read(CALL + arguments) == ("", f"to=functions.tide {arguments}", [])


def test_a_call_of_an_unknown_tool_stays_text():
    assert read(CALL + "{}", tools=None) == ("", "to=functions.tide {}", [])
    assert read("<|channel|>analysis to=python code<|message|>print(1)") == ("", "to=python print(1)", [])


def test_a_reply_that_is_cut_off_anywhere_leaks_no_header():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(f"{ANALYSIS}Hm{NEXT}{CALL}", special=True)[:-1]
    ids += tokenizer.encode(f"{NEXT}{FINAL}", special=True)
    for end in range(len(ids)):
        reasoning, text, _ = read(b"".join(map(tokenizer.token_bytes, ids[:end])).decode(), cut_off=True)
        assert "Hm".startswith(reasoning) and not text, end


def test_markers_spelt_in_ordinary_tokens_are_text():
    spelt = f"Write {NEXT}{FINAL} there"
    assert read(ANALYSIS, spelt, NEXT + FINAL, spelt) == (spelt, spelt, [])


def test_stop_strings_match_in_messages_and_not_in_headers():
    reply = f"{ANALYSIS}Hm{NEXT}{FINAL}The final word"
    assert read(reply, stop=["assistant", "final", "mT"]) == ("Hm", "The ", [])
    assert read(reply, stop=["<|end|>"]) == ("Hm", "", [])


def test_reasoning_and_text_stream_as_they_come():
    tokenizer, prompt = byte_tokenizer(), byte_chat("gpt-oss").prompt([user("Hi")], TOOLS)
    output = Output(tokenizer, prompt.ids, reply=prompt.reply)
    deltas = map(output.push, tokenizer.encode(f"{ANALYSIS}ab{NEXT}{FINAL}c<", special=True))
    assert [delta[:2] for delta in deltas if any(delta)] == [("", "a"), ("", "b"), ("c", ""), ("<", "")]
