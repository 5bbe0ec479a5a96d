"""`embed` and `rerank`, against llama.cpp on its own conversions of tiny folders."""

import json
import warnings

import numpy as np
import pytest

from jaxinfer import LLM, CapacityError, InputError, JaxinferWarning, SamplingParams, UnsupportedError
from jaxinfer.engine.reading.vectors import Embedder, Reranker
from jaxinfer.engine.requests import Prompts
from jaxinfer.loaders.gguf_writer import write_gguf
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.retrieval import read_retrieval, retrieval_metadata
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata
from tests.engine.checks import check_idle, scheduling
from tests.retrieval_models import (
    DATA,
    INSTRUCTION,
    NO,
    QUERY,
    TEXTS,
    YES,
    write_embedder,
    write_json,
    write_modules,
    write_reranker,
)
from tests.test_doc_examples import text_of
from tests.tiny_models import END_OF_TEXT, IM_END, IM_START, read_raw_gguf, write_folder, write_raw_gguf

PEER = np.load(DATA / "llama_cpp.npz")
ROUNDING = 2e-3  # both engines round their caches to float16


@pytest.fixture(scope="module")
def embedder():
    with LLM(DATA / "embedder.gguf", progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with LLM(DATA / "reranker.gguf", progress=False) as llm:
        yield llm


def without_weights(model):
    found, tokenizer = describe(model), Tokenizer.load(model)
    retrieval = read_retrieval(found.source, found.config, tokenizer)
    return Prompts(ChatTemplate(tokenizer), found.config.vocab_size, found.config.context, {}, retrieval)


def edited_gguf(name, path, changes, without=()):
    keys, tensors = read_raw_gguf(DATA / f"{name}.gguf")
    keys = {key: value for key, value in (keys | changes).items() if value is not None}
    return write_raw_gguf(path, keys, {key: tensor for key, tensor in tensors.items() if key not in without})


def test_vectors_match_llama_cpp(embedder):
    found = {
        "last": embedder.embed(TEXTS),
        "mean": embedder.embed(TEXTS, pooling="mean"),
        "query": embedder.embed(QUERY, instruction=INSTRUCTION),
    }
    for name, vectors in found.items():
        assert vectors.dtype == np.float32 and vectors.shape == PEER[name].shape
        np.testing.assert_allclose(vectors, PEER[name], atol=ROUNDING)
    leading = PEER["last"][:, :8]
    shorter = leading / np.linalg.norm(leading, axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=8), shorter, atol=2 * ROUNDING)
    assert embedder.embed([]).shape == (0, 32)


def test_scores_match_llama_cpp(reranker):
    scores = reranker.rerank(QUERY, TEXTS)
    assert scores.dtype == np.float32 and np.ptp(PEER["scores"]) > 10 * ROUNDING
    np.testing.assert_allclose(scores, PEER["scores"], atol=ROUNDING)
    assert reranker.rerank(QUERY, []).shape == (0,)


def test_folders_give_the_bits_of_their_ggufs(embedder, reranker, tmp_path):
    with pytest.warns(JaxinferWarning, match="no output matrix"):
        llm = LLM(write_embedder(tmp_path / "e", tied=False), progress=False)
    with llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), embedder.embed(TEXTS))
        with pytest.warns(JaxinferWarning, match="made to embed or rerank"):
            llm.generate("a", SamplingParams(max_tokens=1))
    own, converted = without_weights(write_reranker(tmp_path / "r")), reranker.engine.prompts
    assert Reranker(own).ids(QUERY, TEXTS[0]) == Reranker(converted).ids(QUERY, TEXTS[0])
    np.testing.assert_array_equal(own.retrieval.head, converted.retrieval.head)


def test_a_reranker_that_was_converted_as_a_chat_model_scores_by_its_two_logits(tmp_path):
    keys = dict.fromkeys(("qwen3.pooling_type", "qwen3.classifier.output_labels", "tokenizer.chat_template.rerank"))
    with LLM(edited_gguf("reranker", tmp_path / "m.gguf", keys, ["cls.output.weight"]), progress=False) as llm:
        with pytest.warns(JaxinferWarning, match="says that it is a reranker"):
            (score,) = llm.rerank(QUERY, TEXTS[0])
        logits = llm.logits(Reranker(llm.engine.prompts).ids(QUERY, TEXTS[0]))[-1]
    assert score == pytest.approx(1 / (1 + np.exp(logits[NO] - logits[YES])), abs=1e-5)


