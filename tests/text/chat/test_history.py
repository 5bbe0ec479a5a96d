"""Replies go back into a conversation, whole or to be continued."""

import json

import pytest

from jaxinfer.errors import InputError
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.reply.output import Output
from tests.text.vocabularies import TEMPLATES, byte_chat, byte_tokenizer, user

pytestmark = pytest.mark.filterwarnings("ignore::jaxinfer.errors.JaxinferWarning")

TOOLS = [{"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}]
CONTINUE = {"continue_final_message": True}


def assistant(content="", *arguments, **more):
    functions = [{"name": "tide", "arguments": text} for text in arguments]
    calls = [{"id": f"abcdefgh{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(at, content):
    return {"role": "tool", "tool_call_id": f"abcdefgh{at}", "content": content}


BREST, CORK = (json.dumps({"port": port}) for port in ("Brest", "Cork"))
REPLIES = {
    "empty": ([assistant()], []),
    "only reasoning": ([assistant(reasoning_content="Hmm")], []),
    "an unanswered call": ([assistant("", BREST)], ["Brest"]),
    "two calls": ([assistant("Wait.", BREST, CORK), result(0, "noon"), result(1, "dusk")], ["Brest", "Cork", "dusk"]),
    "a cut-off call": ([assistant("", '{"port": "Bre'), result(0, "unreadable")], ["Bre", "unreadable"]),
    "a list for arguments": ([assistant("", '["Brest"]'), result(0, "noon"), assistant()], ["Brest", "noon"]),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_reply_is_accepted_back(template):
    for name, (messages, kept) in REPLIES.items():
        text = byte_chat(template).prompt([user("When?"), *messages, user("Again")], TOOLS).text
        assert all(word in text for word in ["When?", *kept, "Again"]), name


GEMMA_CALLS = (
    '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|><|tool_call>call:tide{port:<|"|>Cork<|"|>}<tool_call|>'
)
GEMMA_CALLS += "".join(
    f'<|tool_response>response:tide{{value:<|"|>{time}<|"|>}}<tool_response|>' for time in ("noon", "dusk")
)
OBJECTS = [f'{{"name": "tide", "arguments": {arguments}}}' for arguments in (BREST, CORK)]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("lfm2", 'Wait.<|tool_call_start|>[tide(port="Brest"), tide(port="Cork")]<|tool_call_end|><|im_end|>'),
        ("smollm3", "Wait.\n<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call><|im_end|>".format(*OBJECTS)),
        ("granite3", "Wait.<|tool_call|>[{}, {}]<|end_of_text|>".format(*OBJECTS)),
        ("granite3.1", "Wait.<|tool_call|>[{}, {}]<|end_of_text|>".format(*OBJECTS)),
        ("gemma4", f"<|turn>model\n{GEMMA_CALLS}Wait.<turn|>\n<|turn>model\n"),
        ("gemma4-first", f"<|turn>model\n{GEMMA_CALLS}Wait.<turn|>\n<|turn>model\n"),
    ],
)
def test_earlier_calls_stand_as_the_model_wrote_them(template, written):
    prompt = byte_chat(template).prompt([user("When?"), *REPLIES["two calls"][0]], TOOLS)
    assert written in prompt.text
    assert prompt.ids == byte_tokenizer().encode(prompt.text, special=True)


def test_gemma4_answers_in_the_turn_that_made_the_calls():
    messages = [user("a"), assistant("", BREST, CORK), result(0, "noon"), result(1, "dusk"), assistant("So"), user("b")]
    for template in "gemma4", "gemma4-first":
        assert f"{GEMMA_CALLS}So<turn|>\n<|turn>user\nb" in byte_chat(template).prompt(messages, TOOLS).text


@pytest.mark.parametrize(
    ("system", "arguments", "reasoning", "shown"),
    [
        ("", {}, "Hmm", "Hmm"),
        ("", {}, None, ""),
        ("/no_think", {}, None, ""),
        ("", {"enable_thinking": False}, "Hmm", ""),
    ],
)
def test_smollm3_sees_one_think_block_before_its_call(system, arguments, reasoning, shown):
    messages = [{"role": "system", "content": system}, user("a"), assistant("", BREST, reasoning_content=reasoning)]
    text = byte_chat("smollm3").prompt([*messages, result(0, "noon")], TOOLS, arguments).text
    assert f"assistant\n<think>\n{shown}\n</think>\n<tool_call>\n{OBJECTS[0]}\n</tool_call><|im_end|>" in text


def test_reasoning_reaches_a_template_that_calls_it_thinking():
    chat = ChatTemplate(byte_tokenizer(), "{% for message in messages %}{{ message.thinking }};{% endfor %}")
    assert chat.prompt([user("a"), assistant("b", reasoning_content="Hmm")]).text == ";Hmm;"


def test_a_template_may_insist_on_reasoning_and_on_arguments_as_text():
    source = "{{ tools }}{{ messages[1].reasoning_content + messages[1].tool_calls[0].function.arguments }}"
    assert ChatTemplate(byte_tokenizer(), source).prompt([user("a"), assistant("", BREST)]).text == f"None{BREST}"


def test_a_template_that_breaks_on_any_call_gets_them_as_text(monkeypatch):
    monkeypatch.setattr("jaxinfer.errors._warned", set())
    source = "{% set seen = [] %}{% for m in messages %}{{ m.role }}:{{ m.content }};"
    source += "{% for call in m.tool_calls %}{{ seen.append(call) }}{% endfor %}{% endfor %}{{ tools | length }}"
    messages = [user("a"), assistant("", BREST), result(0, "noon")]
    with pytest.warns(UserWarning, match="shown as text"):
        text = ChatTemplate(byte_tokenizer(), source).prompt(messages, TOOLS).text
    assert text == (
        'user:a;assistant:<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>;'
        "user:<tool_response>\nnoon\n</tool_response>;1"
    )


def test_a_template_may_write_a_mapped_list_as_json():
    source = "{{ messages | map(attribute='content') | tojson }}"
    assert ChatTemplate(byte_tokenizer(), source).prompt([user("a")]).text == '["a"]'


@pytest.mark.parametrize("flag", ["prefix", "partial"])
def test_the_last_message_may_itself_ask_to_be_continued(flag):
    def prompt(value):
        return byte_chat("qwen2.5").prompt([user("Count"), assistant("One,", **{flag: value})]).text

    assert prompt(True).endswith("<|im_start|>assistant\nOne,")
    assert prompt(False).endswith("One,<|im_end|>\n<|im_start|>assistant\n")


def test_each_of_several_calls_gets_its_own_result_where_the_template_takes_one():
    together = [user("a"), assistant("", BREST, CORK), result(1, "dusk"), result(0, "noon")]
    apart = [user("a"), assistant("", BREST), result(0, "noon"), assistant("", CORK), result(0, "dusk")]
    assert byte_chat("llama3.1").prompt(together, TOOLS).text == byte_chat("llama3.1").prompt(apart, TOOLS).text


@pytest.mark.parametrize("template", ["nanbeige", "llama3.1", "nemo"])
def test_leading_system_messages_and_text_parts_are_joined(template):
    parts = [{"type": "text", "text": text} for text in ("c", "d")]
    sent = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, user(parts)]
    joined = [{"role": "system", "content": "a\n\nb"}, user("c\nd")]
    assert byte_chat(template).prompt(sent) == byte_chat(template).prompt(joined)


def test_mistral_takes_its_reasoning_back():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}, {"type": "text", "text": "Yes"}]
    for reply in assistant("Yes", reasoning_content="Hmm"), assistant(parts):
        prompt = byte_chat("ministral").prompt([user("a"), reply, user("b")])
        expected = byte_tokenizer().encode("[THINK]Hmm[/THINK]Yes</s>[INST]b[/INST]", special=True)
        assert prompt.ids[-len(expected) :] == expected


