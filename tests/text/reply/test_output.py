import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.reply.output import Output, Scanner
from jaxinfer.text.tokenizer import gguf_vocabulary
from jaxinfer.text.tokenizer.vocabulary import Vocabulary
from tests.text.vocabularies import TEMPLATES, byte_chat, byte_tokenizer, real_tokenizer, user

seeded = settings(derandomize=True, max_examples=200, deadline=None)


def run(output, tokens):
    deltas = [*map(output.push, tokens), output.finish()]
    assert "".join(delta.text for delta in deltas) == output.text
    assert "".join(delta.reasoning for delta in deltas) == output.reasoning
    return deltas


def reply_to(chat, text, stop=(), **arguments):
    prompt = chat.prompt([user("Hi")], template_args=arguments)
    output = Output(chat.tokenizer, prompt.ids, stop, prompt.reply)
    run(output, chat.tokenizer.encode_parts([text], False, whole=False))
    return output


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], True
    return text, False


@pytest.mark.parametrize("name", ["llama-bpe", "nanbeige"])
@seeded
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 166200), max_size=20))
def test_any_tokens_stream_to_the_decoded_text(name, tokens):
    tokenizer = real_tokenizer(name)
    output = Output(tokenizer, [tokenizer.bos_id])
    run(output, tokens)
    assert output.text == tokenizer.decode(tokens)


@seeded
@given(st.text(st.characters(codec="utf-8")))
def test_no_delta_holds_half_a_character(text):
    deltas = run(Output(byte_tokenizer(), [0]), byte_tokenizer().encode(text))
    assert [delta.text for delta in deltas if delta.text] == list(text)


def test_a_continuation_keeps_its_leading_space():
    tokenizer = real_tokenizer("llama-spm")
    bos, hello, world = tokenizer.encode("Hello world")
    assert Output(tokenizer, [bos, hello]).push(world).text == " world"
    assert Output(tokenizer, [bos]).push(hello).text == "Hello"
    assert reply_to(ChatTemplate(tokenizer, TEMPLATES["mistral"]), " Hello  you").text == "Hello  you"


@seeded
@given(st.lists(st.text("abé🦙", max_size=4)), st.lists(st.text("abé🦙", min_size=1, max_size=4), max_size=3))
def test_stops_do_not_depend_on_how_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    scanner, output = Scanner(stops), Output(byte_tokenizer(), [0], stops)
    scanned = "".join(map(scanner.feed, pieces)) + scanner.flush()
    deltas = run(output, byte_tokenizer().encode(text))
    assert (scanned, bool(scanner.found)) == (output.text, deltas[-1].stopped) == before_first_stop(text, stops)


def test_only_the_start_of_a_stop_string_is_held_back():
    deltas = run(Output(byte_tokenizer(), [0], ["END"]), byte_tokenizer().encode("aENxEEND!"))
    assert [delta.text for delta in deltas] == ["a", "", "", "ENx", "", "E", "", "", "", ""]
    assert [delta.stopped for delta in deltas].index(True) == 7


def test_a_stop_can_be_ignored_for_the_first_tokens():
    output = Output(byte_tokenizer(), [0], ["b", "abcd"])
    for index, token in enumerate(byte_tokenizer().encode("abcxb!")):
        output.push(token, check_stop=index >= 2)
    assert output.finish().stopped and output.text == "abcx"


