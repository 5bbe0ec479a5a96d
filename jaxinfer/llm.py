"""Load a model once, then generate, chat, stream, score, classify, embed and rerank."""

import os
import sys
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxinfer import vllm_names
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.engine import calls, prefix_file, startup
from jaxinfer.engine.background import Worker
from jaxinfer.engine.calls import Call, listed, listed_prompts, params_for
from jaxinfer.engine.core import BaseEngine
from jaxinfer.engine.drafts.planning import speculation_mode
from jaxinfer.engine.loaded import describe_loaded, fingerprint_loaded
from jaxinfer.engine.parallel import Replicas
from jaxinfer.engine.reading.labels import Classifier
from jaxinfer.engine.reading.scores import Logits, check_output_matrix, failed_score, scoring
from jaxinfer.engine.reading.vectors import Embedder, Reranker
from jaxinfer.engine.requests import OPENING_TOKENS, Prompts, Request, is_conversation
from jaxinfer.errors import InputError, ModelError, UnsupportedError, warn_once
from jaxinfer.loaders.open import describe
from jaxinfer.loaders.retrieval import read_retrieval
from jaxinfer.loaders.shares import check_count
from jaxinfer.lora.served import LoraOption, ServedAdapters
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.budget import claim_device_memory
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.planning import Options
from jaxinfer.process import hearing_ctrl_c, refuse_if_forked
from jaxinfer.results import Chunk, Classification, Result, Score
from jaxinfer.runtime.devices import Devices, choose_devices, count_devices, spans_processes
from jaxinfer.sampling_params import SamplingParams, narrow_tools
from jaxinfer.sources.fingerprint import FileWatch, fingerprint
from jaxinfer.sources.resolve import resolve
from jaxinfer.sources.sampling_defaults import sampling_defaults
from jaxinfer.text.chat.template import ChatTemplate, continuing
from jaxinfer.text.tokenizer import NO_TOKENIZER, Tokenizer

PathLike = str | os.PathLike[str]
Prompt = str | Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | None] | None


