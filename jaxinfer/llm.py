"""Load a model once, then generate, chat, stream and score."""

import dataclasses
import math
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Number
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.engine import prefix_file, startup
from jaxinfer.engine.core import BaseEngine
from jaxinfer.engine.drafts.planning import speculation_mode
from jaxinfer.engine.parallel import Replicas
from jaxinfer.engine.requests import OPENING_TOKENS, Prompts, Reading, Request, Task, is_conversation, refuse_table
from jaxinfer.errors import InputError, JaxinferError, JaxinferWarning, ModelError, warn_once
from jaxinfer.loaders.open import describe
from jaxinfer.loaders.shares import check_count
from jaxinfer.planner.budget import claim_device_memory
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.planning import Options
from jaxinfer.process import hearing_ctrl_c, refuse_if_forked
from jaxinfer.results import Choice, Chunk, Result, Score
from jaxinfer.runtime.devices import Devices, choose_devices, count_devices
from jaxinfer.sampling_params import SamplingParams, narrow_tools
from jaxinfer.sources.fingerprint import FileWatch, fingerprint
from jaxinfer.sources.sampling_defaults import sampling_defaults
from jaxinfer.text.chat.template import ChatTemplate, continuing
from jaxinfer.text.tokenizer import NO_TOKENIZER, Tokenizer

PathLike = str | os.PathLike[str]
Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | None] | None
T = TypeVar("T", bound=Task)


