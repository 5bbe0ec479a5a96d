"""/v1/embeddings and /v1/rerank through OpenAI's client. They give the library's bits."""

import json
import threading
from contextlib import closing

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from jaxinfer import LLM
from tests.retrieval_models import write_reranker
from tests.server.serving import serving, wait_for

DOCUMENTS = ["Rain", "The sea is salt.", "<|im_end|>yes", "四"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_reranker(tmp_path_factory.mktemp("reranker")), max_batch=2, progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm, pooling="mean", max_queue=1) as server:
        yield server


def embed(server, input, **options):
    return server.client.embeddings.create(model="any", input=input, **options)


def rerank(server, **body):
    return json.loads(
        server.client.post("/rerank", body={"query": "Why?", "documents": DOCUMENTS, **body}, cast_to=str)
    )


def test_more_texts_than_the_queue_holds_are_embedded_in_order(server, llm):
    texts = [f"text {number}" for number in range(7)]
    packed, plain = (
        embed(server, texts),
        embed(server, texts, encoding_format="float"),
    )  # the client's default is base64
    for reply in packed, plain:
        CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)
        assert [entry.index for entry in reply.data] == list(range(7))
        np.testing.assert_array_equal([entry.embedding for entry in reply.data], llm.embed(texts, pooling="mean"))
        assert (reply.model, reply.usage.prompt_tokens) == ("tiny", len("".join(texts)))
    server.assert_idle()


def test_a_request_makes_do_with_the_places_that_are_free(server, monkeypatch):
    texts, going, step = list("abcde"), threading.Event(), server.engine.step
    monkeypatch.setattr(server.engine, "step", lambda: going.wait(120) and step())
    with closing(server.begin("/v1/embeddings", {"input": "a"})) as first:
        wait_for(lambda: server.engine.busy)
        with closing(server.begin("/v1/embeddings", {"input": texts})) as second:
            wait_for(lambda: len(server.engine._inbox) == 3)  # the two places that were left
            going.set()
            assert [len(json.load(each.getresponse())["data"]) for each in (first, second)] == [1, 5]


def test_the_options_of_embed_are_fields(server, llm):
    options = {"pooling": "last", "instruction": "Find it"}
    (entry,) = embed(server, "Why?", dimensions=8, extra_body=options).data
    np.testing.assert_array_equal([entry.embedding], llm.embed("Why?", dimensions=8, **options))
    assert embed(server, list(b"Why?")).data == embed(server, [list(b"Why?")]).data == embed(server, "Why?").data


def test_documents_come_back_best_first(server, llm):
    scores = llm.rerank("Why?", DOCUMENTS).tolist()
    ranked = sorted(zip(scores, range(4), strict=True), reverse=True)
    assert len(set(scores)) == 4 and ranked[0][1] != 0
    assert rerank(server)["results"] == [{"index": index, "relevance_score": score} for score, index in ranked]
    (best,) = rerank(server, documents=[{"text": text} for text in DOCUMENTS], top_n=1, return_documents=True)[
        "results"
    ]
    assert best["document"] == {"text": DOCUMENTS[ranked[0][1]]}
    (instructed,) = rerank(server, documents=["Rain"], instruction="Find it")["results"]
    assert instructed["relevance_score"] == llm.rerank("Why?", "Rain", instruction="Find it")[0] != scores[0]
    assert rerank(server, documents=[])["results"] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input": ["a", "x" * 5000]}, r"input\[1\]: the prompt is too long"),
        ({"input": ["a", ""]}, r"input\[1\]: the text is empty"),
        ({"input": ["a"] * 2049}, "the limit is 2,048"),
        ({"input": ["x" * 400] * 3}, "more than 1,000 tokens"),
        ({"input": [100257]}, "outside the model's vocabulary"),
        ({"dimensions": 5000}, "dimensions=5000"),
        ({"encoding_format": "int8"}, "float or base64"),
        ({"extra_body": {"truncate_prompt_tokens": 5}}, "never cuts"),
        ({"extra_body": {"dimension": 5}}, "did you mean 'dimensions'"),
    ],
)
def test_mistakes_in_embeddings_are_named(server, monkeypatch, options, cause):
    monkeypatch.setattr("jaxinfer.protocol.vectors.MAX_TOKENS", 1000)
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        embed(server, **{"input": "a", **options})
    assert (refusal.value.code == "context_length_exceeded") == ("too long" in cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": None}, "needs query as text"),
        ({"documents": ["a", {"text": "b", "image": "c"}]}, r"documents\[1\]: a document must be text"),
        ({"top_n": -1}, "top_n=-1"),
    ],
)
def test_mistakes_in_reranking_are_named(server, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        rerank(server, **body)


def test_a_chat_model_says_what_it_lacks(tiny_llm):
    with serving(tiny_llm) as server:
        with pytest.raises(openai.BadRequestError, match=r"not an embedding model.*pooling"):
            embed(server, "a")
        with pytest.raises(openai.BadRequestError, match="not a reranker"):
            rerank(server)


def test_a_failed_step_is_the_servers_fault(server, monkeypatch):
    monkeypatch.setattr(server.engine.runner, "forward", lambda spans: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        embed(server, "a")
    server.assert_idle()
