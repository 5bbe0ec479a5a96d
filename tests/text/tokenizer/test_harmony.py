"""gpt-oss's vocabulary, whose turns end at <|return|> and <|call|> whatever its files say."""

import pytest

from jaxinfer.sources.resolve import resolve
from jaxinfer.text.tokenizer import Tokenizer, gguf_vocabulary
from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata
from tests.text.vocabularies import write_harmony_folder

pytestmark = pytest.mark.filterwarnings("error::jaxinfer.errors.JaxinferWarning")


def ends(tokenizer):
    return {tokenizer.vocabulary.tokens[token] for token in tokenizer.eos_ids}


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["normal", "control", "user-defined"])
@pytest.mark.parametrize("role", ["eos", "eot"])
def test_end_is_no_end_of_the_turn(tmp_path, role, kind):
    folder = write_harmony_folder(tmp_path, eos="<|end|>")
    keys = gguf_metadata(resolve(folder, weights=False))
    keys[f"tokenizer.ggml.{role}_token_id"] = keys["tokenizer.ggml.tokens"].index("<|end|>")
    keys["tokenizer.ggml.token_type"][256:] = [kind] * 7
    for tokenizer in Tokenizer.load(folder), Tokenizer(gguf_vocabulary.read(keys, "gguf"), "gguf"):
        assert ends(tokenizer) == {"<|return|>", "<|call|>"}
        assert len(tokenizer.encode("<|channel|>")) == len("<|channel|>")


def test_convert_names_the_pre_tokenizer_as_llama_cpp_does(tmp_path):
    assert gguf_metadata(resolve(write_harmony_folder(tmp_path), weights=False))["tokenizer.ggml.pre"] == "gpt-4o"
