import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.errors import InputError, JaxinferError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.sources.resolve import resolve
from jaxinfer.text.tokenizer import Tokenizer, gguf_vocabulary, sentencepiece
from jaxinfer.text.tokenizer.bpe import BYTE_OF_SYMBOL
from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata
from jaxinfer.text.tokenizer.vocabulary import Vocabulary
from tests.text.vocabularies import DATA, GEMMA4, real_tokenizer, vectors, write_keys, write_nanbeige_folder

NAMES = ["llama-bpe", "llama-spm", "qwen2", "nanbeige", "gemma-4"]
GOLDEN = DATA / "golden/qwen2-q4_0.gguf"
SYMBOLS = list(BYTE_OF_SYMBOL)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS_THEN_BYTES = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}


def assert_vectors(tokenizer, name):
    cases = vectors(name)
    assert len(cases) >= 46
    assert [(text, tokenizer.encode(text, add_bos=False, special=name == "nanbeige")) for text, _ in cases] == cases


def exported(folder):
    return Tokenizer(gguf_vocabulary.read(gguf_metadata(resolve(folder, weights=False)), "exported"), "exported")


def write_json(folder, **files):
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def small_description(**changes):
    """A tokenizer.json in SmolLM2's style."""
    tokens = [*SYMBOLS, "hi", "Ġhi", "12"]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}}
    model["merges"] = [["h", "i"], ["Ġ", "hi"], ["1", "2"]]
    added = [{"id": 259, "content": "<|go|>", "special": True}, {"id": 261, "content": "<think>", "special": False}]
    return {"model": model, "pre_tokenizer": DIGITS_THEN_BYTES, "added_tokens": added} | changes


def small_keys(**changes):
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": [*SYMBOLS, "hi"], "merges": ["h i"]} | changes
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


@pytest.mark.parametrize("name", NAMES)
def test_encodes_and_decodes_every_vector(name):
    tokenizer = real_tokenizer(name)
    assert_vectors(tokenizer, name)
    for text, ids in vectors(name):
        if "<|im_" not in text:
            assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["llama-bpe", "nanbeige", "gemma-4"])
