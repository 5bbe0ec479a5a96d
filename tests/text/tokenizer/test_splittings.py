"""Each pre-tokenizer against what llama.cpp was recorded to do; check/pre_tokenizers.py has the full vectors."""

import json

import pytest

from jaxinfer.errors import JaxinferWarning
from jaxinfer.sources.resolve import resolve
from jaxinfer.text.tokenizer import Tokenizer, gguf_vocabulary
from jaxinfer.text.tokenizer.bpe import BYTE_OF_SYMBOL
from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata
from jaxinfer.text.tokenizer.splittings import SPLITTINGS
from tests.text.vocabularies import DATA

RECORDED = [json.loads(line) for line in (DATA / "vocab/splittings.jsonl").read_text().splitlines()]
SYMBOL_OF_BYTE = {byte: symbol for symbol, byte in BYTE_OF_SYMBOL.items()}
TEXTS = ["".join(pieces) for pieces in RECORDED[0]["pieces"]]
STRETCHES = {text[a:b] for text in TEXTS for b in range(len(text) + 1) for a in range(b)}
TOKENS = sorted({*BYTE_OF_SYMBOL, *("".join(SYMBOL_OF_BYTE[byte] for byte in text.encode()) for text in STRETCHES)})


def named(pre):
    keys = {"model": "gpt2", "pre": pre, "tokens": TOKENS, "merges": []}
    return gguf_vocabulary.read({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, pre)


def test_every_name_is_recorded():
    assert {name for group in RECORDED for name in group["names"]} == set(SPLITTINGS)


@pytest.mark.parametrize("group", RECORDED, ids=lambda group: group["names"][0])
def test_text_is_cut_as_llama_cpp_cuts_it(group):
    for name in group["names"]:
        vocabulary = named(name)
        assert (vocabulary.ignore_merges, vocabulary.add_bos) == (group["ignore_merges"], group["add_bos"]), name
        vocabulary.ignore_merges = True  # every stretch of the texts is a token, so the tokens are the pieces
        tokenizer = Tokenizer(vocabulary, name)
        assert [[tokenizer.decode([token]) for token in tokenizer.encode(text)] for text in TEXTS] == group["pieces"]


def converted_name(folder, pre, ignore_merges):
    model = {"vocab": BYTE_OF_SYMBOL, "merges": []}
    description = {"model": model | {"ignore_merges": ignore_merges}, "pre_tokenizer": SPLITTINGS[pre].pre_tokenizer()}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return gguf_metadata(resolve(folder, weights=False))["tokenizer.ggml.pre"]


def test_convert_writes_a_name_that_cuts_and_merges_alike(tmp_path):
    for group in RECORDED:
        name = converted_name(tmp_path, group["names"][-1], group["ignore_merges"])
        (written,) = (other for other in RECORDED if name in other["names"])
        assert (written["pieces"], written["ignore_merges"]) == (group["pieces"], group["ignore_merges"])
    with pytest.warns(JaxinferWarning, match="cannot keep the ignore_merges"):
        assert converted_name(tmp_path, "qwen2", True) == "qwen2"


def test_convert_knows_a_split_that_is_written_as_its_inverse(tmp_path):
    """As in Granite 4's tokenizer.json, which llama.cpp's converter names dbrx."""
    pre_tokenizer = SPLITTINGS["dbrx"].pre_tokenizer()
    pre_tokenizer["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
    description = {"model": {"vocab": BYTE_OF_SYMBOL, "merges": []}, "pre_tokenizer": pre_tokenizer}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert gguf_metadata(resolve(tmp_path, weights=False))["tokenizer.ggml.pre"] == "dbrx"
