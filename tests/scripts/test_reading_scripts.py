from contextlib import nullcontext

import numpy as np
import pytest

from jaxinfer import InputError, SamplingParams
from tests.retrieval_models import DATA, QUERY, TEXTS


def test_questions_are_answered_from_the_best_passages(script, tiny_llm, tmp_path, monkeypatch, capsys):
    example = script("ask_documents")
    with pytest.raises(InputError, match=r"no \.txt"):
        example.read_passages(tmp_path)
    (tmp_path / "a.txt").write_bytes(f"{TEXTS[0]}\r\n\r\n{TEXTS[1]}\r\n".encode("utf-16"))
    (tmp_path / "b.MD").write_text("Bees make honey.\n")
    passages = example.read_passages(tmp_path)
    assert passages == [("a.txt", TEXTS[0]), ("a.txt", TEXTS[1]), ("b.MD", "Bees make honey.")]
    assert example.nearest(tiny_llm, ["Bees make honey."], passages, "mean")[0][0] == passages[2]

    load, embedder, reranker = example.LLM, str(DATA / "embedder.gguf"), str(DATA / "reranker.gguf")
    monkeypatch.setattr(example, "LLM", lambda name: nullcontext(tiny_llm) if name == "chat" else load(name))
    monkeypatch.setattr(example, "SOURCES", 1)
    options = ["--embedder", embedder, "--reranker", reranker, "--max-tokens", "8"]
    monkeypatch.setattr("sys.argv", ["", "chat", str(tmp_path), QUERY, *options])
    example.main()
    with load(reranker) as llm:
        best = passages[np.argmax(llm.rerank(QUERY, [each.text for each in passages], instruction=example.TASK))]
    (answer,) = tiny_llm.chat(example.conversation(QUERY, [best]), SamplingParams(temperature=0, max_tokens=8))
    assert capsys.readouterr().out == f"{QUERY}\n{answer.text.strip()}\nSources: {best.file}\n\n"


def test_the_classification_benchmark_times_both_sides(script, tiny_llm):
    times = script("classify").measure(tiny_llm, rows=2, tokens=200, rounds=2)
    assert {name: len(each) for name, each in times.items()} == {"prefill": 2, "classify": 2}
