"""Plans memory, and then loads weights and compiles programs side by side."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.engine.draft import DraftModel
from jaxinfer.errors import CapacityError, InputError, JaxinferError
from jaxinfer.loaders.assemble import abstract_model, assemble
from jaxinfer.loaders.open import Description, describe, open_checkpoint
from jaxinfer.ops.dispatch import Backend
from jaxinfer.ops.storage import default_device
from jaxinfer.runtime.memory_plan import Plan
from jaxinfer.runtime.planner import Machine, Options, make_plan
from jaxinfer.runtime.planner_options import probe
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.speculation import PromptLookup, Speculator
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

    def start(self, progress: bool | None) -> Runner:
        threads = self.backend.threads if self.backend.name == "cpu" else None
        checkpoint = open_checkpoint(
            self.description.source, quantize=self.quantize, threads=threads, progress=progress
        )
        sizes, device = self.plan._sizes, default_device(self.backend)
        if sizes.offloads:
            from jaxinfer.runtime.offload import OffloadRunner

            return OffloadRunner(checkpoint, self.backend, self.plan, progress=progress)
        programs = Programs(abstract_model(checkpoint.config, checkpoint.tensors, self.backend), sizes, device)
        with ThreadPoolExecutor(1) as worker:
            compiling = worker.submit(programs.compile, programs.generation_keys())
            model = assemble(checkpoint, self.backend, progress=progress, device=device)
            compiling.result()
        return Runner(programs, model)


def speculation_mode(speculate: Any) -> str:
    """One of "auto", "lookup", "off" and "draft"."""
    if speculate is not None and not isinstance(speculate, bool | str | os.PathLike):
        raise InputError(f"speculate={speculate!r:.60} must be 'auto', 'lookup', 'off' or a draft model")
    return _SPECULATION_MODES.get(str(speculate).strip().lower(), "draft")


def plan_models(
    target: Description, quantize: str | None, backend: Backend, options: Options, draft: Any
) -> tuple[PlannedModel, PlannedModel | None]:
    """The target and, if one is named, its draft model, which takes its share of the memory first."""
    machine, planned_draft = None, None
    if draft is not None:
        options = options.checked(target.config)
        machine = probe(backend, options.memory)
        planned_draft = _plan_draft(draft, target, quantize, backend, options, machine)
        taken = planned_draft.plan.device_bytes - planned_draft.plan.device["reserve"]
        machine = replace(machine, device_bytes=machine.device_bytes - taken)
    plan = make_plan(target.config, target.tensors, backend, options, machine)
    return PlannedModel(target, quantize, backend, plan), planned_draft


def _plan_draft(
    name: Any, target: Description, quantize: str | None, backend: Backend, options: Options, machine: Machine
) -> PlannedModel:
    try:
        draft = describe(name, quantize=quantize)
    except JaxinferError as error:
        raise type(error)(f"speculate takes 'auto', 'lookup', 'off' or a draft model, and {error}") from None
    if draft.config.vocab_size != target.config.vocab_size:
        raise InputError(
            f"the draft model has {draft.config.vocab_size:,} tokens and {target.source.name} has "
            f"{target.config.vocab_size:,}; speculate needs a model with the same vocabulary"
        )
    context = min(DRAFT_CONTEXT, draft.config.context, options.context or target.config.context)
    small = Options(context=context, kv_cache="f16", kv_placement="device", max_batch=DRAFT_ROWS)
    try:
        plan = make_plan(draft.config, draft.tensors, backend, small, machine)
    except CapacityError:
        plan = None
    if plan is None or plan._sizes.offloads:
        raise CapacityError(f"the draft model {draft.source.name} does not fit; choose a smaller one, or 'lookup'")
    return PlannedModel(draft, quantize, backend, plan)


def start_speculator(
    mode: str, target: PlannedModel, draft: PlannedModel | None, progress: bool | None
) -> Speculator | None:
    token_cost = 0.2 if target.backend.platform == "cpu" else 0.05
    if draft is not None:
        share = draft.plan.device["weights"] / (target.plan.device["weights"] + target.plan.host["weights"])
        return DraftModel(draft.start(progress), token_cost, min(share, 0.25))
    sizes = target.plan._sizes
    # A guess costs a whole step in the reference, and would take another path than decoding does through a host tier.
    pays = not (target.backend.name == "xla" or target.backend.interpreted or sizes.host_pages or sizes.host_layers)
    return PromptLookup(token_cost) if mode == "lookup" or (mode == "auto" and pays) else None


def prepare_in_background(tokenizer: Tokenizer) -> None:
    def prepare() -> None:
        try:
            tokenizer.prepare()
        except JaxinferError:
            return  # the first `encode` raises it again, where the user sees it

    if tokenizer.vocab_size:
        threading.Thread(target=prepare, name="jaxinfer-tokenizer").start()
