"""What `speculate` names, and the memory plan with it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.backends.dispatch import Backend
from jaxinfer.errors import CapacityError, InputError, JaxinferError, ModelError, UnsupportedError, warn_once
from jaxinfer.loaders.drafts import DraftCheckpoint, open_draft, states_head
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.loaders.open import Description, describe
from jaxinfer.planner.advice import longest_plan
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.planner.search import AUTO_CONTEXT, Planner
from jaxinfer.sources.files import format_bytes
from jaxinfer.sources.resolve import Source, resolve

DRAFT_CONTEXT, DRAFT_ROWS = 8192, 2  # of a small model
_SPECULATION_MODES = {"auto": "auto", "lookup": "lookup", "on": "lookup", "true": "lookup"}
_SPECULATION_MODES |= dict.fromkeys(("off", "false", "none"), "off")


def speculation_mode(speculate: Any) -> str:
    """One of "auto", "lookup", "off" and "draft"."""
    if speculate is not None and not isinstance(speculate, bool | str | os.PathLike):
        raise InputError(f"speculate={speculate!r:.60} must be 'auto', 'lookup', 'off' or a draft model")
    return _SPECULATION_MODES.get(str(speculate).strip().lower(), "draft")


def verifying_pays(backend: Backend, plan: Plan) -> bool:
    """It saves nothing on the reference kernels, and with offloading it would round differently."""
    sizes = plan.sizes
    return not (_is_slow(backend) or sizes.host_pages or sizes.host_layers or sizes.host_experts)


def _is_slow(backend: Backend) -> bool:
    return backend.name == "xla" or backend.interpreted


@dataclass(frozen=True)
class Speculation:
    plan: Plan  # the target's, which counts any draft
    trained: DraftCheckpoint | None = None
    small: tuple[Description, Plan] | None = None


@dataclass(frozen=True)
class DraftPlanner:
    target: Description
    quantize: str | None
    backend: Backend
    options: Options  # checked
    machine: Machine
    # Downloads a draft's weights. With none, its header or config.json has to do.
    fetch: Callable[[Source], Source] = lambda source: source

    def plan(self, speculate: Any) -> Speculation:
        mode = speculation_mode(speculate)
        alone = make_plan(self.target.config, self.target.tensors, self.backend, self.options, self.machine)
        if mode == "auto" and states_head(self.target.source) and not _is_slow(self.backend):
            return self._with_own_head(alone)
        if mode != "draft":
            return Speculation(alone)
        try:
            source = resolve(speculate, weights=False)
        except JaxinferError as error:
            raise _explained(error) from None
        if self._open(source) and (draft := self._open(self.fetch(source))):  # it is checked before it is downloaded
            return self._with_trained(draft, alone)
        return self._with_small_model(source, alone)

    def footprint(self, draft: DraftCheckpoint | None) -> Footprint:
        target, machine = self.target, self.machine
        return Footprint(target.config, target.tensors, self.backend, machine.on_cpu, machine.devices, draft)

    @property
    def on_device(self) -> Options:
        """A trained draft reads the target's stream and tables inside one compiled step, so nothing may leave."""
        return replace(self.options, kv_placement="device", expert_placement="device", device_layers=None)

    def beside(self, small: Plan) -> Machine:
        """What a small model leaves."""
        taken = small.device_bytes - small.device["reserve"]
        return replace(self.machine, device_bytes=self.machine.device_bytes - taken)

    def _open(self, source: Source) -> DraftCheckpoint | None:
        return open_draft(source, self.target, self.quantize, self.backend.threads if self.machine.on_cpu else None)

    def _with_own_head(self, alone: Plan) -> Speculation:
        """Nobody asked for the head, so it may neither fail a load nor take anything from the plan."""
        try:
            if (head := self._open(self.fetch(self.target.source))) is None:
                return Speculation(alone)
            plan = self._fitted(head, alone.kv_cache)
        except (ModelError, UnsupportedError) as error:
            why = str(error)
        else:
            if self._asks_for_host() or not verifying_pays(self.backend, alone):
                why = "part of the model or of its cache is on the host"
            elif plan is None:
                why = f"it leaves no room for {alone.max_context:,} tokens of {alone.kv_cache} cache"
            elif loss := _loss(plan, alone):
                why = f"it would {loss}. To accept that, name the model itself in speculate="
            else:
                warn_of_widening(head.config, head.tensors, self.backend)
                return Speculation(self._counted(plan, head, alone), head)
        name = self.target.source.name
        warn_once(f"The draft head of {name} is not used: {why}. With speculate='lookup' or 'off' it is not looked for")
        return Speculation(alone)

    def _asks_for_host(self) -> bool:
        options, footprint = self.options, self.footprint(None)
        has_host_experts = options.expert_placement == "host" and footprint.mixture is not None
        has_host_layers = options.device_layers not in (None, self.target.config.layers)
        return options.kv_placement == "host" or has_host_experts or has_host_layers

    def _with_trained(self, draft: DraftCheckpoint, alone: Plan) -> Speculation:
        name = f"the {draft.drafter.name} draft {draft.source.name}"
        if self.machine.devices > 1 or self._asks_for_host():
            raise UnsupportedError(
                f"{name} needs the whole model and its cache on one device; leave out devices, device_layers, "
                "kv_placement='host' and expert_placement='host', or use speculate='lookup'"
            )
        warn_of_widening(draft.config, draft.tensors, self.backend)
        plan = self._fitted(draft, alone.kv_cache)
        if not self._suits(plan, alone):
            plan = self._fitted(draft, self.options.kv_cache)
        if plan is None:
            footprint = self.footprint(draft)
            shorter = longest_plan(footprint, self.on_device, self.machine)
            raise CapacityError(
                f"{name} takes {format_bytes(footprint.draft_weights)} and a cache of its own, and needs the whole "
                f"model and its cache on the device, where they do not fit. What would fit:"
                + (f"\n  context={shorter.max_context}" if shorter else "")
                + "\n  speculate='lookup'"
            )
        return Speculation(self._counted(plan, draft, alone), draft)

    def _suits(self, plan: Plan | None, alone: Plan) -> bool:
        """Another cache type would change the answers, so the model keeps its own unless that halves the context."""
        usual = self.options.context or min(AUTO_CONTEXT, alone.max_context)
        return plan is not None and 2 * plan.max_context >= usual

    def _fitted(self, draft: DraftCheckpoint, kv_cache: str) -> Plan | None:
        plan = Planner(self.footprint(draft), replace(self.on_device, kv_cache=kv_cache), self.machine).plan()
        return plan and replace(plan, kv_placement=self.options.kv_placement)

    def _counted(self, plan: Plan, draft: DraftCheckpoint, alone: Plan) -> Plan:
        footprint = self.footprint(draft)
        cache = footprint.device(plan.sizes)["cache"] - self.footprint(None).device(plan.sizes)["cache"]
        return self._with_cost(plan, alone, footprint.draft_weights, cache)

    def _with_cost(self, plan: Plan, alone: Plan, weights: int, cache: int) -> Plan:
        """The plan with what its draft takes, compared with the plan for the model `alone`."""
        if plan.kv_cache != alone.kv_cache:
            warn_once(
                f"To make room for the draft, the cache is {plan.kv_cache} instead of {alone.kv_cache}, so answers "
                f"match those without it only within rounding. kv_cache={alone.kv_cache!r} keeps it, with less context"
            )
        if self.options.max_batch and plan.max_batch < alone.max_batch:
            warn_once(f"max_batch={self.options.max_batch} is lowered to {plan.max_batch} to make room for the draft")
        costs = {
            "context_cost": max(0, alone.max_context - plan.max_context),
            "device_context_cost": max(0, alone.device_context - plan.device_context),
        }
        return replace(plan, draft={"weights": weights, "cache": cache, **costs})

    def _with_small_model(self, source: Source, alone: Plan) -> Speculation:
        """It has a plan of its own, and takes its share of the memory first."""
        draft, own = self._small_model(source)
        plan = make_plan(self.target.config, self.target.tensors, self.backend, self.options, self.beside(own))
        device = {name: size + own.device[name] * (name != "reserve") for name, size in plan.device.items()}
        plan = replace(plan, device=device, memory=self.machine.device_bytes)
        return Speculation(self._with_cost(plan, alone, own.device["weights"], own.device["cache"]), small=(draft, own))

    def _small_model(self, source: Source) -> tuple[Description, Plan]:
        target = self.target
        try:
            draft = describe(source, quantize=self.quantize)
        except JaxinferError as error:
            raise _explained(error) from None
        if draft.config.vocab_size != target.config.vocab_size:
            raise InputError(
                f"the draft model has {draft.config.vocab_size:,} tokens and {target.source.name} has "
                f"{target.config.vocab_size:,}; speculate needs a model with the same vocabulary"
            )
        if states_head(source):
            raise ModelError(f"{source.name} has a draft head's setting, but not its weights; use speculate='lookup'")
        if draft.config.rows:
            raise UnsupportedError(
                f"the draft model {draft.source.name} has recurrent layers, which cannot take a wrong guess back; "
                "choose a draft model without them, a file with a draft head, or 'lookup'"
            )
        context = min(DRAFT_CONTEXT, draft.config.context, self.options.context or target.config.context)
        small = Options(context=context, kv_cache="f16", kv_placement="device", max_batch=DRAFT_ROWS)
        try:
            plan = make_plan(draft.config, draft.tensors, self.backend, small, replace(self.machine, devices=1))
        except CapacityError:
            plan = None
        if plan is None or plan.sizes.offloads:
            raise CapacityError(f"the draft model {draft.source.name} does not fit; choose a smaller one, or 'lookup'")
        return draft, plan


def _loss(plan: Plan, alone: Plan) -> str | None:
    """What a draft takes from the plan for the model `alone`, in words."""
    if plan.max_context < alone.max_context:
        return f"shorten the context from {alone.max_context:,} tokens to {plan.max_context:,}"
    if plan.max_batch < alone.max_batch or plan.sizes.chunk < alone.sizes.chunk:
        return f"leave room for batches of only {plan.max_batch}, in steps of {plan.sizes.chunk} tokens"
    return None


def _explained(error: JaxinferError) -> JaxinferError:
    return type(error)(f"speculate takes 'auto', 'lookup', 'off' or a draft model, and {error}")