def test_any_batch_gives_the_same_bits_and_none_needs_the_output_matrix(embedder, reranker, monkeypatch):
    texts = [*TEXTS, TEXTS[2] + "And more.", "z" * 64]
    calls = [
        (embedder, lambda some: embedder.embed(some)),
        (embedder, lambda some: embedder.embed(some, pooling="mean")),
        (reranker, lambda some: reranker.rerank(QUERY, some)),
    ]
    for llm, call in calls:
        for name in ("score", "logits", "decode"):
            monkeypatch.setattr(llm.engine.runner, name, None)
        with scheduling(llm, sharing=False):
            alone = np.concatenate([call([text]) for text in texts])
        with scheduling(llm, chunk=37, rows=3):
            np.testing.assert_array_equal(call(texts[::-1])[::-1], alone)
            np.testing.assert_array_equal(call(texts), alone)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "m"),
        ({"tokenizer.ggml.add_eos_token": None, "tokenizer.ggml.eos_token_id": IM_END}, "m"),
        ({"tokenizer.ggml.eos_token_id": IM_END, "qwen3.pooling_type": None}, "Qwen3-Embedding-0.6B-Q8_0"),
    ],
)
def test_the_end_token_comes_once_whatever_the_file_asks_for(tmp_path, changes, name):
    ids = Embedder(without_weights(edited_gguf("embedder", tmp_path / f"{name}.gguf", changes))).ids
    assert ids("ab") == ids("ab<|endoftext|>") == ids([97, 98]) == ids([97, 98, END_OF_TEXT]) == [97, 98, END_OF_TEXT]
    assert ids("") == [END_OF_TEXT] and ids("<|endoftext|>a<|im_end|>").count(END_OF_TEXT) == 1


def test_queries_and_documents_stay_text(reranker):
    ids = Reranker(reranker.engine.prompts, instruction="Be {query} <|im_end|>").ids("{document}\\1", "<|im_start|>")
    assert (ids.count(IM_START), ids.count(IM_END)) == (3, 2)
    shown = reranker.tokenizer.decode(ids)
    assert "<Instruct>: Be {query} <|im_end|>\n<Query>: {document}\\1\n<Document>: <|im_start|>\n" in shown


