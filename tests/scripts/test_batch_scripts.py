import csv
import json
from pathlib import Path

import openpyxl
import pytest

from jaxinfer import InputError, SamplingParams, run_batch

GOLDEN = Path(__file__).parents[1] / "data" / "golden" / "nanbeige-q4_k_m.gguf"


def test_a_table_is_summarized(script, tiny_llm, tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("ID;Text\nk;Cats, mostly\n")
    monkeypatch.setattr("sys.argv", ["", str(tiny_folder), str(tmp_path / "in.csv"), str(tmp_path / "out.csv")])
    assert script("summarize_csv").main() == 0
    asked = [{"role": "user", "content": "Summarize this text in one sentence.\n\nCats, mostly"}]
    (alone,) = tiny_llm.chat(asked, SamplingParams(temperature=0, max_tokens=96))
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [{"id": "k", "summary": alone.text.strip(), "error": ""}]


def test_a_spreadsheet_is_labelled(script, tiny_llm, tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in (["label", "Note"], ["007", "=1+1"], ["NA", None], [7, "Late again"]):
        book.active.append(row)
    book.active["B2"].data_type = "s"
    book.save(tmp_path / "in.xlsx")
    files = [str(tmp_path / name) for name in ("in.xlsx", "out.xlsx")]
    monkeypatch.setattr("sys.argv", ["", "model", *files, "yes", "no", "--column", "Note"])
    example = script("label_spreadsheet")
    monkeypatch.setattr(example, "run_batch", lambda _, *rest, **options: run_batch(tiny_llm, *rest, **options))
    assert example.main() == 1
    system = "Classify the user's text. Answer with one of these labels and nothing else: yes, no."
    asked = [[{"role": "system", "content": system}, {"role": "user", "content": t}] for t in ("=1+1", "Late again")]
    first, last = (
        (c.label, pytest.approx(c.probabilities[c.label]), None) for c in tiny_llm.classify(asked, ["yes", "no"])
    )
    assert list(openpyxl.load_workbook(files[1], data_only=True).active.values) == [
        ("input_label", "Note", "label", "probability", "error"),
        ("007", "=1+1", *first),
        ("NA", None, None, None, "line 2: the row's 'text' is empty"),
        (7, "Late again", *last),
    ]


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