@settings(derandomize=True, max_examples=60, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_any_text_round_trips(name, text):
    tokenizer = real_tokenizer(name)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_folder_and_its_gguf_agree(tmp_path):
    keys = gguf_metadata(resolve(write_nanbeige_folder(tmp_path), weights=False))
    assert len(keys["tokenizer.ggml.tokens"]) == len(keys["tokenizer.ggml.scores"]) == 166144
    assert "<think>" in keys["tokenizer.chat_template"]
    del keys["tokenizer.ggml.metaspace.prepend_scheme"]  # as llama.cpp's converter writes the file
    tokenizer = Tokenizer(gguf_vocabulary.read(keys, "converted"), "converted")
    assert_vectors(tokenizer, "nanbeige")
    assert tokenizer.encode("<|im_start|>user\n", special=True) == [166100, 2714, 13]
    assert tokenizer.decode([166107, 166143]) == ""


def test_byte_level_tokenizer_json_gives_the_vectors(tmp_path):
    known = real_tokenizer("llama-bpe").vocabulary
    model = {"vocab": dict(zip(known.tokens[:128000], range(128000), strict=True)), "merges": known.merges}
    added = [{"id": index, "content": known.tokens[index], "special": True} for index in range(128000, 128256)]
    bos_first = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<|begin_of_text|>"}}, {}]}
    description = {"model": model | {"ignore_merges": True}, "pre_tokenizer": known.pre_tokenizer}
    description |= {
        "added_tokens": added,
        "post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, bos_first]},
    }
    write_json(tmp_path, tokenizer=description, tokenizer_config={"bos_token": "<|begin_of_text|>"})
    tokenizer = Tokenizer.load(tmp_path)
    assert_vectors(tokenizer, "llama-bpe")
    assert tokenizer.encode("Hello") == [128000, 9906]
    assert tokenizer.eos_ids == {128001, 128009}


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_sentencepiece_tokenizer_json_and_its_gguf_give_the_vectors(tmp_path, style):
    known = real_tokenizer("llama-spm").vocabulary
    ids = {token: index for index, token in enumerate(known.tokens)}
    ranked = sorted(known.tokens[259:], key=lambda token: -known.scores[ids[token]])
    merges = [[t[:cut], t[cut:]] for t in ranked for cut in range(1, len(t)) if t[:cut] in ids and t[cut:] in ids]
    description = {"model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}}
    description["added_tokens"] = [{"id": i, "content": known.tokens[i], "special": True} for i in range(3)]
    if style == "normalizer":
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        description["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
    else:
        description["pre_tokenizer"] = {"type": "Metaspace", "prepend_scheme": "first", "split": False}
    write_json(tmp_path, tokenizer=description)
    for tokenizer in Tokenizer.load(tmp_path), exported(tmp_path):
        assert_vectors(tokenizer, "llama-spm")
        after_bos = ids["▁Hello" if style == "normalizer" else "Hello"]
        assert tokenizer.encode("<s>Hello", special=True) == [1, after_bos]


def write_gemma_folder(folder, added, renamed=(), **files):
    """Gemma 4's vocabulary in the pipeline of transformers' GemmaTokenizer. `added` says which tokens are special."""
    ids = {dict(renamed).get(token, token): index for index, token in enumerate(GEMMA4["tokens"])}
    description = {
        "model": {"type": "BPE", "vocab": ids, "merges": [merge.split(" ") for merge in GEMMA4["merges"]]},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        "added_tokens": [{"id": ids.get(t, len(ids)), "content": t, "special": flag} for t, flag in added.items()],
    }
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return write_json(folder, tokenizer=description, tokenizer_config=config, **files)


def test_gemma4_is_the_same_from_a_folder_and_from_either_gguf(tmp_path):
    kinds = dict(zip(GEMMA4["tokens"], GEMMA4["token_type"], strict=True))
    image = GEMMA4["tokens"].index("<image|>")
    added = {token: True for token, kind in kinds.items() if kind in (3, 4)}
    write_gemma_folder(tmp_path, added, generation_config={"suppress_tokens": [image]})
    keys = gguf_metadata(resolve(tmp_path, weights=False))
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.merges"]) == ("gemma4", GEMMA4["merges"])
    assert keys["tokenizer.ggml.token_type"][GEMMA4["tokens"].index('<|"|>')] == kinds['<|"|>']
    ours = Tokenizer.load(tmp_path), exported(tmp_path)
    assert [tokenizer.vocabulary.suppressed_ids for tokenizer in ours] == [{image}] * 2
    for tokenizer in *ours, real_tokenizer("gemma-4"):
        assert_vectors(tokenizer, "gemma-4")
        assert {GEMMA4["ids"][token] for token in tokenizer.eos_ids} == {1, 50, 106}
        assert [GEMMA4["ids"][token] for token in tokenizer.encode('<|"|>', special=True)] == [2, 52]
        assert not any(map(tokenizer.is_control, tokenizer.encode('<|"|><|tool_call><channel|>', add_bos=False)))


def test_gemma4_gives_its_vectors_from_a_file_that_calls_it_sentencepiece_as_ollama_does(tmp_path):
    keys = {key: GEMMA4[key] for key in ("tokens", "token_type", "merges")}
    keys |= {"model": "llama", "scores": [-1000.0] * len(GEMMA4["tokens"]), "bos_token_id": 2, "add_bos_token": False}
    tokenizer = Tokenizer.load(write_keys(tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys}))
    assert_vectors(tokenizer, "gemma-4")
    assert tokenizer.encode("") == [2]


def test_gemma3_keeps_its_added_spaces_and_tags_as_text(tmp_path):
    size, turns = len(GEMMA4["tokens"]), {"<|turn>": "<start_of_turn>", "<turn|>": "<end_of_turn>"}
    added = dict.fromkeys(["<bos>", "<eos>", *turns.values(), "<image_soft_token>"], True)
    added |= dict.fromkeys(["</s>", "▁▁", "▁▁▁", "▁▁▁▁", "▁▁▁▁▁"], False)
    renamed = turns | {"<|tool_response>": "<unused44>"}
    write_gemma_folder(tmp_path, added, renamed, config={"text_config": {"vocab_size": size}})
    keys = gguf_metadata(resolve(tmp_path, weights=False))
    assert len(keys["tokenizer.ggml.tokens"]) == len(keys["tokenizer.ggml.scores"]) == size
    assert keys["tokenizer.ggml.tokens"][GEMMA4["tokens"].index("▁▁")] == "  "
    for tokenizer in Tokenizer.load(tmp_path), exported(tmp_path):
        assert {GEMMA4["ids"][token] for token in tokenizer.eos_ids} == {1, 106}
        ids = tokenizer.encode("Hello  Hello</s>", add_bos=False)
        assert [GEMMA4["tokens"][token] for token in ids] == ["Hello", "▁▁", "Hello", "</s>"]
        assert tokenizer.decode(ids) == "Hello  Hello</s>"


def test_a_multimodal_config_has_ids_at_both_levels(tmp_path):
    config = {"vocab_size": 300, "eos_token_id": 258}
    config["text_config"] = {"vocab_size": 264, "bos_token_id": 257, "eos_token_id": 259}
    write_json(tmp_path, tokenizer=small_description(), config=config)
    for tokenizer in Tokenizer.load(tmp_path), exported(tmp_path):
        assert (tokenizer.bos_id, tokenizer.eos_ids) == (257, {258, 259})
    assert exported(tmp_path).vocab_size == 264


def test_folder_with_added_tokens_and_its_gguf(tmp_path):
    config = {"vocab_size": 264, "eos_token_id": [259, 258]}
    write_json(tmp_path, tokenizer=small_description(), config=config, tokenizer_config={"eos_token": "<|go|>"})
    keys = gguf_metadata(resolve(tmp_path, weights=False))
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.token_type"][258:]) == ("smollm", [1, 3, 5, 4, 5, 5])
    for tokenizer in Tokenizer.load(tmp_path), Tokenizer.load(write_keys(tmp_path / "out.gguf", keys)):
        ids = tokenizer.encode("hi hi12<think><|go|>", special=True)
        assert ids == [256, 257, SYMBOLS.index("1"), SYMBOLS.index("2"), 261, 259]
        assert tokenizer.decode([*ids, 260, 263, 10**6]) == "hi hi12<think>"
        assert tokenizer.eos_ids == {258, 259}


def test_llama_cpp_tokenizes_an_exported_vocabulary_alike(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    hub = pytest.importorskip("huggingface_hub")
    cached = hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(cached, str):
        pytest.skip("SmolLM2-135M-Instruct is not downloaded")
    source = resolve(cached, weights=False)
    ours = Tokenizer.load(source)
    theirs = llama_cpp.Llama(
        str(write_keys(tmp_path / "v.gguf", gguf_metadata(source))), vocab_only=True, verbose=False
    )
    for text in [text for text, _ in vectors("qwen2")] + ["<|im_start|>user\n2026<|im_end|>"]:
        assert theirs.tokenize(text.encode(), special=True) == ours.encode(text, special=True)


def test_added_tokens_may_swallow_whitespace(tmp_path):
    added = [{"id": 259, "content": "<|go|>", "special": True, "lstrip": True, "rstrip": True}]
    tokenizer = Tokenizer.load(write_json(tmp_path, tokenizer=small_description(added_tokens=added)))
    assert tokenizer.encode("hi <|go|> <|go|>\nhi", special=True) == [256, 259, 259, 256]


def test_bos_follows_the_model_and_is_never_doubled():
    assert real_tokenizer("llama-bpe").encode("Hello") == [128000, 9906]
    assert real_tokenizer("llama-bpe").encode("<|begin_of_text|>Hello", special=True) == [128000, 9906]
    assert real_tokenizer("qwen2").encode("Hello") == [9707]
    assert real_tokenizer("qwen2").encode("Hello", add_bos=True) == [151643, 9707]
    assert real_tokenizer("nanbeige").encode("") == [166100]


def test_every_end_of_turn_token_is_known():
    assert real_tokenizer("llama-bpe").eos_ids == {128001, 128009}
    assert real_tokenizer("qwen2").eos_ids == {151643, 151645}  # its "</s>" is an ordinary token
    assert real_tokenizer("nanbeige").eos_ids == {2, 166101, 166102}


def test_control_text_is_text_unless_asked():
    tokenizer = real_tokenizer("nanbeige")
    text = "a<|im_end|><unk><0x41><think>"
    plain, special = (tokenizer.encode(text, add_bos=False, special=flag) for flag in (False, True))
    assert tokenizer.decode(plain) == text and not {166101, 0} & set(plain) and plain[-1] == 166103
    assert special[:3] == [261, 166101, 0] and tokenizer.decode(np.array(special)) == "a<0x41><think>"


def test_early_llama_3_files_without_pre_split_numbers_rightly():
    known = real_tokenizer("llama-bpe").vocabulary
    vocabulary = gguf_vocabulary.read(small_keys(pre=None, tokens=known.tokens), "early")
    assert vocabulary.pre_tokenizer == known.pre_tokenizer and vocabulary.ignore_merges and vocabulary.add_bos


def test_a_missing_pre_warns_and_uses_the_generic_rule():
    keys = small_keys(pre=None, tokens=[*SYMBOLS, "hi", "34", "i."], merges=["i .", "h i", "3 4"])
    with pytest.warns(JaxinferWarning, match="generic rule"):
        tokenizer = Tokenizer(gguf_vocabulary.read(keys, "no-pre"), "no-pre")
    assert [tokenizer.decode([token]) for token in tokenizer.encode("hi.1234 34")] == ["hi", *".1234 ", "34"]


def test_nfc_is_applied_when_the_file_asks():
    tokenizer = Tokenizer(gguf_vocabulary.read(small_keys(**{"normalizer.nfc": True}), "nfc"), "nfc")
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "é"


def test_bytes_without_a_token_warn():
    tokens = [symbol for symbol, byte in BYTE_OF_SYMBOL.items() if byte != 4]
    tokenizer = Tokenizer(gguf_vocabulary.read(small_keys(tokens=[*tokens, "hi"]), "gappy"), "gappy")
    with pytest.warns(JaxinferWarning, match="no token for some bytes"):
        assert tokenizer.decode(tokenizer.encode("a\x04b")) == "ab"


@pytest.mark.parametrize("path", sorted((DATA / "golden").glob("*.gguf")), ids=lambda path: path.stem)
def test_golden_models_have_a_tokenizer(path):
    tokenizer = pickle.loads(pickle.dumps(Tokenizer.load(path)))
    assert tokenizer.encode("Hi é") == [1, 259, 269, 302, 259, 198, 172]
    assert tokenizer.decode(tokenizer.encode("Hi é")) == "Hi é"


def test_without_a_vocabulary_ids_work_and_text_names_the_remedy(tmp_path):
    for model in write_keys(tmp_path / "bare.gguf", {}), write_json(tmp_path, config={"vocab_size": 8}):
        tokenizer = Tokenizer.load(model)
        assert tokenizer.decode([1, 2]) == "" and not tokenizer.eos_ids
        with pytest.raises(ModelError, match="tokenizer="):
            tokenizer.encode("hi")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pre": "afmoe"}, UnsupportedError, "afmoe.*tokenizer="),
        ({"model": "bert"}, UnsupportedError, "bert"),
        ({"tokens": [1, 2]}, ModelError, "tokens has the wrong type"),
        ({"token_type": [1]}, ModelError, "token_type has the wrong"),
        ({"bos_token_id": "1"}, ModelError, "bos_token_id"),
        ({"merges": ["no such"]}, ModelError, "damaged"),
        ({"merges": ["a b"]}, ModelError, "damaged"),
        ({"merges": None}, ModelError, "merges"),
    ],
)
def test_bad_gguf_keys_are_named(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        Tokenizer.load(write_keys(tmp_path / "bad.gguf", small_keys(**changes))).encode("hi")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer": {}}, "not laid out as expected"),
        ({"tokenizer": small_description(model={"type": "Unigram"})}, "Unigram"),
        ({"tokenizer": small_description(model={"vocab": {"a": 10**12}})}, "ids outside"),
        ({"tokenizer": small_description(added_tokens=[{"id": 10**12, "content": "x"}])}, "id outside"),
        ({"tokenizer_config": {"add_bos_token": "false"}}, "without quotes"),
        ({"tokenizer_config": {"eos_token": "<|typo|>"}}, "eos_token.*typo"),
    ],
)
def test_bad_folders_are_named(tmp_path, files, message):
    with pytest.raises(JaxinferError, match=message):
        Tokenizer.load(write_json(tmp_path, **{"tokenizer": small_description()} | files))


