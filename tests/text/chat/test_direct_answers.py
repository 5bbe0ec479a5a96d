"""The prompt after which a label is the whole answer, and the token that ends that answer."""

import pytest

from jaxinfer import Tokenizer
from jaxinfer.text.chat.template import ChatTemplate
from tests.text.vocabularies import (
    TEMPLATES,
    byte_chat,
    byte_tokenizer,
    gemma4_chat,
    real_tokenizer,
    user,
    write_harmony_folder,
)

HI, THINKING = [user("Hi")], {"enable_thinking": True}
EMPTY_BLOCK = "assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("name", "arguments", "ending"),
    [
        *((name, on, EMPTY_BLOCK) for name in ("qwen3", "qwen3.5", "nanbeige") for on in (None, THINKING)),
        ("smollm3", None, EMPTY_BLOCK[:-1]),
        ("smollm3", THINKING, EMPTY_BLOCK),
        ("qwen2.5", None, "assistant\n"),
        ("granite3", None, "assistant<|end_of_role|>"),
        ("granite3", THINKING, "assistant<|end_of_role|><think></think><response>"),
        ("ministral", None, "[/INST][THINK][/THINK]"),
        ("gemma4", None, "model\n<|channel>thought\n<channel|>"),
        ("gemma4", THINKING, "model\n<|channel>thought\n<channel|>"),
        ("gpt-oss", None, "<|message|><|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gpt-oss", THINKING, "<|message|><|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_over_when_the_prompt_ends(name, arguments, ending):
    template = gemma4_chat() if name == "gemma4" else byte_chat(name)
    text = template.prompt(HI, None, arguments, skip_reasoning=True).text
    assert text.endswith(ending)


@pytest.mark.parametrize("opening", ["<think>\n", "{# </think> #}"])
def test_a_template_without_a_switch_gets_an_empty_block(opening):
    template = ChatTemplate(byte_tokenizer(), "{{ messages[0].content }} assistant\n" + opening)
    assert template.prompt(HI, skip_reasoning=True).text == "Hi " + EMPTY_BLOCK


def test_a_begun_reply_is_kept():
    template, arguments = byte_chat("qwen3"), THINKING | {"continue_final_message": True}
    for begun, ending in ("It is", "</think>\n\nIt is"), ("<think>\nHm", "<think>\nHm\n</think>\n\n"):
        messages = [*HI, {"role": "assistant", "content": begun}]
        assert template.prompt(messages, None, arguments, skip_reasoning=True).text.endswith(ending)


def test_the_turn_ends_as_the_template_ends_it(tmp_path):
    harmony = ChatTemplate(Tokenizer.load(write_harmony_folder(tmp_path, eos="<|call|>")))
    cases = [(byte_chat("qwen3"), "<|im_end|>"), (byte_chat("llama3.1"), "<|eot_id|>"), (byte_chat("mistral"), "</s>")]
    cases += [(gemma4_chat(), "<turn|>"), (harmony, "<|return|>")]
    cases += [(ChatTemplate(byte_tokenizer(), "{{ messages[0].content }}"), "</s>")]
    assert [chat.tokenizer.token_bytes(chat.turn_end).decode() for chat, _ in cases] == [end for _, end in cases]


def test_a_label_has_the_tokens_that_it_has_in_an_earlier_turn():
    template = ChatTemplate(real_tokenizer("llama-spm"), TEMPLATES["mistral"])
    prompt = template.prompt(HI, skip_reasoning=True)
    answered = template.prompt([*HI, {"role": "assistant", "content": "positive"}])
    assert [*prompt.ids, *template.answer_ids("positive", prompt.reply), template.turn_end] == answered.ids