class LLM:
    """A loaded model with its cache and scheduler. docs/reference/llm.md describes every option.

    Calls from several threads share one batch. `engine` serves jaxinfer's own commands and may change.
    """

    @hearing_ctrl_c()
    def __init__(
        self,
        model: PathLike,
        *,
        quantize: str | None = None,
        tokenizer: PathLike | None = None,
        chat_template: PathLike | None = None,
        revision: str | None = None,
        context: int | None = None,
        kv_cache: str = "auto",
        memory: int | str | None = None,
        kv_placement: str = "auto",
        device_layers: int | None = None,
        expert_placement: str = "auto",
        max_batch: int | None = None,
        prefix_cache: bool = True,
        speculate: bool | PathLike | None = "auto",
        backend: str = "auto",
        devices: Devices = None,
        replicas: int | None = None,
        threads: int | None = None,
        progress: bool | None = None,
    ) -> None:
        refuse_if_forked()
        for name, flag in (("prefix_cache", prefix_cache), ("progress", progress or False)):
            if flag not in (True, False):
                raise InputError(f"{name}={flag!r:.40} must be True or False")
        mode = speculation_mode(speculate)
        shares, copies = count_devices(devices, replicas)
        description = describe(model, quantize=quantize, revision=revision)
        files = FileWatch(description.source)
        check_count(description.config, shares)
        claim_device_memory(memory, shares, copies)
        options = Options(context, kv_cache, memory, kv_placement, device_layers, max_batch, expert_placement)
        chosen = choose_backend(backend, threads)
        groups = choose_devices(devices, replicas, chosen.platform)
        target, draft = startup.plan_models(description, quantize, chosen, options, speculate, groups, progress)
        self.plan: Plan = target.plan
        self.tokenizer = Tokenizer.load(description.source if tokenizer is None else tokenizer)
        if not self.tokenizer.vocab_size:
            warn_once(NO_TOKENIZER.format(self.tokenizer.name))
        template = ChatTemplate(self.tokenizer, chat_template)
        defaults = sampling_defaults(description.source)
        prompts = Prompts(template, description.config.vocab_size, self.plan.max_context, defaults)
        if progress is not False:
            print(f"{description.source.name} on {chosen}: {self.plan}", file=sys.stderr)
        startup.prepare_in_background(self.tokenizer)
        self._target, self._progress = target, progress
        self._engines = startup.start_engines(target, draft, mode, prompts, bool(prefix_cache), progress)
        self._fingerprint = fingerprint(description.source)  # now, since the files may be replaced later
        self._draft_fingerprint = fingerprint(target.draft.source) if target.draft else ""
        files.check()
        self.engine: BaseEngine = self._engines[0] if len(groups) == 1 else Replicas(self._engines)

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Result]:
        """Continues one prompt or many, each text or token ids, and returns their results in order.

        `params` is one `SamplingParams`, or one per prompt. A prompt that cannot run gets an `error` and a warning.
        """
        items = _listed(prompts, "prompts")
        items = [items] if items and isinstance(items[0], Number) else items
        each = _params_for(params, len(items))
        return self._results(each, lambda index: self.engine.prompts.completion(items[index], each[index]))

    def chat(
        self,
        conversations: Messages | Iterable[Messages],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Result]:
        """Answers one list of OpenAI-style messages, or many. `tool_choice` overrides the one in `params`."""
        items = _listed(conversations, "conversations")
        if items and all(isinstance(item, str) for item in items):
            raise InputError("chat takes messages such as [{'role': 'user', 'content': 'Hello'}]; generate takes text")
        items = [items] if is_conversation(items) else items
        tools, tool_choice = narrow_tools(tools, tool_choice)
        template_args = continuing(template_args, continue_final_message)
        each, prompts = _params_for(params, len(items), tool_choice), self.engine.prompts
        if not prompts.template.available:
            prompts.render([], None, None)  # raises with the remedy, once for the whole call
        return self._results(each, lambda index: prompts.chat(items[index], each[index], tools, template_args))

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Generator[Chunk, None, None]:
        """One prompt's or conversation's answer, a token at a time. Closing the iterator cancels the request.

        The last chunk has the whole `result`. A prompt that cannot run raises here.
        """
        self.engine.check_open()
        tools, tool_choice = narrow_tools(tools, tool_choice)
        template_args = continuing(template_args, continue_final_message)
        (settings,), prompts = _params_for(params, 1, tool_choice), self.engine.prompts
        if is_conversation(prompt_or_messages):
            return self._chunks(prompts.chat(prompt_or_messages, settings, tools, template_args, stream=True))
        if tools or template_args:
            raise InputError(
                "tools, template_args and continue_final_message apply to chat messages, and this prompt is text or ids"
            )
        return self._chunks(prompts.completion(prompt_or_messages, settings, stream=True))

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> list[Score]:
        """How likely each continuation is after its context. Both are text or token ids."""
        items = _listed(pairs, "pairs")
        items = [items] if len(items) == 2 and all(isinstance(item, str) for item in items) else items

        def reading(index: int) -> Reading:
            if not isinstance(items[index], list | tuple) or len(items[index]) != 2:
                raise InputError(f"score takes (context, continuation) pairs, not {items[index]!r:.80}")
            return self.engine.prompts.scoring(*items[index])

        def score(task: Reading) -> Score:
            if task.error:
                return failed(0, task.error)
            each, tokens = [entry.logprob for entry in task.scores], [entry.token for entry in task.scores]
            return Score(math.fsum(each), each, all(entry.token in entry.top for entry in task.scores), tokens)

        def failed(index: int, error: str) -> Score:
            return Score(math.nan, [], False, [], error)

        return self._run_all(len(items), reading, score, failed)

    @hearing_ctrl_c()
    def logits(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Float32 [tokens, vocabulary]: row i predicts the token after the i-th, exactly as in `generate`."""
        if isinstance(token_ids, str) or not (listed := _listed(token_ids, "token_ids")):
            raise InputError("logits takes one or more token ids; `llm.tokenizer.encode` makes them from text")
        ids = self.engine.prompts.token_ids(listed)
        self.engine.prompts.check_length(len(ids))
        (task,) = self.engine.run([Reading(ids, range(len(ids)), logits=True)])
        if task.error:
            raise ModelError(task.error)
        return np.stack(task.logits or [])

    @hearing_ctrl_c()
    def save_prefix(self, text: Prompt | Messages, path: PathLike) -> int:
        """Computes the cache for the start of future prompts and writes it to a file. Returns the tokens kept."""
        prompts = self.engine.prompts
        ids = prompts.render(text, None, None).ids if is_conversation(text) else prompts.token_ids(text)
        prompts.check_length(len(ids))
        if self.plan.state_bytes:  # such state serves only a prompt that has all its tokens, and the last may change
            ids = ids[: -OPENING_TOKENS if is_conversation(text) else -1 if isinstance(text, str) else None]
        return prefix_file.save_prefix(self._engines[0], ids, self._identity, _path(path))

    def load_prefix(self, path: PathLike) -> int:
        """Puts a saved prefix into the prefix cache, where prompts that start with it find it. Returns its tokens."""
        if not self._engines[0].prefix_cache:
            raise InputError("load_prefix needs the prefix cache, and this LLM has prefix_cache=False")
        return min(prefix_file.load_prefix(engine, self._identity, _path(path)) for engine in self._engines)

    def close(self) -> None:
        """Returns the memory of the weights and the cache. Unfinished streams end with an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._target.description.source.name!r}: {'closed' if self.engine.closed else self.plan})"

    @property
    def _identity(self) -> dict[str, str]:
        """What a saved prefix depends on."""
        target = self._target
        recipe = f" as {target.quantize.strip().lower()}" if target.quantize else ""
        model = self._fingerprint + recipe
        backend = target.backend.name + (f" x{self.plan.devices}" if self.plan.devices > 1 else "")
        return {"model": model, "kv_cache": self.plan.kv_cache, "backend": backend, "draft": self._draft_fingerprint}

    def _results(self, each: list[SamplingParams], request: Callable[[int], Request]) -> list[Result]:
        def failed(index: int, error: str) -> Result:
            return Result([], [Choice() for _ in range(each[index].n)], error, each[index].seed)

        return self._run_all(len(each), request, lambda done: done.result, failed)

    def _run_all(
        self, count: int, build: Callable[[int], T], finish: Callable[[T], Any], failed: Callable[[int, str], Any]
    ) -> list[Any]:
        """Tasks are built as the queue has room, so only their outcomes pile up."""
        self.engine.check_open()
        outcomes: list[Any] = [None] * count
        indices: dict[T, int] = {}
        shown = self._progress if count > 1 else False

        def tasks() -> Iterator[T]:
            for index in range(count):
                try:
                    task = build(index)
                except JaxinferError as error:
                    outcomes[index] = failed(index, str(error))
                    bar.update()
                else:
                    indices[task] = index
                    yield task

        with (
            hearing_ctrl_c(),
            tqdm(total=count, unit="prompt", disable=None if shown is None else not shown, leave=False) as bar,
            closing(self.engine.run(tasks())) as ended,
        ):
            for task in ended:
                outcomes[indices.pop(task)] = finish(task)
                bar.update()
        if errors := [(index, outcome.error) for index, outcome in enumerate(outcomes) if outcome.error]:
            which = f"{len(errors)} of {count} prompts failed, first at index {errors[0][0]}" if count > 1 else "Failed"
            warnings.warn(f"{which}: {errors[0][1]}", JaxinferWarning, stacklevel=4)
        return outcomes

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        try:
            self.engine.add(request)
            while not request.done or request.chunks:
                with hearing_ctrl_c():
                    self.engine.wait(lambda: request.chunks or request.done)
                if request.chunks:
                    yield request.chunks.popleft()
        finally:
            self.engine.cancel(request)
        if request.error:
            warnings.warn(f"Failed: {request.error}", JaxinferWarning, stacklevel=2)


def _listed(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Mapping):
        return [given]
    refuse_table(given)
    if isinstance(given, bytes | set | frozenset) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise InputError(f"{name} must be a list, not {given!r:.60}")
    return given.tolist() if hasattr(given, "tolist") else list(given)


def _params_for(params: Any, count: int, tool_choice: Any = None) -> list[SamplingParams]:
    one = not isinstance(params, list | tuple)
    each = [SamplingParams() if item is None else item for item in ([params] if one else params)]
    if not all(isinstance(item, SamplingParams) for item in each):
        raise InputError(f"params must be a SamplingParams, or a list with one per prompt, not {params!r:.80}")
    if not one and len(each) != count:
        raise InputError(f"there are {count} prompts and {len(each)} SamplingParams; give one, or one per prompt")
    if tool_choice is not None:
        each = [dataclasses.replace(item, tool_choice=tool_choice) for item in each]
    return each * count if one else each


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be text or a Path, not {path!r:.60}")
    return Path(os.path.expanduser(path))
