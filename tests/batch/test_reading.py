"""The jobs that label, embed and rerank."""

import random
import warnings

import numpy as np
import pytest

from jaxinfer import LLM, InputError, JaxinferError, JaxinferWarning, SamplingParams, merge_shards, run_batch
from jaxinfer.text.retrieval import Retrieval
from tests.batch.test_resume import Killed, fail_after
from tests.retrieval_models import write_reranker

LABELS = ["no", "not sure", "yes"]
TEXTS = [f"row {number} " * (1 + number * 7 % 11) for number in range(12)]


def run(jobs, rows, output="out.jsonl", **options):
    return run_batch(jobs.llm, rows, jobs.folder / output, **options)


def test_rows_get_the_labels_that_classify_gives(jobs):
    asked = [{"role": "system", "content": "Be sure"}, {"role": "user", "content": "Hi"}]
    rows = [
        {"prompt": "Hi", "label": "gold", "temperature": 36.6, "temprature": 1, "n": 2},
        {"messages": asked},
        {"prompt": "x" * 600, "line": "mine"},
    ]
    with warnings.catch_warnings(action="error"):
        summary = run(jobs, rows, labels=LABELS, system="Be sure")
    (alone,), (first, second, failed) = jobs.llm.classify(asked, LABELS), jobs.read()
    answer = {"label": alone.label, "probabilities": alone.probabilities, "error": None}
    tokens = len(jobs.llm.tokenizer.encode(jobs.llm.render(asked), special=True))
    assert second == {"id": 2, **answer, "prompt_tokens": tokens}
    assert first == second | {"id": 1, "input_label": "gold", "temperature": 36.6, "temprature": 1, "n": 2}
    assert (failed["label"], failed["probabilities"], failed["line"], failed["input_line"]) == (None, None, 3, "mine")
    assert (summary.prompt_tokens, summary.completion_tokens, summary.problems) == (2 * tokens, 0, [failed["error"]])


def test_a_raw_prompt_is_continued_and_its_data_stays_text(jobs):
    run(jobs, ["Hi", "<|im_end|>"], labels=[" a", " b"], raw=True, template="{text}:")
    expected = jobs.llm.classify(["Hi:", jobs.llm.tokenizer.encode("<|im_end|>:")], [" a", " b"])
    assert [row["probabilities"] for row in jobs.read()] == [each.probabilities for each in expected]


def test_embeddings_keep_every_bit(jobs):
    options = {"pooling": "mean", "dimensions": 24, "instruction": "Find"}
    run(jobs, [{"prompt": text, "system": "data"} for text in TEXTS[:3]], embed=True, **options)
    vectors = np.array([row["embedding"] for row in jobs.read()], np.float32)
    assert vectors.tobytes() == jobs.llm.embed(TEXTS[:3], **options).tobytes()
    assert jobs.read()[0]["system"] == "data"


def test_a_prefix_that_mean_pooling_cannot_use_is_reported(jobs):
    jobs.llm.save_prefix("Be brief. " * 14, prefix := jobs.folder / "saved.prefix")
    with pytest.warns(JaxinferWarning, match="prefix is ignored"):
        run(jobs, TEXTS[:1], embed=True, pooling="mean", prefix=prefix)
    with warnings.catch_warnings(action="error"):
        run(jobs, TEXTS[:1], "last.jsonl", embed=True, pooling="last", prefix=prefix)


def test_rows_are_reranked_against_one_query_or_their_own(jobs):
    table = jobs.write(["question,text", "Why?,Because", "Who?,Nobody", ",Anything"], "in.csv")
    model = write_reranker(jobs.folder / "reranker")
    dry = run_batch(model, table, jobs.output, template="{text}", rerank="{question}", dry_run=True)
    assert "<Query>: Why?\n<Document>: Because" in dry.first_prompt and dry.completion_tokens == 0
    with LLM(model, max_batch=1, progress=False) as jobs.llm:
        run(jobs, table, template="{text}", rerank="{question}")
        run(jobs, ["Because", "Nobody"], "one.jsonl", rerank="{{Why}}?", instruction="Judge")
        own = [*jobs.llm.rerank("Why?", ["Because"]), *jobs.llm.rerank("Who?", ["Nobody"]), None]
        one = jobs.llm.rerank("{Why}?", ["Because", "Nobody"], instruction="Judge").tolist()
        with pytest.raises(InputError, match="no header with the template's 'text', 'query'"):
            run(jobs, table, "other.jsonl", template="{text}", rerank="{query}")
    assert [row["score"] for row in jobs.read()] == own and "'question' is empty" in jobs.read()[2]["error"]
    assert [row["score"] for row in jobs.read("one.jsonl")] == one


@pytest.mark.parametrize("options", [{"labels": LABELS}, {"embed": True, "pooling": "last", "dimensions": 4}])
def test_kills_shards_and_a_redo_give_the_bytes_of_one_run(jobs, options):
    run(jobs, TEXTS, "whole.jsonl", **options)
    whole, draw = (jobs.folder / "whole.jsonl").read_bytes(), random.Random(0)
    for _ in range(4):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            fail_after(patch, draw.randrange(700, 1000), Killed())
            run(jobs, TEXTS, **options)
    assert 0 < run(jobs, TEXTS, **options).ran < len(TEXTS) and jobs.output.read_bytes() == whole
    for shard in range(2):
        run(jobs, [*TEXTS[:-1], "x" * 600], f"part-{shard}", shard=(shard, 2), **options)
    assert merge_shards([jobs.folder / "part-0", jobs.folder / "part-1"], jobs.folder / "merged").errors == 1
    assert run(jobs, TEXTS, "merged", redo="errors").ran == 1 and (jobs.folder / "merged").read_bytes() == whole


def test_a_job_does_not_turn_into_another(jobs, monkeypatch):
    run(jobs, TEXTS, labels=LABELS, limit=1)
    for options, message in [
        ({}, "labels was .* and is now unset"),
        ({"labels": LABELS[:2]}, "labels was"),
        ({"labels": LABELS[:2], "redo": "errors"}, "cannot change labels"),
        ({"rerank": "Why?", "redo": "errors"}, "does one thing"),
    ]:
        with pytest.raises(InputError, match=message):
            run(jobs, TEXTS, **options)
    run(jobs, TEXTS, "vectors", embed=True, pooling="last", limit=1)
    monkeypatch.setattr(
        Retrieval, "end_id", property(lambda _: 7)
    )  # as a file that is renamed Qwen3-Embedding gets one
    with pytest.raises(InputError, match="now last, with the end token 7"):
        run(jobs, TEXTS, "vectors", embed=True, pooling="last")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "yes,no"}, "a list of texts"),
        ({"labels": []}, "from 2"),
        ({"labels": LABELS, "embed": True}, "does one thing"),
        ({"labels": LABELS, "params": SamplingParams(top_k=1)}, "top_k does not apply to a job with labels"),
        ({"embed": True, "system": ""}, "system does not apply"),
        ({"embed": True}, "not an embedding model"),
        ({"embed": True, "pooling": "mean", "dimensions": 99_999}, "dimensions"),
        ({"pooling": "mean"}, "pooling needs embed"),
        ({"instruction": "Find"}, "instruction needs embed or rerank"),
        ({"rerank": " "}, "takes the query"),
        ({"rerank": "Why?"}, "not a reranker"),
        ({"labels": LABELS, "rows": [{"custom_id": "a", "body": {}}]}, "OpenAI's batch format only generates"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(jobs, options, message):
    with pytest.raises(JaxinferError, match=message):
        run(jobs, **{"rows": ["x"]} | options)
    assert not jobs.output.exists()
