"""OpenAI's embeddings, and reranking in the form that Cohere, Jina, vLLM and llama.cpp share."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from jaxinfer.engine.reading.vectors import Embedder, Embedding, Reranker, Reranking
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import InputError, JaxinferError, UnsupportedError, whole_number
from jaxinfer.protocol.fields import Json, required, stated, typed, unknown_fields

MAX_TEXTS = 2048  # OpenAI's limit
MAX_TOKENS = 1 << 21  # of all texts together; a query counts once for each document
_CUTTING = ("truncate", "truncation", "truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc")
_SHARED = {"model", "user", "instruction", *_CUTTING}


class TextsCall(ABC):
    """A request with many texts. Making it checks and encodes them all, so none runs unless every one can."""

    ids: list[list[int]]
    ignored: list[str]  # fields that are not known, for the caller to report

    @abstractmethod
    def task(self, ids: list[int]) -> Embedding | Reranking: ...

    @abstractmethod
    def reply(self, results: list[Any], model: str) -> Json:
        """From each task's `result`, in order."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    def _head(self, model: str) -> Json:
        return {
            "object": "list",
            "model": model,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), self.tokens),
        }


class EmbeddingsCall(TextsCall):
    def __init__(self, body: Json, prompts: Prompts, pooling: str | None) -> None:
        """`pooling` is the server's default."""
        body = stated(body)
        self.ignored = _other_fields(body, {"input", "encoding_format", "dimensions", "pooling"})
        if not isinstance(given := body.get("input"), str | list) or given == []:
            raise InputError("input is required: text, a list of token ids, or a list of either")
        self._format = typed(body, "encoding_format", str, "float")
        if self._format not in ("float", "base64"):
            raise InputError(f"encoding_format must be float or base64, not {self._format!r:.40}")
        self._embedder = Embedder(
            prompts, body.get("pooling", pooling), body.get("dimensions"), body.get("instruction")
        )
        texts = given if isinstance(given, list) and isinstance(given[0], str | list) else [given]
        self.ids = _encoded(texts, "input", self._embedder.ids)

    def task(self, ids: list[int]) -> Embedding:
        return self._embedder.task_for(ids)

    def reply(self, results: list[Any], model: str) -> Json:
        def encoded(vector: Any) -> Any:
            if self._format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return vector.tolist()

        data = [{"object": "embedding", "index": at, "embedding": encoded(each)} for at, each in enumerate(results)]
        return self._head(model) | {"data": data}


class RerankCall(TextsCall):
    def __init__(self, body: Json, prompts: Prompts) -> None:
        body = stated(body)
        self.ignored = _other_fields(body, {"query", "documents", "top_n", "return_documents"})
        query, documents = required(body, "query", str, "the request"), required(body, "documents", list, "the request")
        self._documents = [each["text"] if _is_text_object(each) else each for each in documents]
        self._kept = whole_number("top_n", body.get("top_n", 0), least=0) or None  # vLLM's clients send 0 for all
        self._with_documents = typed(body, "return_documents", bool, False)
        self._reranker = Reranker(prompts, body.get("instruction"))
        self._reranker.ids(query, "")  # a fault of the query's is no document's
        self.ids = _encoded(self._documents, "documents", lambda document: self._reranker.ids(query, document))

    def task(self, ids: list[int]) -> Reranking:
        return self._reranker.task_for(ids)

    def reply(self, results: list[Any], model: str) -> Json:
        def entry(index: int) -> Json:
            document = {"document": {"text": self._documents[index]}} if self._with_documents else {}
            return {"index": index, "relevance_score": results[index], **document}

        best_first = sorted(range(len(results)), key=lambda index: -results[index])
        return self._head(model) | {"results": list(map(entry, best_first[: self._kept]))}


def _is_text_object(document: Any) -> bool:
    return isinstance(document, dict) and document.keys() == {"text"}


def _other_fields(body: Json, own_fields: set[str]) -> list[str]:
    if cutting := [name for name in _CUTTING if body.get(name)]:
        raise UnsupportedError(f"{cutting[0]} is not supported; jaxinfer never cuts a text, so shorten or split it")
    return unknown_fields(body, _SHARED | own_fields)


def _encoded(texts: list[Any], name: str, encode: Callable[[Any], list[int]]) -> list[list[int]]:
    if len(texts) > MAX_TEXTS:
        raise InputError(f"{name} has {len(texts):,} texts, and the limit is {MAX_TEXTS:,}; send several requests")
    encoded, tokens = [], 0
    for index, text in enumerate(texts):
        try:
            encoded.append(encode(text))
        except JaxinferError as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
        if (tokens := tokens + len(encoded[-1])) > MAX_TOKENS:
            raise InputError(f"the request has more than {MAX_TOKENS:,} tokens; send several requests")
    return encoded