@vllm_names.on_llm
class LLM:
    """A loaded model with its cache and scheduler. docs/reference/llm.md describes every option.

    Calls from threads and asyncio tasks share one batch. `engine` serves jaxinfer's own commands and may change.
    """

    @vllm_names.in_llm
    @hearing_ctrl_c()
    def __init__(
        self,
        model: PathLike | Decoder,
        *,
        lora: LoraOption = None,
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
        options = Options(context, kv_cache, memory, kv_placement, device_layers, max_batch, expert_placement)
        loaded = model if isinstance(model, Decoder) else None
        if isinstance(model, Decoder):
            settled = {"quantize": quantize, "revision": revision, "backend": backend, "threads": threads}
            description, quantize = describe_loaded(model, options, shares, lora, **settled), model.origin.quantize
        else:
            description = describe(model, quantize=quantize, revision=revision)
        files = FileWatch(description.source)
        check_count(description.config, shares)
        adapters = ServedAdapters.read(lora, description.config)
        claim_device_memory(memory, shares, copies)
        chosen = choose_backend(backend, threads) if loaded is None else loaded.backend
        groups = choose_devices(devices, replicas, chosen.platform)
        target, draft = startup.plan_models(
            description, quantize, chosen, options, speculate, groups, progress, adapters, loaded
        )
        self.plan: Plan = target.plan
        self.tokenizer = Tokenizer.load(description.source if tokenizer is None else tokenizer)
        if not self.tokenizer.vocab_size:
            warn_once(NO_TOKENIZER.format(self.tokenizer.name))
        template = ChatTemplate(self.tokenizer, chat_template)
        defaults = sampling_defaults(description.source)
        prompts = Prompts(
            template, description.config.vocab_size, self.plan.max_context, defaults, None, adapters.names
        )
        if progress is not False:
            print(f"{description.source.name} on {chosen}: {self.plan}", file=sys.stderr)
        startup.prepare_in_background(self.tokenizer)
        self._target, self._progress = replace(target, loaded=None), progress  # or a closed LLM would keep the weights
        self._engines = startup.start_engines(target, draft, mode, prompts, bool(prefix_cache), progress)
        on_disk = resolve(description.source)
        # Now, since the files may be replaced later.
        self._fingerprint = fingerprint(on_disk) if loaded is None else fingerprint_loaded(loaded)
        prompts.retrieval = read_retrieval(on_disk, description.config, self.tokenizer)
        self._draft_fingerprint = fingerprint(target.draft.source) if target.draft else ""
        files.check()
        self.engine: BaseEngine = self._engines[0] if len(groups) == 1 else Replicas(self._engines)
        self._worker = Worker(self.engine)

    @vllm_names.in_calls
    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Result]:
        """Continues one prompt or many, each text or token ids, and returns their results in order.

        `params` is one `SamplingParams`, or one per prompt. A prompt that cannot run gets an `error` and a warning.
        """
        return self._completions(prompts, params).run(self.engine, self._progress)

    @vllm_names.in_calls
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
        call = self._chats(conversations, params, tools, tool_choice, continuing(template_args, continue_final_message))
        return call.run(self.engine, self._progress)

    @vllm_names.in_calls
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
        template_args = continuing(template_args, continue_final_message)
        return calls.chunks(self.engine, self._streamed(prompt_or_messages, params, tools, tool_choice, template_args))

    @vllm_names.in_calls
    async def agenerate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Result]:
        """`generate` for asyncio. Cancelling the task cancels its requests."""
        return await self._completions(prompts, params).run_in_background(self._background())

    @vllm_names.in_calls
    async def achat(
        self,
        conversations: Messages | Iterable[Messages],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Result]:
        """`chat` for asyncio. Cancelling the task cancels its requests."""
        call = self._chats(conversations, params, tools, tool_choice, continuing(template_args, continue_final_message))
        return await call.run_in_background(self._background())

    @vllm_names.in_calls
    async def astream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for `async for`. A prompt that cannot run raises in place of the first chunk."""
        worker, arguments = self._background(), continuing(template_args, continue_final_message)
        request = await worker.build(self._streamed, prompt_or_messages, params, tools, tool_choice, arguments)
        async with aclosing(calls.chunks_in_background(worker, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    @vllm_names.in_calls
    def render(
        self,
        messages: Messages,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt that `chat` would use. In this text, a message's control-token text looks like the template's."""
        tools, tool_choice = narrow_tools(tools, tool_choice)
        template_args = continuing(template_args, continue_final_message)
        return self.engine.prompts.render(messages, None if tool_choice == "none" else tools, template_args).text

    @vllm_names.in_calls
    def score(
        self,
        pairs: Iterable[tuple[Prompt | Messages, Prompt]],
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        lora: str | None = None,
    ) -> list[Score]:
        """How likely each continuation is after its context. Both are text or token ids; a context may be messages."""
        items, prompts = listed(pairs, "pairs"), self.engine.prompts
        if len(items) == 2 and isinstance(items[1], str) and (isinstance(items[0], str) or is_conversation(items[0])):
            items = [items]
        template_args = continuing(template_args, continue_final_message)
        prompts.template.check_arguments(template_args)
        adapter = prompts.adapter(lora)
        call = Call(
            len(items),
            lambda at: scoring(prompts, items[at], template_args).with_adapter(adapter),
            lambda _, why: failed_score(why),
        )
        return call.run(self.engine, self._progress)

    @vllm_names.in_calls
    def classify(
        self,
        items: Prompt | Messages | Iterable[Prompt | Messages],
        labels: Iterable[str],
        *,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        lora: str | None = None,
    ) -> list[Classification]:
        """For one item or many, each label's probability as the text's continuation or as the messages' whole answer.

        The model does not reason first. An item that cannot run gets an `error` and a warning.
        """
        each = listed_prompts(items, "items", conversations=True)
        classifier = Classifier(self.engine.prompts, labels, continuing(template_args, continue_final_message), lora)
        call = Call(len(each), lambda at: classifier.task(each[at]), lambda _, why: Classification(None, {}, why))
        return call.run(self.engine, self._progress)

    @vllm_names.in_calls
    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        pooling: str | None = None,
        dimensions: int | None = None,
        instruction: str | None = None,
        lora: str | None = None,
    ) -> np.ndarray:
        """Float32 [texts, dimensions] of unit length. `pooling` is "mean" or "last"; by default the model's own.

        An `instruction` makes the texts queries, in Qwen3-Embedding's form. A text that cannot run raises.
        """
        each = listed_prompts(texts, "texts")
        embedder = Embedder(self.engine.prompts, pooling, dimensions, instruction, lora)
        vectors = np.empty((len(each), embedder.dimensions), np.float32)
        return calls.fill(
            vectors, "texts", lambda at: embedder.ids(each[at]), embedder.task_for, self.engine, self._progress
        )

    @vllm_names.in_calls
    def rerank(
        self, query: str, documents: str | Iterable[str], *, instruction: str | None = None, lora: str | None = None
    ) -> np.ndarray:
        """Float32 [documents]: the probability that each answers the query. A document that cannot run raises."""
        each, reranker = listed(documents, "documents"), Reranker(self.engine.prompts, instruction, lora)
        reranker.ids(query, "")  # a fault of the query's is no document's
        scores = np.empty(len(each), np.float32)
        return calls.fill(
            scores,
            "documents",
            lambda at: reranker.ids(query, each[at]),
            reranker.task_for,
            self.engine,
            self._progress,
        )

    @hearing_ctrl_c()
    def logits(self, token_ids: Sequence[int] | np.ndarray, *, lora: str | None = None) -> np.ndarray:
        """Float32 [tokens, vocabulary]: row i predicts the token after the i-th, exactly as in `generate`."""
        if isinstance(token_ids, str) or not (given := listed(token_ids, "token_ids")):
            raise InputError("logits takes one or more token ids; `llm.tokenizer.encode` makes them from text")
        ids = self.engine.prompts.token_ids(given)
        self.engine.prompts.check_length(len(ids))
        check_output_matrix(self.engine.prompts)
        (task,) = self.engine.run([Logits(ids).with_adapter(self.engine.prompts.adapter(lora))])
        if task.error:
            raise ModelError(task.error)
        return np.stack(task.rows)

    @hearing_ctrl_c()
    def save_prefix(self, text: Prompt | Messages, path: PathLike, *, lora: str | None = None) -> int:
        """Computes the cache for the start of future prompts and writes it to a file. Returns the tokens kept."""
        prompts = self.engine.prompts
        ids = prompts.render(text, None, None).ids if is_conversation(text) else prompts.token_ids(text)
        prompts.check_length(len(ids))
        if self.plan.state_bytes:  # such state serves only a prompt that has all its tokens, and the last may change
            ids = ids[: -OPENING_TOKENS if is_conversation(text) else -1 if isinstance(text, str) else None]
        adapter = prompts.adapter(lora)
        identity = self._identity | {"lora": self._target.adapters.digests[adapter]}
        return prefix_file.save_prefix(self._engines[0], ids, identity, _path(path), adapter)

    def load_prefix(self, path: PathLike) -> int:
        """Puts a saved prefix into the prefix cache, where prompts that start with it find it. Returns its tokens."""
        if not self._engines[0].prefix_cache:
            raise InputError("load_prefix needs the prefix cache, and this LLM has prefix_cache=False")
        digests = self._target.adapters.digests
        return min(prefix_file.load_prefix(engine, self._identity, _path(path), digests) for engine in self._engines)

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

    def _completions(self, prompts: Any, params: Params) -> Call[Result]:
        items = listed_prompts(prompts, "prompts")
        each = params_for(params, len(items))
        return calls.generating(each, lambda index: self.engine.prompts.completion(items[index], each[index]))

    def _chats(self, conversations: Any, params: Params, tools: Any, tool_choice: Any, arguments: Any) -> Call[Result]:
        items = listed(conversations, "conversations")
        if items and all(isinstance(item, str) for item in items):
            raise InputError("chat takes messages such as [{'role': 'user', 'content': 'Hello'}]; generate takes text")
        items = [items] if is_conversation(items) else items
        tools, tool_choice = narrow_tools(tools, tool_choice)
        each, prompts = params_for(params, len(items), tool_choice), self.engine.prompts
        if not prompts.template.available:
            prompts.render([], None, None)  # raises with the remedy, once for the whole call
        return calls.generating(each, lambda index: prompts.chat(items[index], each[index], tools, arguments))

    def _streamed(self, prompt: Any, params: Params, tools: Any, tool_choice: Any, template_args: Any) -> Request:
        self.engine.check_open()
        tools, tool_choice = narrow_tools(tools, tool_choice)
        (settings,), prompts = params_for(params, 1, tool_choice), self.engine.prompts
        if is_conversation(prompt):
            return prompts.chat(prompt, settings, tools, template_args, stream=True)
        if tools or template_args:
            raise InputError(
                "tools, template_args and continue_final_message apply to chat messages, and this prompt is text or ids"
            )
        return prompts.completion(prompt, settings, stream=True)

    def _background(self) -> Worker:
        if spans_processes(self._target.groups[0]):
            raise UnsupportedError(
                "the processes that share this model must take each step alike, which asyncio's timing does not "
                "allow; call generate, chat or stream in each"
            )
        return self._worker


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be text or a Path, not {path!r:.60}")
    return Path(os.path.expanduser(path))
