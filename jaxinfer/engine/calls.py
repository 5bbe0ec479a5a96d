"""One call of `LLM` with many items: its arguments as lists, and its tasks' outcomes in order."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from numbers import Number
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from jaxinfer.engine.background import Worker
from jaxinfer.engine.core import BaseEngine
from jaxinfer.engine.reading.vectors import Embedding, Reranking
from jaxinfer.engine.requests import Request, is_conversation, refuse_table
from jaxinfer.errors import InputError, JaxinferError, JaxinferWarning, ModelError
from jaxinfer.process import hearing_ctrl_c
from jaxinfer.results import Choice, Chunk, Result
from jaxinfer.sampling_params import SamplingParams

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _MayFail(Protocol):
    @property
    def error(self) -> str | None: ...


Outcome = TypeVar("Outcome", bound=_MayFail)


class Call(Generic[Outcome]):
    """Tasks are built as the queue has room, so only their `result`s pile up. An item that cannot run fails alone."""

    def __init__(self, count: int, build: Callable[[int], Any], failed: Callable[[int, str], Outcome]) -> None:
        self._count, self._build, self._failed = count, build, failed
        self._outcomes: dict[int, Outcome] = {}
        self._indices: dict[Any, int] = {}

    def run(self, engine: BaseEngine, progress: bool | None) -> list[Outcome]:
        engine.check_open()
        with hearing_ctrl_c(), _bar(self._count, progress) as bar, closing(engine.run(self._tasks())) as ended:
            for task in ended:
                self._outcomes[self._indices.pop(task)] = task.result
                bar.update(len(self._outcomes) - bar.n)
        return self._in_order()

    async def run_in_background(self, worker: Worker) -> list[Outcome]:
        worker.engine.check_open()
        async with aclosing(worker.run(self._tasks())) as ended:
            async for task in ended:
                self._outcomes[self._indices.pop(task)] = task.result
        return self._in_order()

    def _tasks(self) -> Iterator[Any]:
        for index in range(self._count):
            try:
                task = self._build(index)
            except JaxinferError as error:
                self._outcomes[index] = self._failed(index, str(error))
            else:
                self._indices[task] = index
                yield task

    def _in_order(self) -> list[Outcome]:
        count, outcomes = self._count, [self._outcomes[index] for index in range(self._count)]
        if errors := [(index, outcome.error) for index, outcome in enumerate(outcomes) if outcome.error]:
            which = f"{len(errors)} of {count} prompts failed, first at index {errors[0][0]}" if count > 1 else "Failed"
            _warn_caller(f"{which}: {errors[0][1]}")
        return outcomes


def generating(each: list[SamplingParams], request: Callable[[int], Request]) -> Call[Result]:
    def failed(index: int, error: str) -> Result:
        return Result([], [Choice() for _ in range(each[index].n)], error, each[index].seed)

    return Call(len(each), request, failed)


@hearing_ctrl_c()
def fill(
    results: np.ndarray,
    name: str,
    ids: Callable[[int], list[int]],
    task_for: Callable[[list[int]], Embedding | Reranking],
    engine: BaseEngine,
    progress: bool | None,
) -> np.ndarray:
    """An array has no place for an item's error, so all the items, called `name`, are checked before any runs."""
    engine.check_open()
    encoded, indices = [], {}
    for index in range(len(results)):
        try:
            encoded.append(np.array(ids(index), np.int32))
        except JaxinferError as error:
            raise type(error)(f"{name}[{index}]: {error}") from None

    def tasks() -> Iterator[Embedding | Reranking]:
        for index, tokens in enumerate(encoded):
            indices[task := task_for(tokens.tolist())] = index
            yield task

    with _bar(len(results), progress) as bar, closing(engine.run(tasks())) as ended:
        for task in ended:
            if task.error:
                raise ModelError(f"{name}[{indices[task]}]: {task.error}")
            results[indices.pop(task)] = task.result
            bar.update()
    return results


def chunks(engine: BaseEngine, request: Request) -> Generator[Chunk, None, None]:
    try:
        engine.add(request)
        while not request.done or request.chunks:
            with hearing_ctrl_c():
                engine.wait(lambda: request.chunks or request.done)
            if request.chunks:
                yield request.chunks.popleft()
    finally:
        engine.cancel(request)
    if request.error:
        _warn_caller(f"Failed: {request.error}")


async def chunks_in_background(worker: Worker, request: Request) -> AsyncGenerator[Chunk, None]:
    async with aclosing(worker.stream(request)) as stream:
        async for chunk in stream:
            yield chunk
    if request.error:
        _warn_caller(f"Failed: {request.error}")


def listed(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Mapping):
        return [given]
    refuse_table(given)
    if isinstance(given, bytes | set | frozenset) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise InputError(f"{name} must be a list, not {given!r:.60}")
    return given.tolist() if hasattr(given, "tolist") else list(given)


def listed_prompts(given: Any, name: str, conversations: bool = False) -> list[Any]:
    """One list of token ids is one prompt, and so is one list of messages if `conversations` are allowed."""
    items = listed(given, name)
    # A table's column may start with a missing text, which is NaN.
    is_ids = bool(items) and isinstance(items[0], Number) and not any(isinstance(item, str) for item in items)
    return [items] if is_ids or (conversations and is_conversation(items)) else items


def params_for(params: Any, count: int, tool_choice: Any = None) -> list[SamplingParams]:
    one = not isinstance(params, list | tuple)
    each = [SamplingParams() if item is None else item for item in ([params] if one else params)]
    if not all(isinstance(item, SamplingParams) for item in each):
        raise InputError(f"params must be a SamplingParams, or a list with one per prompt, not {params!r:.80}")
    if not one and len(each) != count:
        raise InputError(f"there are {count} prompts and {len(each)} SamplingParams; give one, or one per prompt")
    if tool_choice is not None:
        each = [dataclasses.replace(item, tool_choice=tool_choice) for item in each]
    return each * count if one else each


def _bar(count: int, progress: bool | None) -> tqdm:
    shown = progress if count > 1 else False
    return tqdm(total=count, unit="prompt", disable=None if shown is None else not shown, leave=False)


def _warn_caller(message: str) -> None:
    """The warning names the first line outside jaxinfer."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, JaxinferWarning, stacklevel=level)
