"""Embedding and reranking, which read the final stream and never need the output matrix."""

import math
from typing import Any

import numpy as np

from jaxinfer.engine.requests import NOT_FINITE, Prompts, Reads, Task, integers
from jaxinfer.errors import InputError, UnsupportedError, whole_number
from jaxinfer.scheduling.sequences import Sequence
from jaxinfer.text.retrieval import Retrieval

POOLINGS = ("mean", "last")


class _Pooling(Task):
    """Adds up the stream from position `first` on, in float64 and token by token, so that chunking changes no bit."""

    reads = Reads.STATES

    def __init__(self, tokens: list[int], first: int) -> None:
        super().__init__(tokens, [Sequence(list(tokens), wanted=range(first, len(tokens)))])
        self.limit = len(tokens)
        self._total: Any = np.float64(0)

    def take(self, sequence: Sequence, read: list[np.ndarray]) -> None:
        for state in read:
            self._total = self._total + state.astype(np.float64)

    def computed(self, sequence: Sequence) -> None:
        if not np.isfinite(self._total).all():
            self.error = NOT_FINITE
        self.done = True


class Embedding(_Pooling):
    def __init__(self, tokens: list[int], pooling: str, dimensions: int) -> None:
        super().__init__(tokens, 0 if pooling == "mean" else len(tokens) - 1)
        self._dimensions = dimensions

    @property
    def result(self) -> np.ndarray:
        """Float32 [dimensions] of unit length, once it is done without an error."""
        leading = self._total[: self._dimensions]
        return (leading / (math.hypot(*leading.tolist()) or 1)).astype(np.float32)


class Reranking(_Pooling):
    def __init__(self, tokens: list[int], head: np.ndarray | None) -> None:
        super().__init__(tokens, len(tokens) - 1)
        self._head = head

    @property
    def result(self) -> float:
        """The probability of "yes" against "no", rounded to float32, once it is done without an error."""
        assert self._head is not None, "the weights were not read"
        yes, no = (math.fsum((row * self._total).tolist()) for row in self._head)
        return float(np.float32(np.exp(-np.logaddexp(0, no - yes))))


class Embedder:
    """Makes the tasks for one way to embed. Any thread may call it; a text that cannot run raises a JaxinferError."""

    def __init__(
        self,
        prompts: Prompts,
        pooling: str | None = None,
        dimensions: int | None = None,
        instruction: Any = None,
        lora: Any = None,
    ) -> None:
        self.prompts, self.retrieval, self.adapter = prompts, _retrieval(prompts), prompts.adapter(lora)
        self.pooling, self.instruction = self._chosen(pooling), _checked_instruction(instruction)
        width = self.retrieval.config.width
        self.dimensions = whole_number("dimensions", width if dimensions is None else dimensions, most=width)

    def task(self, text: Any) -> Embedding:
        """For text or token ids."""
        return self.task_for(self.ids(text))

    def ids(self, text: Any) -> list[int]:
        ids = self.retrieval.embedding_ids(text if isinstance(text, str) else integers(text), self.instruction)
        if not ids:
            raise InputError("the text is empty, so there is nothing to embed")
        self.prompts.check_length(len(ids))
        return self.prompts.check_ids(ids)

    def task_for(self, ids: list[int]) -> Embedding:
        return Embedding(ids, self.pooling, self.dimensions).with_adapter(self.adapter)

    def _chosen(self, pooling: Any) -> str:
        own, remedy = self.retrieval.pooling, "to embed with it all the same, set pooling to 'mean' or 'last'"
        if pooling is not None:
            if not isinstance(pooling, str) or pooling.strip().lower() not in POOLINGS:
                raise InputError(f"pooling={pooling!r:.40} must be 'mean' or 'last'")
            return pooling.strip().lower()
        if own.problem:
            raise UnsupportedError(f"{own.problem}; {remedy}")
        if own.mode is None or own.mode not in POOLINGS:
            raise InputError(f"{own.name} is {'a reranker' if own.mode else 'not an embedding model'}; {remedy}")
        return own.mode


class Reranker:
    """The same for pairs of a query and a document."""

    def __init__(self, prompts: Prompts, instruction: Any = None, lora: Any = None) -> None:
        self.prompts, self.retrieval, self.adapter = prompts, _retrieval(prompts), prompts.adapter(lora)
        self.instruction = _checked_instruction(instruction)
        self._template = self.retrieval.rerank_template(with_instruction=instruction is not None)

    def task(self, query: Any, document: Any) -> Reranking:
        return self.task_for(self.ids(query, document))

    def ids(self, query: Any, document: Any) -> list[int]:
        for name, text in ("query", query), ("document", document):
            if not isinstance(text, str):
                raise InputError(f"a {name} must be text, not {text!r:.60}")
        ids = self.retrieval.rerank_ids(self._template, query, document, self.instruction)
        self.prompts.check_length(len(ids))
        return self.prompts.check_ids(ids)

    def task_for(self, ids: list[int]) -> Reranking:
        return Reranking(ids, self.retrieval.head).with_adapter(self.adapter)


def _retrieval(prompts: Prompts) -> Retrieval:
    if prompts.retrieval is None:
        raise UnsupportedError("embedding and reranking need the model's files; give LLM its path or hub id")
    return prompts.retrieval


def _checked_instruction(instruction: Any) -> str | None:
    if instruction is not None and not (isinstance(instruction, str) and instruction.strip()):
        raise InputError(f"instruction must be text that describes the task, not {instruction!r:.60}")
    return instruction