def continued(template, message, generated):
    prompt = byte_chat(template).prompt([user("Count"), message], template_args=CONTINUE)
    output = Output(byte_tokenizer(), prompt.ids, reply=prompt.reply)
    for token in byte_tokenizer().encode(generated, special=True):
        output.push(token)
    output.finish()
    return prompt, output


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_final_message_is_continued(template):
    message = assistant("One, <|im_end|> two,")
    prompt, output = continued(template, message, " three")
    whole = byte_chat(template).prompt([user("Count"), message], template_args={"add_generation_prompt": False}).text
    assert prompt.text.endswith(message["content"]) and whole.startswith(prompt.text)
    assert byte_tokenizer().decode(prompt.ids).endswith(message["content"])
    assert (output.reasoning, output.text) == ("", " three")


def test_a_trailing_space_stays_unless_the_template_trims():
    assert continued("qwen2.5", assistant("One, "), "")[0].text.endswith("assistant\nOne, ")
    assert continued("llama3.1", assistant("One, "), "")[0].text.endswith("\n\nOne,")


@pytest.mark.parametrize("template", ["nanbeige", "qwen3"])
@pytest.mark.parametrize("message", [assistant(reasoning_content="Let me"), assistant("<think>\nLet me")])
def test_reasoning_that_was_cut_off_is_continued(template, message):
    prompt, output = continued(template, message, " see</think>One")
    assert prompt.text.endswith("Count<|im_end|>\n<|im_start|>assistant\n<think>\nLet me")
    assert (output.reasoning, output.text) == (" see", "One")


@pytest.mark.parametrize(
    ("last", "arguments", "cause"),
    [
        (user("b"), {}, "ends with an assistant message"),
        (assistant("", BREST), {}, "without tool calls"),
        (assistant("b"), {"add_generation_prompt": True}, "set one"),
        (assistant(reasoning_content="b"), {"enable_thinking": False}, "thinking is off"),
    ],
)
def test_what_cannot_be_continued_is_named(last, arguments, cause):
    with pytest.raises(InputError, match=cause):
        byte_chat("qwen3").prompt([user("a"), last], template_args=CONTINUE | arguments)
