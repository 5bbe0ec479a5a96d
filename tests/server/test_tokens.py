"""The tiny tokenizer's ids are the bytes, then a few merges and ChatML's control tokens."""

import json

import openai
import pytest

from jaxinfer import SamplingParams, Tokenizer
from jaxinfer.engine.requests import Prompts
from jaxinfer.protocol.tokens import detokenize, tokenize
from jaxinfer.text.chat.template import ChatTemplate
from tests.server.serving import serving
from tests.text.vocabularies import write_nanbeige_folder
from tests.tiny_models import IM_END, IM_START


@pytest.fixture(scope="module")
def post(tiny_llm):
    with serving(tiny_llm) as server:
        client = server.client.with_options(base_url=f"http://127.0.0.1:{server.port}")
        yield lambda path, **body: json.loads(client.post(path, body=body, cast_to=str))


def test_text_goes_to_ids_and_back_under_both_servers_names(post):
    text, ids = "é the<|im_end|>", [0xC3, 0xA9, 258, IM_END]
    assert post("/tokenize", content=text) == {"tokens": ids, "count": 4, "max_model_len": 512}
    assert post("/tokenize", prompt=text, model="any")["tokens"] == ids
    assert post("/tokenize", content="<|im_end|>", parse_special=False)["tokens"] == list(b"<|im_end|>")
    pieces = [token["piece"] for token in post("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert pieces == [[0xC3], [0xA9], " the", "<|im_end|>"]
    assert post("/detokenize", tokens=ids) == {"content": text, "prompt": text}
    assert (post("/tokenize", content="")["tokens"], post("/detokenize", tokens=[])["content"]) == ([], "")


def test_messages_give_the_chats_prompt_however_long(post):
    reply = post("/tokenize", messages=[{"role": "user", "content": "x" * 600}], add_generation_prompt=False)
    assert reply["tokens"] == [IM_START, *b"user\n", *b"x" * 600, IM_END, *b"\n"]


def test_each_servers_rule_for_bos_holds_and_the_added_space_is_dropped(tmp_path):
    tokenizer = Tokenizer.load(write_nanbeige_folder(tmp_path))
    prompts = Prompts(ChatTemplate(tokenizer), tokenizer.vocab_size, 512, {})

    def ids(**body):
        return tokenize(body, prompts, SamplingParams(), {})[0]["tokens"]

    plain = ids(content="Hello")
    assert ids(prompt="Hello", add_special_tokens=False) == plain
    assert ids(prompt="Hello") == ids(content="Hello", add_special=True) == [tokenizer.bos_id, *plain]
    assert detokenize({"tokens": plain}, prompts)[0]["content"] == "Hello"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"text": "a"}, "one of content, prompt and messages"),
        ("/tokenize", {"content": ["a"]}, "needs content as text"),
        ("/tokenize", {"content": "a", "with_piece": True}, "did you mean 'with_pieces'"),
        ("/detokenize", {"tokens": [288]}, "outside the model's vocabulary"),
        ("/detokenize", {"tokens": [[1]]}, "flat list"),
        ("/detokenize", {"tokens": [1] * 11}, "the limit is 10"),
    ],
)
def test_mistakes_are_named(post, monkeypatch, path, body, cause):
    monkeypatch.setattr("jaxinfer.protocol.tokens.MAX_SPELT_TOKENS", 10)
    with pytest.raises(openai.BadRequestError, match=cause):
        post(path, **body)