def test_damaged_sentencepiece_models_raise_only_our_errors(tmp_path):
    pieces = [b"\x0a\x05<unk>\x18\x02", *(b"\x0a\x02%c%c\x15\0\0\0\0" % (97, byte) for byte in b"abcd")]
    whole = b"".join(b"\x0a%c%b" % (len(piece), piece) for piece in pieces) + b"\x12\x02\x18\x02"
    path, generator, refused = tmp_path / "tokenizer.model", random.Random(0), 0
    path.write_bytes(whole)
    assert Tokenizer.load(tmp_path).decode([1, 2]) == "aaab"
    for _ in range(150):
        data = bytearray(whole)
        data[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(data[: generator.choice([len(data), generator.randrange(len(data))])])
        try:
            Tokenizer.load(tmp_path).prepare()
        except JaxinferError:
            refused += 1
    assert 75 < refused < 150


def test_files_saved_on_windows_load_alike(tmp_path):
    write_json(tmp_path, tokenizer=small_description())
    (tmp_path / "tokenizer_config.json").write_bytes('{\r\n"eos_token": "<|go|>"}\r\n'.encode("utf-16"))
    (tmp_path / "chat_template.jinja").write_bytes("a\r\n{{ messages }}".encode("utf-8-sig"))
    tokenizer = Tokenizer.load(tmp_path)
    assert (tokenizer.eos_ids, tokenizer.vocabulary.templates) == ({259}, {"default": "a\n{{ messages }}"})


@pytest.mark.parametrize(
    ("method", "argument"),
    [("encode", ["a"]), ("encode", "a\ud800"), ("decode", [-1]), ("decode", [[1]]), ("decode", 1)],
)
def test_bad_arguments_are_input_errors(method, argument):
    with pytest.raises(InputError):
        getattr(Tokenizer.load(GOLDEN), method)(argument)


def test_needs_no_jax():
    code = (
        f"import sys, jaxinfer; jaxinfer.Tokenizer.load({str(GOLDEN)!r}).encode('a'); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=DATA.parent.parent)


def test_scores_beyond_float32_keep_their_order():
    tokens = ["a", "b", "c", "ab", "bc"]
    known = Vocabulary(byte_level=False, tokens=tokens, types=[1] * 5, scores=[0.0, 0.0, 0.0, -1e300, 1e300])
    assert sentencepiece.build_encoder(known, "wide")("abc") == [0, 4]


def test_vocab_json_and_merges_txt_give_the_vectors(tmp_path):
    known = real_tokenizer("qwen2").vocabulary
    wanted = "\n".join("".join(known.tokens[token] for token in ids) for _, ids in vectors("qwen2"))
    ids = {token: index for index, token in enumerate(known.tokens) if len(token) == 1 or token in wanted}
    merges = [merge for merge in known.merges if merge.replace(" ", "") in ids]
    (tmp_path / "merges.txt").write_text(" \r\n".join(["#version: 0.2", *merges, "", ""]), encoding="utf-8")
    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
    tokenizer = Tokenizer.load(
        write_json(tmp_path, vocab=ids, added_tokens={"<|im_end|>": 151645}, tokenizer_config=config)
    )
    assert_vectors(tokenizer, "qwen2")
    assert tokenizer.eos_ids == {151645}
    assert not Tokenizer.load(write_json(tmp_path, tokenizer_config={"tokenizer_class": "Other"})).vocab_size


def test_additional_chat_templates_are_read_and_converted(tmp_path):
    write_json(tmp_path, tokenizer=small_description())
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "chat_template.jinja").write_text("plain")
    for name in "tool_use", "rag":
        (tmp_path / f"additional_chat_templates/{name}.jinja").write_text(f"for {name}")
    for tokenizer in Tokenizer.load(tmp_path), exported(tmp_path):
        assert tokenizer.vocabulary.templates == {"default": "plain", "tool_use": "for tool_use"}
