import csv
import json
from pathlib import Path

import pytest

from jaxinfer import InputError, SamplingParams

GOLDEN = Path(__file__).parents[1] / "data" / "golden" / "nanbeige-q4_k_m.gguf"


def test_a_table_is_summarized(script, tiny_llm, tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("ID;Text\nk;Cats, mostly\n")
    monkeypatch.setattr("sys.argv", ["", str(tiny_folder), str(tmp_path / "in.csv"), str(tmp_path / "out.csv")])
    assert script("summarize_csv").main() == 0
    asked = [{"role": "user", "content": "Summarize this text in one sentence.\n\nCats, mostly"}]
    (alone,) = tiny_llm.chat(asked, SamplingParams(temperature=0, max_tokens=96))
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [{"id": "k", "summary": alone.text.strip(), "error": ""}]


def test_the_likeliest_choice_is_the_answer(script, tiny_llm, tmp_path):
    scorer, path = script("score_choices"), tmp_path / "set.jsonl"
    choices = ["aa", "zq", "17"]
    rows = [json.dumps({"question": "Which?", "choices": each, "answer": 0}) for each in (choices, choices[::-1])]
    path.write_bytes("\r\n\r\n".join(rows).encode("utf-16"))
    scores = [score.logprob for score in tiny_llm.score([("Question: Which?\nAnswer:", f" {c}") for c in choices])]
    best = scores.index(max(scores))
    assert scorer.best_choices(tiny_llm, scorer.read_questions(path)) == [best, 2 - best]
    path.write_text(rows[0] + '\n{"question": "?", "choices": ["a"], "answer": 1}')
    with pytest.raises(InputError, match="line 2"):
        scorer.read_questions(path)


def test_the_peers_batch_gives_each_rows_own_answer(script):
    pytest.importorskip("llama_cpp", reason="llama.cpp comes with the bench extra")
    prompts = script("batch_job").make_prompts(list(range(3, 200)), rows=3, shared=20, own=2, seed=0)
    peer, expected = script("peer.job").PeerJob(GOLDEN, threads=1, shared=20), []
    model = script("peer").PeerModel(GOLDEN)
    for ids in prompts:
        expected.append(script("peer").PeerContext(model, length=32, threads=1, flash=False).prefill(ids))
    for unified in (True, False):
        peer.batched(prompts, 2, False, unified, repack=True)
        assert [(answer[0], len(answer)) for answer in peer.answers] == [(token, 2) for token in expected]
