"""A job's model: what identifies it, and loading it again under the plan that the job began with."""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.batch.job import Job, ModelIdentity, PinnedPlan, describe_changes
from jaxinfer.config import ModelConfig, cache_format
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import CapacityError, InputError, UnsupportedError, warn_once
from jaxinfer.llm import LLM
from jaxinfer.loaders.held import held_tensors
from jaxinfer.loaders.open import describe
from jaxinfer.loaders.retrieval import read_retrieval
from jaxinfer.lora.served import NO_ADAPTERS, ServedAdapters
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.budget import claim_device_memory
from jaxinfer.planner.options import Options
from jaxinfer.runtime.devices import count_devices, spans_processes
from jaxinfer.sources.fingerprint import FileWatch, fingerprint
from jaxinfer.sources.resolve import Source, hub_repo, resolve
from jaxinfer.sources.sampling_defaults import sampling_defaults
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.versions import installed

PLAN_OPTIONS = ("backend", "kv_cache", "kv_placement", "device_layers", "context", "devices")
# Earlier builds of 0.1.0 widened all other types, so for those the version alone does not say how a job was run.
_ALWAYS_KEPT = {"F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}


class JobModel:
    """A name with `LLM`'s options, or an `LLM` that the caller keeps. It reads no more than it is asked for."""

    def __init__(self, model: Any, options: Mapping[str, Any], prefixes: list[Path], stack: ExitStack) -> None:
        if isinstance(model, Decoder):
            raise InputError(
                "run_batch takes a path, a hub id or an LLM; for the result of load_model, pass it "
                "LLM(model, lora=...), with any other option of LLM there too"
            )
        self._llm = model if isinstance(model, LLM) else None
        self._name, self._stack, self._unloaded_prefixes = model, stack, list(prefixes)
        self.has_prefixes = bool(prefixes)
        self.options = {name: value for name, value in options.items() if value is not None}
        if unknown := sorted(options.keys() - inspect.signature(LLM).parameters.keys()):
            raise InputError(f"{unknown[0]} is not an option of run_batch or LLM; sampling settings go in params")
        if self._llm and (fixed := sorted(self.options.keys() - {"progress"})):
            raise InputError(f"{fixed[0]} cannot be set for an LLM that is loaded already")
        self._revision = self.options.pop("revision", None)

    def follow(self, job: Job) -> None:
        """Takes the hub revision that the job began with, wherever the repository's branch has moved since."""
        if isinstance(self._name, str) and job.repo and hub_repo(self._name) == job.repo:
            self._revision = self._revision if re.fullmatch("[0-9a-f]{40}", str(self._revision)) else job.revision

    @cached_property
    def source(self) -> Source:
        if self._llm:
            return self._llm._target.description.source
        source = resolve(self._name, revision=self._revision, weights=False)
        self._files = FileWatch(source)
        return source

    @cached_property
    def names(self) -> tuple[str, ...]:
        """What a row in OpenAI's format may call the base model. The server's name for it comes first."""
        given, path = self.source.name, Path(self.source.name)
        own = given if self.source.repo else path.resolve().name
        names = own, given, self.source.repo or path.name
        return tuple(dict.fromkeys((*names, *(name.removesuffix(".gguf") for name in names))))

    @cached_property
    def config(self) -> ModelConfig:
        own = (
            self._llm._target.description if self._llm else describe(self.source, quantize=self.options.get("quantize"))
        )
        return own.config

    @cached_property
    def adapters(self) -> ServedAdapters:
        """They are read once, so the job runs the very values that it has compared."""
        if self._llm:
            return self._llm._target.adapters
        return ServedAdapters.read(self.options["lora"], self.config) if "lora" in self.options else NO_ADAPTERS

    @cached_property
    def template(self) -> ChatTemplate:
        if self._llm:
            return self._llm.engine.prompts.template
        tokenizer = Tokenizer.load(self.options.get("tokenizer", self.source))
        return ChatTemplate(tokenizer, self.options.get("chat_template"))

    @cached_property
    def identity(self) -> ModelIdentity:
        """It needs the weights on disk."""
        quantize = self._llm._target.quantize if self._llm else self.options.get("quantize")
        text = json.dumps([self.template.tokenizer.vocabulary.tokens, self.template.sources], sort_keys=True)
        recipe = str(quantize).strip().lower() if quantize else None
        weights = self._llm._fingerprint if self._llm else fingerprint(self.source)
        named = zip(("", *self.adapters.names), self.adapters.digests, strict=True)
        adapters = {name: digest for name, digest in named if digest}
        return ModelIdentity(weights, recipe, hashlib.sha256(text.encode()).hexdigest()[:32], adapters)

    def differences(self, job: Job) -> list[str]:
        if self.source.repo and job.repo and self.source.repo != job.repo and not self.source.files:
            return [f"the model was {job.repo} and is now {self.source.repo}"]  # and is not worth downloading
        if self.identity.weights != job.model.weights:
            return ["the model is different"]
        if self.identity.tokenizer != job.model.tokenizer:
            return ["the tokenizer or chat template is different"]
        before, now = job.model.lora, self.identity.lora
        for name in sorted(before | now):
            if before.get(name) != now.get(name):
                change = "is missing" if name not in now else "is different" if name in before else "is new"
                return [f"the adapter {name!r} {change}" if name else f"the adapter {change}"]
        return describe_changes(vars(job.model), vars(self.identity))

    def plan_differences(self, pinned: PinnedPlan, redo: bool = False) -> list[str]:
        """Where what the caller has asked for outright contradicts the plan."""
        asked = self._asked()
        if self._llm and not pinned.context_was_given and not redo:
            del asked["context"]  # it only reflects the memory that was free
        layers = asked.get("device_layers")
        if isinstance(layers, int) and layers > pinned.device_layers == self.config.layers:
            del asked["device_layers"]  # both mean all of them
        return describe_changes({name: getattr(pinned, name) for name in asked}, asked)

    def load(self, pinned: PinnedPlan | None) -> tuple[LLM, PinnedPlan]:
        """The model, and the plan that its rows follow: `pinned`, or a new one."""
        if self._llm is None:
            self._llm = self._stack.enter_context(self._new_llm(self.source, pinned))
            self._files.check()  # the job has compared the model that was there when it began
        self._llm.engine.check_open()
        if spans_processes(self._llm._target.groups[0]):
            raise UnsupportedError(
                "each process of a batch job runs its own rows, so the model cannot be split across processes; choose "
                "devices from jax.local_devices(), or call generate in every process"
            )
        while self._unloaded_prefixes:
            self._llm.load_prefix(self._unloaded_prefixes.pop(0))
        plan = _pin(self._llm, "context" in self.options)
        if pinned and plan.kernels != pinned.kernels:
            warn_once(f"the job began with {pinned.kernels} and goes on with {plan.kernels}, which may round otherwise")
        return self._llm, pinned or plan

    def load_for_redo(self, pinned: PinnedPlan) -> PinnedPlan:
        """`pinned`, unless the caller asks for something else. Then the cache is chosen anew."""
        if not self.plan_differences(pinned, redo=True):
            return self.load(pinned)[1]
        kept = ("backend", "devices", "context") if pinned.context_was_given else ("backend", "devices")
        self.options = {name: getattr(pinned, name) for name in kept} | self.options
        return self.load(None)[1]

    def prompts_without_weights(self) -> Prompts:
        if self._llm:
            return self._llm.engine.prompts
        options = Options(**{name: value for name, value in self.options.items() if name in vars(Options())})
        context = options.checked(self.config).context or self.config.context
        retrieval = read_retrieval(self.source, self.config, self.template.tokenizer)
        defaults = sampling_defaults(self.source)
        return Prompts(self.template, self.config.vocab_size, context, defaults, retrieval, self.adapters.names)

    def check_backend(self) -> None:
        """A device that is missing only warns, since rows are often checked on one machine and run on another."""
        option = self.options.get
        if option("backend") is None and option("threads") is None:
            return
        counts = count_devices(option("devices"), option("replicas"))
        claim_device_memory(option("memory"), *counts)  # only the first use of a card can, and the job may follow this
        try:
            choose_backend(option("backend") or "auto", option("threads"))
        except UnsupportedError as error:
            warn_once(f"the job would be refused on this machine: {error}")

    def faithful_length(self, pinned: PinnedPlan) -> int:
        """The longest sequence for which this model gives what the pinned plan gives."""
        llm = self.load(pinned)[0]
        plan = llm.plan
        # Other kernels may fit more into the same memory. No setting undoes that, and `load` has warned of them.
        gained_room = plan.device_context > pinned.device_context and _kernels(llm) != pinned.kernels
        if pinned.device_context == plan.device_context or gained_room:
            return min(pinned.context, plan.max_context)
        return min(pinned.device_context, plan.device_context)

    def _asked(self) -> dict[str, Any]:
        given = vars(_pin(self._llm, False)) if self._llm else self.options
        asked = {name: given[name] for name in PLAN_OPTIONS if name in given}
        asked = {name: value.strip().lower() if isinstance(value, str) else value for name, value in asked.items()}
        asked = {name: value for name, value in asked.items() if value != "auto"}
        if "devices" in asked and not self._llm:
            asked["devices"] = count_devices(asked["devices"], self.options.get("replicas"))[0]
        return asked | ({"kv_cache": cache_format(asked["kv_cache"]).name} if "kv_cache" in asked else {})

    def _new_llm(self, source: Any, pinned: PinnedPlan | None) -> LLM:
        options: dict[str, Any] = self.options | {"lora": self.adapters}
        if pinned is None:
            return LLM(source, **options)
        forced = {name: getattr(pinned, name) for name in PLAN_OPTIONS if name != "context" or pinned.context_was_given}
        forced["devices"] = self.options.get("devices", pinned.devices)  # a list says which, and has the right length
        if 0 < pinned.device_context < pinned.context:  # with more memory, long rows would be split elsewhere
            forced["memory"] = pinned.memory
        try:
            return LLM(source, **options | forced)
        except CapacityError as error:
            raise CapacityError(
                f"the plan that the job began with does not fit now, so free some memory: {error}"
            ) from None


def _kernels(llm: LLM) -> str:
    version, backend = installed("jaxinfer", "from source"), replace(llm._target.backend, threads=1)
    stored = llm._target.description.tensors
    pairs = {(stored[name].format.name, info.format.name) for name, info in held_tensors(stored, backend).items()}
    types = [
        f"packed {own}" if own == held else f"{own} as {held}" for own, held in sorted(pairs) if own not in _ALWAYS_KEPT
    ]
    weights = f", with {', '.join(types)}" if types else ""
    if layers := llm.plan.host_expert_layers:
        weights += f", with the experts of {layers} layers in RAM"
    return f"jaxinfer {version} on {backend}".replace(", 1 threads", "") + weights


def _pin(llm: LLM, context_was_given: bool) -> PinnedPlan:
    plan, backend = llm.plan, llm._target.backend
    return PinnedPlan(
        backend=backend.name,
        kv_cache=plan.kv_cache,
        kv_placement=plan.kv_placement,
        device_layers=plan.device_layers,
        context=plan.max_context,
        context_was_given=context_was_given,
        device_context=plan.device_context,
        memory=plan.memory,
        kernels=_kernels(llm),
        devices=plan.devices,
    )