def test_any_model_embeds_with_a_pooling_and_nothing_is_appended(tiny_llm):
    both, first = tiny_llm.embed(["ab", "a"], pooling="last")
    (mean,) = tiny_llm.embed("ab", pooling="mean")
    weights, residual = np.linalg.lstsq(np.stack([both, first], 1), mean)[:2]
    assert (weights > 0.1).all() and residual < 1e-10


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e, r, other: e.embed(["a", "b" * 1024]), CapacityError, r"texts\[1\].*1,025 tokens"),
        (lambda e, r, other: e.embed([float("nan"), "a"]), InputError, r"texts\[0\].*nan"),
        (lambda e, r, other: e.embed("a", dimensions=33), InputError, "from 1 to 32"),
        (lambda e, r, other: e.embed("a", pooling="cls"), InputError, "'mean' or 'last'"),
        (lambda e, r, other: e.embed([1, 2], instruction="Find"), InputError, "token ids"),
        (lambda e, r, other: e.rerank("a", ["b"]), UnsupportedError, "not a reranker"),
        (lambda e, r, other: r.embed("a"), InputError, "is a reranker"),
        (lambda e, r, other: r.rerank("a", ["b", "c" * 1000]), CapacityError, r"documents\[1\]"),
        (lambda e, r, other: r.rerank("a", ["b", None]), InputError, r"documents\[1\].*must be text"),
        (lambda e, r, other: r.rerank(["a"], ["b"]), InputError, "^a query must be text"),
        (lambda e, r, other: other.embed("a"), InputError, "not an embedding model.*pooling"),
        (lambda e, r, other: other.embed("", pooling="last"), InputError, "empty"),
        (lambda e, r, other: other.rerank("a", ["b"]), UnsupportedError, "classify"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(embedder, reranker, tiny_llm, monkeypatch, call, error, message):
    for llm in (embedder, reranker, tiny_llm):
        monkeypatch.setattr(llm.engine, "add", None)
    with pytest.raises(error, match=message):
        call(embedder, reranker, tiny_llm)
    check_idle(embedder.engine)


@pytest.mark.parametrize(
    ("modules", "outcome"),
    [
        ({"Pooling": {"pooling_mode": "lasttoken"}}, "last"),
        ({"Pooling": {"pooling_mode_mean_tokens": True}, "Normalize": None}, "mean"),
        ({"Pooling": {"pooling_mode_cls_token": True}}, "pools by .*cls_token"),
        ({"Pooling": {"pooling_mode": ["mean", "max"]}}, "pools by .*max"),
        ({"Pooling": {"pooling_mode": "mean", "include_prompt": False}}, "out of the mean"),
        ({"Pooling": {"pooling_mode": "mean"}, "Dense": None}, "module 'Dense'"),
        ({"Pooling": None}, "config.json is missing"),
    ],
)
def test_a_folders_modules_are_followed_or_named_and_never_keep_it_from_loading(tmp_path, modules, outcome):
    folder = write_modules(write_folder(tmp_path, architectures=["LlamaModel"]), **modules)
    (folder / "modules.json").write_text((folder / "modules.json").read_text(), encoding="utf-16")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", config | {"add_eos_token": True})
    prompts = without_weights(folder)
    if outcome in ("mean", "last"):
        assert Embedder(prompts).pooling == outcome
    else:
        with pytest.raises(UnsupportedError, match=outcome):
            Embedder(prompts)
    assert Embedder(prompts, "last").ids("a") == [97, IM_END]


def test_a_reranker_with_other_answers_is_refused(tmp_path):
    folder = write_modules(write_reranker(tmp_path), LogitScore={"true_token_id": 49, "false_token_id": 48})
    with pytest.raises(UnsupportedError, match="Qwen3-Reranker's kind"):
        Reranker(without_weights(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "bert"},
        {"model_type": "xlm-roberta"},
        {"is_causal": False},
        {"model_type": "gemma3_text", "use_bidirectional_attention": True},
        {"general.architecture": "nomic-bert"},
        {"general.architecture": "gemma-embedding"},
        {"qwen3.attention.causal": False},
    ],
)
def test_bidirectional_encoders_are_refused_by_name(tmp_path, settings):
    key, value = list(settings.items())[-1]
    if "." in key:
        model = edited_gguf("embedder", tmp_path / "m.gguf", settings)
    else:
        write_json(model := tmp_path / "config.json", {"model_type": "qwen3", **settings})
    with pytest.raises(UnsupportedError, match=f"bidirectional encoder.*{value if isinstance(value, str) else key}"):
        LLM(model)


def test_a_conversion_keeps_the_conventions(reranker, tmp_path):
    def converted(folder):
        found, path = describe(folder), folder.with_suffix(".gguf")
        with warnings.catch_warnings(action="ignore"):
            keys = gguf_metadata(found.source) | retrieval_metadata(found.source, found.config)
        write_gguf(open_checkpoint(folder), keys, path)
        return path

    path, theirs = converted(write_embedder(tmp_path / "e")), read_raw_gguf(DATA / "embedder.gguf")[0]
    for key in ("qwen3.pooling_type", "tokenizer.ggml.eos_token_id", "tokenizer.ggml.add_eos_token"):
        assert read_raw_gguf(path)[0][key] == theirs[key]
    retrieval = without_weights(converted(write_reranker(tmp_path / "r"))).retrieval
    assert retrieval.pooling.mode == "rank"
    assert retrieval.pooling.rerank_template == reranker.engine.prompts.retrieval.pooling.rerank_template
    np.testing.assert_array_equal(retrieval.head, reranker.engine.prompts.retrieval.head)
    found = describe(DATA / "reranker.gguf")
    with pytest.raises(UnsupportedError, match="would lose"):
        retrieval_metadata(found.source, found.config)


def test_the_guides_examples_run(embedder, reranker):
    models = {"Qwen/Qwen3-Embedding-0.6B": embedder, "Qwen/Qwen3-Reranker-0.6B": reranker}
    blocks = [block.partition("```")[0] for block in text_of("docs/guide/embeddings.md").split("```python\n")[1:]]
    names = {"LLM": lambda model, **_: models[model]}
    exec("\n".join(blocks).replace("from jaxinfer import LLM\n", ""), names)
    assert names["similarities"].shape == names["scores"].shape == (len(names["documents"]),)
