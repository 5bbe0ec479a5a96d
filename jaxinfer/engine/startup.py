"""Plans memory, and then loads weights and compiles programs side by side."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cpu import library
from jaxinfer.engine.core import Engine
from jaxinfer.engine.drafts.planning import DraftPlanner, verifying_pays
from jaxinfer.engine.drafts.small_model import DraftModel
from jaxinfer.engine.drafts.trained import TrainedDraft
from jaxinfer.engine.loaded import for_engine, room_beside
from jaxinfer.engine.parallel import LockstepEngine, Peers, digest
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import InputError, JaxinferError, UnsupportedError
from jaxinfer.loaders.assemble import abstract_draft, abstract_model, assemble, assemble_draft
from jaxinfer.loaders.drafts import DraftCheckpoint
from jaxinfer.loaders.layer_table import AnyLayerTable, LoadedLayerTable, open_layer_table
from jaxinfer.loaders.open import Description, open_checkpoint
from jaxinfer.loaders.shares import Split
from jaxinfer.lora.served import NO_ADAPTERS, ServedAdapters, planned_tensors
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.drafts.draft import Draft
from jaxinfer.models.parts.experts import mixture_of
from jaxinfer.models.spec import LAYER_TABLE
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.options import probe
from jaxinfer.planner.planning import Machine, Options
from jaxinfer.runtime.devices import Group, own_devices, spans_processes
from jaxinfer.runtime.mesh import MeshPrograms, load_shares
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.speculation import PromptLookup, Speculator
from jaxinfer.sources.fingerprint import fingerprint
from jaxinfer.sources.resolve import resolve
from jaxinfer.text.tokenizer import Tokenizer

Tables = Callable[[], AnyLayerTable | None]  # opens a runner's own


@dataclass(frozen=True)
class PlannedModel:
    """A model that is known to fit, before the engine reads any of its weights."""

    description: Description
    quantize: str | None
    backend: Backend
    plan: Plan
    groups: list[Group]  # one for each replica
    draft: DraftCheckpoint | None = None  # a trained one, which becomes part of the model
    adapters: ServedAdapters = NO_ADAPTERS
    loaded: Decoder | None = None  # the caller's, whose weights are shared instead of read

    def start(self, progress: bool | None) -> list[Runner]:
        """A runner for each replica."""
        tables: Tables
        if self.loaded is not None:
            shared = for_engine(self.loaded)
            tables = partial(LoadedLayerTable, self.loaded) if shared.config.layer_input_width else lambda: None
            return self._on_single_devices(shared, partial(jax.device_put, shared, self.groups[0][0]), tables)
        backend, first = self.backend, self.groups[0]
        threads = backend.threads if backend.name == "cpu" else None
        checkpoint = open_checkpoint(
            self.description.source, quantize=self.quantize, threads=threads, progress=progress
        ).without(LAYER_TABLE)
        config, sizes = checkpoint.config, self.plan.sizes
        if sizes.offloads:
            from jaxinfer.runtime.offload.runner import OffloadRunner

            arguments = checkpoint, backend, self.plan, progress
            return [OffloadRunner(*arguments, device, self.adapters) for (device,) in self.groups]
        tables = partial(open_layer_table, checkpoint)
        if len(first) == 1:
            load = partial(assemble, checkpoint, backend, progress=progress, device=first[0])
            return self._on_single_devices(abstract_model(config, checkpoint.tensors, backend), load, tables)
        split = Split(config, checkpoint.tensors, len(first))
        shapes = abstract_model(config, split.tensors, backend, split.devices)
        each = [MeshPrograms(shapes, sizes, group) for group in self.groups]
        return self._runners(each, partial(load_shares, checkpoint, split, backend, first, progress), tables)

    def _on_single_devices(self, shapes: Decoder, load: Callable[[], Decoder], tables: Tables) -> list[Runner]:
        """Adds the adapters and the draft."""
        backend, draft, first = self.backend, self.draft, self.groups[0][0]
        banks = self.adapters.attached(shapes.block, first).adapters

        def completed(model: Decoder, draft: Draft | None) -> Decoder:
            return replace(model, block=model.block.replace(adapters=banks), draft=draft)

        shapes = completed(shapes, abstract_draft(draft, draft.drafter, backend) if draft else None)
        return self._runners(
            [Programs(shapes, self.plan.sizes, device) for (device,) in self.groups],
            lambda: completed(load(), assemble_draft(draft, draft.drafter, backend, first) if draft else None),
            tables,
        )

    def _runners(self, each: Sequence[Programs], load: Callable[[], Decoder], tables: Tables) -> list[Runner]:
        with ThreadPoolExecutor(1) as worker:
            compiling = [worker.submit(programs.compile, programs.generation_keys()) for programs in each]
            models = [load()]
            for programs in each[1:]:  # a copy between devices spares reading and repacking again
                models.append(jax.device_put(models[0], jax.tree.map(lambda leaf: leaf.sharding, programs.model)))
            for job in compiling:
                job.result()
        return [Runner(*pair, tables(), self.loaded is not None) for pair in zip(each, models, strict=True)]


def with_adapters(description: Description, backend: Backend, adapters: ServedAdapters, devices: int) -> Description:
    """The model as the memory plan is to see it."""
    if not adapters:
        return description
    if devices > 1:
        raise UnsupportedError("adapters are not split over several devices; with lora, use replicas and not devices")
    block = adapters.attached(abstract_model(description.config, description.tensors, backend).block, None)
    return replace(description, tensors={**description.tensors, **planned_tensors(block)})


def probe_groups(backend: Backend, memory: int | str | None, groups: list[Group]) -> Machine:
    """The least memory that any of these devices has free, whichever process it belongs to."""
    first, own = groups[0], own_devices([device for group in groups for device in group])
    machine = probe(backend, memory, *own, devices=len(first)).shared_by(len(first), len(groups))
    if spans_processes(first):
        return replace(machine, device_bytes=int(Peers(first).exchange(machine.device_bytes).min()))
    return machine


def plan_models(
    target: Description,
    quantize: str | None,
    backend: Backend,
    options: Options,
    speculate: Any,
    groups: list[Group],
    progress: bool | None,
    adapters: ServedAdapters = NO_ADAPTERS,
    loaded: Decoder | None = None,
) -> tuple[PlannedModel, PlannedModel | None]:
    """The target with any trained draft, and any small model that drafts for it."""
    counted, fetch = with_adapters(target, backend, adapters, len(groups[0])), partial(resolve, progress=progress)
    if loaded is None:
        machine = probe_groups(backend, options.memory, groups)
    else:
        machine = room_beside(loaded, probe_groups(backend, None, groups), options.memory)
        counted = replace(counted, tensors={**counted.tensors, **planned_tensors(loaded.block)})
    chosen = DraftPlanner(counted, quantize, backend, options.checked(target.config), machine, fetch).plan(speculate)
    plan = replace(chosen.plan, sizes=replace(chosen.plan.sizes, named_adapters=bool(adapters.names)))
    planned = PlannedModel(target, quantize, backend, plan, groups, chosen.trained, adapters, loaded)
    if chosen.small is None:
        return planned, None
    description, plan = chosen.small  # it is not split: it lives whole on each replica's first device
    return planned, PlannedModel(description, quantize, backend, plan, [(own_devices(g)[0],) for g in groups])


def start_engines(
    target: PlannedModel,
    draft: PlannedModel | None,
    mode: str,
    prompts: Prompts,
    prefix_cache: bool,
    progress: bool | None,
) -> list[Engine]:
    """One for each replica."""
    peers = Peers(target.groups[0]) if spans_processes(target.groups[0]) else None
    if peers:
        _check_alike(peers, [target, draft] if draft else [target], mode, prefix_cache)
    small_runners = draft.start(progress) if draft else [None] * len(target.groups)
    pairs = zip(target.start(progress), small_runners, strict=True)
    make = partial(LockstepEngine, peers=peers) if peers else Engine
    return [make(runner, prompts, prefix_cache, _speculator(mode, target, runner, small)) for runner, small in pairs]


def _check_alike(peers: Peers, models: list[PlannedModel], *options: Any) -> None:
    loaded = [(fingerprint(model.description.source), model.description.tensors, model.plan) for model in models]
    kernels = str(replace(models[0].backend, threads=1))  # it names the instruction set
    digests = peers.exchange(digest(loaded), digest(options), digest(kernels)).T
    for what, each in zip(("models or memory plans", "options", "kernels"), digests, strict=True):
        if len(set(each)) > 1:
            raise InputError(
                f"the processes that share this model have different {what}; give each the same model and options, "
                "on the same kind of machine"
            )


def _speculator(mode: str, target: PlannedModel, runner: Runner, small: Runner | None) -> Speculator | None:
    """The costs are first estimates, which measurements then replace."""
    plan, token_cost = target.plan, 0.2 if target.backend.platform == "cpu" else 0.05
    if target.backend.name == "cpu" and library.instruction_set() == "avx2":
        token_cost = 0.3  # it has no instruction for byte dot products
    if mixture_of(target.description.config):
        token_cost = 0.5  # each drafted token reads further experts
    if target.draft:
        drafter = target.draft.drafter  # it reads about a fifth of the model's bytes, for a block of tokens
        return TrainedDraft(runner, drafter, token_cost, 0.2 * (1 + token_cost * (drafter.width - 1)))
    if small and plan.draft:
        own = plan.device["weights"] + plan.host["weights"] - plan.draft["weights"]
        return DraftModel(small, token_cost, min(plan.draft["weights"] / own, 0.25))
    looks_up = mode == "lookup" or (mode == "auto" and verifying_pays(target.backend, plan))
    return PromptLookup(token_cost) if looks_up else None


def prepare_in_background(tokenizer: Tokenizer) -> None:
    def prepare() -> None:
        with suppress(JaxinferError):  # the first `encode` raises it again, where the user sees it
            tokenizer.prepare()

    if tokenizer.vocab_size:
        threading.Thread(target=prepare, name="jaxinfer-tokenizer").start()
