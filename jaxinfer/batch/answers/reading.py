"""The jobs that only read each row: for its label, its embedding or its relevance to a query."""

from abc import abstractmethod
from typing import Any

from jaxinfer.batch.answers.base import Answers, Json, Work
from jaxinfer.batch.inputs import Item
from jaxinfer.batch.records import Record
from jaxinfer.batch.state import Done
from jaxinfer.engine.reading.labels import Classifier
from jaxinfer.engine.reading.vectors import Embedder, Reranker


class _Reading(Answers):
    fields: tuple[str, ...]  # of the output, which are null in a row that has failed

    @abstractmethod
    def _task(self, record: Record) -> Any: ...

    @abstractmethod
    def _values(self, result: Any) -> tuple[Any, ...]:
        """One for each of `fields`."""

    def start(self, item: Item) -> Work:
        record = self.schema.record(item.row)
        name = (self.settings.sampling | record.sampling | self.settings.overrides).get("lora")
        task = self._task(record).with_adapter(self.prompts.adapter(name))
        return Work(item, task, lambda: self._spelled(task.prompt))

    def finished(self, work: Work) -> tuple[Done, bytes]:
        if work.task.error:
            return self.failed(work.item, work.task.error)
        values, tokens = dict(zip(self.fields, self._values(work.task.result), strict=True)), len(work.task.prompt)
        return self._saved(work.item, self._row(work.item, values | {"error": None}, tokens), "ok", tokens)

    def _error_row(self, item: Item, error: str) -> Json:
        return self._row(item, dict.fromkeys(self.fields) | {"error": error, "line": item.row.line}, 0)

    def _row(self, item: Item, values: Json, tokens: int) -> Json:
        row = {"id": item.id, **values, "prompt_tokens": tokens}
        return self._with_extras(item, row, {*row, "line"})


class Labelling(_Reading):
    fields = ("label", "probabilities")

    def _task(self, record: Record) -> Any:
        if (messages := self._messages(record)) is not None:
            arguments = self._template_args | record.template_args
            return Classifier(self.prompts, self.settings.labels, arguments).task(messages)
        prompt = record.prompt
        # Text lets a label merge with the prompt's last token, so ids are only for data that spells a control token.
        if record.pieces and (ids := self._raw_ids(record.pieces)) != self.prompts.token_ids(prompt):
            prompt = ids
        return Classifier(self.prompts, self.settings.labels).task(prompt)

    def _values(self, result: Any) -> tuple[Any, ...]:
        return result.label, result.probabilities


class Embedding(_Reading):
    fields = ("embedding",)

    def _prepare(self) -> None:
        settings = self.settings
        self._embedder = Embedder(self.prompts, settings.pooling, settings.dimensions, settings.instruction)
        self.pooling = f"{self._embedder.pooling}, with the end token {self._embedder.retrieval.end_id}"
        self.uses_prefix_cache = self._embedder.pooling != "mean"

    def _task(self, record: Record) -> Any:
        return self._embedder.task(record.prompt)

    def _values(self, result: Any) -> tuple[Any, ...]:
        return ([float(str(number)) for number in result],)  # the fewest digits that give each float32 back


class Reranking(_Reading):
    fields = ("score",)

    def _prepare(self) -> None:
        self._reranker = Reranker(self.prompts, self.settings.instruction)

    def _task(self, record: Record) -> Any:
        return self._reranker.task(record.query, record.prompt)

    def _values(self, result: Any) -> tuple[Any, ...]:
        return (result,)
