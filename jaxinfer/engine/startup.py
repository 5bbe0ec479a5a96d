"""Plans memory, and then loads weights and compiles programs side by side."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.engine.core import Engine
from jaxinfer.engine.draft import DraftModel
from jaxinfer.engine.parallel import LockstepEngine, Peers, digest
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import CapacityError, InputError, JaxinferError, UnsupportedError
from jaxinfer.loaders.assemble import abstract_model, assemble
from jaxinfer.loaders.layer_table import open_layer_table
from jaxinfer.loaders.open import Description, describe, open_checkpoint
from jaxinfer.loaders.shares import Split
from jaxinfer.models.parts.experts import mixture_of
from jaxinfer.models.spec import LAYER_TABLE
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.options import probe
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.runtime.devices import Group, own_devices, spans_processes
from jaxinfer.runtime.mesh import MeshPrograms, load_shares
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.speculation import PromptLookup, Speculator
from jaxinfer.sources.fingerprint import fingerprint
from jaxinfer.text.tokenizer import Tokenizer

DRAFT_CONTEXT, DRAFT_ROWS = 8192, 2
_SPECULATION_MODES = {"auto": "auto", "lookup": "lookup", "on": "lookup", "true": "lookup"}
_SPECULATION_MODES |= dict.fromkeys(("off", "false", "none"), "off")


@dataclass(frozen=True)
class PlannedModel:
    """A model that is known to fit, none of whose weights has been read."""

    description: Description
    quantize: str | None
    backend: Backend
    plan: Plan
    groups: list[Group]  # one for each replica

    def start(self, progress: bool | None) -> list[Runner]:
        """A runner for each replica."""
        backend, first = self.backend, self.groups[0]
        threads = backend.threads if backend.name == "cpu" else None
        checkpoint = open_checkpoint(
            self.description.source, quantize=self.quantize, threads=threads, progress=progress
        ).without(LAYER_TABLE)
        config, sizes = checkpoint.config, self.plan.sizes
        if sizes.offloads:
            from jaxinfer.runtime.offload.runner import OffloadRunner

            return [OffloadRunner(checkpoint, backend, self.plan, progress, device) for (device,) in self.groups]
        each: list[Programs]
        if len(first) == 1:
            shapes = abstract_model(config, checkpoint.tensors, backend)
            each = [Programs(shapes, sizes, device) for (device,) in self.groups]
            load = partial(assemble, checkpoint, backend, progress=progress, device=first[0])
        else:
            split = Split(config, checkpoint.tensors, len(first))
            shapes = abstract_model(config, split.tensors, backend, split.devices)
            each = [MeshPrograms(shapes, sizes, group) for group in self.groups]
            load = partial(load_shares, checkpoint, split, backend, first, progress)
        with ThreadPoolExecutor(1) as worker:
            compiling = [worker.submit(programs.compile, programs.generation_keys()) for programs in each]
            models = [load()]
            for programs in each[1:]:  # a copy between devices spares reading and repacking again
                models.append(jax.device_put(models[0], jax.tree.map(lambda leaf: leaf.sharding, programs.model)))
            for job in compiling:
                job.result()
        return [Runner(*pair, open_layer_table(checkpoint)) for pair in zip(each, models, strict=True)]


def speculation_mode(speculate: Any) -> str:
    """One of "auto", "lookup", "off" and "draft"."""
    if speculate is not None and not isinstance(speculate, bool | str | os.PathLike):
        raise InputError(f"speculate={speculate!r:.60} must be 'auto', 'lookup', 'off' or a draft model")
    return _SPECULATION_MODES.get(str(speculate).strip().lower(), "draft")


def probe_groups(backend: Backend, memory: int | str | None, groups: list[Group]) -> Machine:
    """The least memory that any of these devices has free, whichever process it belongs to."""
    first, own = groups[0], own_devices([device for group in groups for device in group])
    machine = probe(backend, memory, *own, devices=len(first)).shared_by(len(first), len(groups))
    if spans_processes(first):
        return replace(machine, device_bytes=int(Peers(first).exchange(machine.device_bytes).min()))
    return machine


def plan_models(
    target: Description, quantize: str | None, backend: Backend, options: Options, draft: Any, groups: list[Group]
) -> tuple[PlannedModel, PlannedModel | None]:
    """The target and, if one is named, its draft model, which takes its share of the memory first."""
    machine, planned_draft = probe_groups(backend, options.memory, groups), None
    if draft is not None:
        options = options.checked(target.config)
        description, plan = _plan_draft(draft, target, quantize, backend, options, replace(machine, devices=1))
        # It is small, so it is not split: it lives whole on each replica's first device.
        planned_draft = PlannedModel(description, quantize, backend, plan, [(own_devices(g)[0],) for g in groups])
        machine = replace(machine, device_bytes=machine.device_bytes - plan.device_bytes + plan.device["reserve"])
    plan = make_plan(target.config, target.tensors, backend, options, machine)
    return PlannedModel(target, quantize, backend, plan, groups), planned_draft


def _plan_draft(
    name: Any, target: Description, quantize: str | None, backend: Backend, options: Options, machine: Machine
) -> tuple[Description, Plan]:
    try:
        draft = describe(name, quantize=quantize)
    except JaxinferError as error:
        raise type(error)(f"speculate takes 'auto', 'lookup', 'off' or a draft model, and {error}") from None
    if draft.config.vocab_size != target.config.vocab_size:
        raise InputError(
            f"the draft model has {draft.config.vocab_size:,} tokens and {target.source.name} has "
            f"{target.config.vocab_size:,}; speculate needs a model with the same vocabulary"
        )
    if draft.config.rows:
        raise UnsupportedError(
            f"the draft model {draft.source.name} has recurrent layers, which cannot take a wrong guess back; "
            "choose a draft model without them, or 'lookup'"
        )
    context = min(DRAFT_CONTEXT, draft.config.context, options.context or target.config.context)
    small = Options(context=context, kv_cache="f16", kv_placement="device", max_batch=DRAFT_ROWS)
    try:
        plan = make_plan(draft.config, draft.tensors, backend, small, machine)
    except CapacityError:
        plan = None
    if plan is None or plan.sizes.offloads:
        raise CapacityError(f"the draft model {draft.source.name} does not fit; choose a smaller one, or 'lookup'")
    return draft, plan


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
    pairs = zip(_start_speculators(mode, target, draft, progress), target.start(progress), strict=True)
    make = partial(LockstepEngine, peers=peers) if peers else Engine
    return [make(runner, prompts, prefix_cache, speculator) for speculator, runner in pairs]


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


def _start_speculators(
    mode: str, target: PlannedModel, draft: PlannedModel | None, progress: bool | None
) -> list[Speculator | None]:
    plan, token_cost = target.plan, 0.2 if target.backend.platform == "cpu" else 0.05
    if mixture_of(target.description.config):
        token_cost = 0.5  # each drafted token reads further experts
    if draft is not None:
        relative_size = draft.plan.device["weights"] / (plan.device["weights"] + plan.host["weights"])
        return [DraftModel(runner, token_cost, min(relative_size, 0.25)) for runner in draft.start(progress)]
    # Verifying a draft saves nothing on the reference kernels, and with offloading it would round differently.
    slow = target.backend.name == "xla" or target.backend.interpreted
    pays = not (slow or plan.sizes.host_pages or plan.sizes.host_layers or plan.sizes.host_experts)
    return [PromptLookup(token_cost) if mode == "lookup" or (mode == "auto" and pays) else None for _ in target.groups]


def prepare_in_background(tokenizer: Tokenizer) -> None:
    def prepare() -> None:
        with suppress(JaxinferError):  # the first `encode` raises it again, where the user sees it
            tokenizer.prepare()

    if tokenizer.vocab_size:
        threading.Thread(target=prepare, name="jaxinfer-tokenizer").start()