@pytest.mark.parametrize(
    ("template", "generated", "reasoning", "text"),
    [
        ("nanbeige", "Let me\nsee.\n</think>\n\n  Yes </think>", "Let me\nsee.", "  Yes </think>"),
        ("nanbeige", "Cut off </thi", "Cut off </thi", ""),
        ("nanbeige", "</think>Yes", "", "Yes"),
        ("qwen3", "\n<think>\nHmm\n</think>\n\nYes", "Hmm", "Yes"),
        ("qwen3", " Use <think>a</think>", "", " Use <think>a</think>"),
        ("qwen3", "<thin", "", "<thin"),
        ("ministral", "[THINK]Hmm[/THINK]Yes", "Hmm", "Yes"),
        ("llama3.2", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_split_from_text(template, generated, reasoning, text):
    for tokenizer in byte_tokenizer(), real_tokenizer("nanbeige" if template != "llama3.2" else "llama-bpe"):
        output = reply_to(ChatTemplate(tokenizer, TEMPLATES[template]), generated)
        assert (output.reasoning, output.text) == (reasoning, text)


def test_without_thinking_everything_is_text():
    output = reply_to(byte_chat("nanbeige"), "Yes", enable_thinking=False)
    assert (output.reasoning, output.text) == ("", "Yes")


def test_a_stop_string_also_ends_the_reasoning():
    output = reply_to(byte_chat("nanbeige"), "a END b</think>c", ["END"])
    assert (output.reasoning, output.text) == ("a", "")


def test_reasoning_streams_as_it_comes():
    tokenizer = real_tokenizer("nanbeige")
    prompt = ChatTemplate(tokenizer).prompt([user("Hi")])
    output = Output(tokenizer, prompt.ids, reply=prompt.reply)
    assert output.push(17782) == ("", "Hello", False)
    assert output.push(166104) == ("", "", False)
    assert output.push(17782) == ("Hello", "", False)


def test_raw_generation_splits_nothing():
    tokenizer, text = real_tokenizer("nanbeige"), "a<think>b</think><tool_call>c</tool_call>"
    output = Output(tokenizer, [166100])
    run(output, [*tokenizer.encode(text), 166101, 166143])
    assert (output.text, output.reasoning, output.tool_calls) == (text, "", [])


@seeded
@given(st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "think>", "\n", " ", "é", "word"]), max_size=10))
def test_streamed_reasoning_equals_splitting_the_whole(pieces):
    text = "".join(pieces)
    reasoning, _, answer = text.partition("</think>")
    for tokenizer in byte_tokenizer(), real_tokenizer("nanbeige"):
        output = reply_to(ChatTemplate(tokenizer, TEMPLATES["nanbeige"]), text)
        assert (output.reasoning, output.text) == (reasoning.strip(), answer.lstrip("\n"))


@pytest.mark.parametrize(
    ("stop", "generated", "text", "stopped"),
    [
        ("<|im_start|>", "a<|im_start|>b", "a", True),
        ("\n<|im_start|>user", "a\n<|im_start|>b\n<|im_start|>user c", "a\nb", True),
        ("[INST]x", "a[INST]", "a", False),
        ("im_start", "a<|im_start|>b", "ab", False),
    ],
)
def test_a_stop_string_may_spell_a_control_token(stop, generated, text, stopped):
    output = Output(byte_tokenizer(), [0], [stop])
    assert run(output, byte_tokenizer().encode(generated, special=True))[-1].stopped == stopped
    assert output.text == text
    spelt_out = Output(byte_tokenizer(), [0], [stop])
    assert run(spelt_out, byte_tokenizer().encode(f"a{stop}b"))[-1].stopped and spelt_out.text == "a"


@pytest.mark.parametrize("kind", [3, 4])
def test_the_tokens_that_end_a_filled_in_middle_end_the_turn(kind):
    tokens = ["a", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "▁<EOT>"]
    assert Vocabulary(byte_level=True, tokens=tokens, types=[1, *[kind] * 6]).end_ids == {3, 4, 5, 6}


def test_a_gguf_may_name_the_tokens_that_end_a_filled_in_middle():
    keys = {"model": "llama", "tokens": list("abcdef"), "fim_pre_token_id": 3, "fim_sep_token_id": 4}
    assert gguf_vocabulary.read({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "x").end_ids == {2, 4}


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>"])
def test_granite_3_1_calls_with_its_token_or_with_text(opener):
    """The second is the greedy reply of granite-3.1-1b-a400m-instruct in transformers."""
    prompt = byte_chat("granite3.1").prompt([user("What is the weather in Boston?")], [{"name": "weather"}])
    output = Output(byte_tokenizer(), prompt.ids, reply=prompt.reply)
    reply = opener + '[{"arguments": {"city": "Boston"}, "name": "weather"}]'
    for token in byte_tokenizer().encode(reply, special=True):
        output.push(token)
    output.finish()
    assert [call["function"] for call in output.tool_calls] == [{"name": "weather", "arguments": '{"city": "Boston"}'}]
    assert not output.text
