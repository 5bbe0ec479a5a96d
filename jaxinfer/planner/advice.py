"""What else would fit: the cache settings compared, and the remedies in a refusal. Each is found by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import CACHE_FORMATS, PAGE_TOKENS, ModelConfig
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.recipes import RECIPES, was_quantized
from jaxinfer.loaders.shares import device_counts
from jaxinfer.planner.budget import MAX_BYTES, MIB, reserve_for
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.memory_plan import Plan
from jaxinfer.planner.options import Machine, Options
from jaxinfer.planner.search import Planner
from jaxinfer.sources.files import format_bytes

SUGGESTED_RECIPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q4_0", "q3_k_m")
USUAL_RECIPE = "q4_k_m"
WORTHWHILE_GAIN = 1.25  # in context on the device, for advice to quantize
USEFUL_CONTEXT = 2048  # a remedy has to leave this much when no context was asked for


@dataclass(frozen=True)
class Setting:
    """The plan with one cache format. Speeds are tokens/s from bandwidth alone, or None if it does not fit."""

    kv_cache: str
    kv_bytes_per_token: int
    device_context: int
    max_context: int
    estimated_decode_empty: float | None
    estimated_decode_device_context: float | None
    estimated_decode_max_context: float | None
    longest_device_context: int  # that `context` can be set to, at the price of the smallest step


def _largest(limit: int, fits: Callable[[int], Any]) -> int:
    """The largest number from 1 to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


def longest_plan(footprint: Footprint, options: Options, machine: Machine) -> Plan | None:
    limit = footprint.config.context

    def with_pages(pages: int) -> Plan | None:
        return Planner(footprint, replace(options, context=min(limit, pages * PAGE_TOKENS)), machine).plan()

    pages = _largest(-(-limit // PAGE_TOKENS), with_pages)
    return with_pages(pages) if pages else None


def compare_settings(
    footprint: Footprint,
    options: Options,
    machine: Machine,
    device_bandwidth: float,
    host_bandwidth: float,
    chosen: Plan | None = None,
) -> list[Setting]:
    """The `chosen` plan, by default the one that `options` give, and those with the other cache formats.

    Bandwidths are in bytes per second.
    """

    def ceiling(plan: Plan, context: int) -> float:
        device_weights, host_weights = footprint.read_per_token(plan.sizes)
        on_device = plan.sizes.format.bytes_seen(footprint.config, min(context, plan.device_context))
        on_host = plan.sizes.format.bytes_seen(footprint.config, context) - on_device
        pages = max(on_device / device_bandwidth, on_host / host_bandwidth)
        return round(1 / (device_weights / device_bandwidth + host_weights / host_bandwidth + pages), 1)

    chosen, settings = chosen or Planner(footprint, options, machine).plan(), []
    for name, format in CACHE_FORMATS.items():
        named = replace(options, kv_cache=name)
        plan = chosen if chosen and chosen.kv_cache == name else Planner(footprint, named, machine).plan()
        longest = longest_plan(footprint, replace(named, kv_placement="device"), machine)
        settings.append(
            Setting(
                kv_cache=name,
                kv_bytes_per_token=footprint.page_bytes(format) // PAGE_TOKENS,
                device_context=plan.device_context if plan else 0,
                max_context=plan.max_context if plan else 0,
                estimated_decode_empty=ceiling(plan, 0) if plan else None,
                estimated_decode_device_context=ceiling(plan, plan.device_context) if plan else None,
                estimated_decode_max_context=ceiling(plan, plan.max_context) if plan else None,
                longest_device_context=longest.max_context if longest else 0,
            )
        )
    return settings


def quantize_advice(
    config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend, options: Options, machine: Machine
) -> str | None:
    """Where float weights crowd the cache off the device: the most accurate recipe that cures it, or the usual one."""

    def planned(tensors: Mapping[str, TensorInfo]) -> Plan | None:
        return Planner(Footprint(config, tensors, backend, machine.on_cpu, machine.devices), options, machine).plan()

    wanted, now = options.context or config.context, planned(tensors)
    if now is None or now.device_context >= wanted or was_quantized(config, tensors):
        return None
    for recipe in SUGGESTED_RECIPES[: SUGGESTED_RECIPES.index(USUAL_RECIPE) + 1]:
        plan = planned(RECIPES[recipe].applied(config, tensors))
        if plan is None:
            continue
        helps = plan.device_context > now.device_context * WORTHWHILE_GAIN
        if plan.device_context >= wanted or (recipe == USUAL_RECIPE and helps):
            before, after = (format_bytes(each.device["weights"] + each.host["weights"]) for each in (now, plan))
            return (
                f"Float weights take {before} and leave the device room for {now.device_context:,} tokens. With "
                f"quantize={recipe!r} they take {after} and leave room for {plan.device_context:,} in {plan.kv_cache}."
            )
    return None


@dataclass(frozen=True)
class Refusal:
    """The message for options that do not fit."""

    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    backend: Backend
    options: Options
    machine: Machine

    def __str__(self) -> str:
        options, machine, footprint = self.options, self.machine, self._footprint(self.tensors)
        format = CACHE_FORMATS["q4" if options.kv_cache == "auto" else options.kv_cache]
        needs = [f"the weights take {format_bytes(footprint.weights)}"]
        if options.context:
            pages = format.pages_for(options.context) * footprint.page_bytes(format)
            needs.append(f"the {format.name} cache for {options.context:,} tokens {format_bytes(pages)}")
        if not machine.on_cpu:
            needs.append(f"the driver's reserve {format_bytes(reserve_for(machine.devices))}")
        room = format_bytes(machine.device_bytes) + (" of RAM" if machine.on_cpu else " on the device")
        if (count := machine.devices * machine.replicas) > 1:
            room += f" (each of {count})"
        spills = options.kv_placement != "device" and (options.context or not machine.on_cpu)
        if machine.host_bytes and (spills or (footprint.mixture and not machine.on_cpu)):
            room += f" and {format_bytes(machine.host_bytes)} on the host"
        remedies = "".join(f"\n  {remedy}" for remedy in self._remedies(footprint))
        return f"this does not fit in {room}: {', '.join(needs)}, and a step needs room too. What would fit:{remedies}"

    def _footprint(self, tensors: Mapping[str, TensorInfo]) -> Footprint:
        return Footprint(self.config, tensors, self.backend, self.machine.on_cpu, self.machine.devices)

    def _fits(self, footprint: Footprint, machine: Machine | None = None, **changes: Any) -> bool:
        plan = Planner(footprint, replace(self.options, **changes), machine or self.machine).plan()
        useful = self.options.context or min(USEFUL_CONTEXT, self.config.context)
        return plan is not None and plan.max_context >= useful

    def _remedies(self, footprint: Footprint) -> Iterator[str]:
        options, machine = self.options, self.machine
        if shorter := longest_plan(footprint, options, machine):
            yield f"context={shorter.max_context}"
        if format := next((name for name in CACHE_FORMATS if self._fits(footprint, kv_cache=name)), None):
            yield f"kv_cache={format!r}"
        if self._fits(footprint, kv_placement="auto"):
            yield "kv_placement='auto', which puts the overflow in host memory"
        elif not format and self._fits(footprint, kv_cache="q4", kv_placement="auto"):
            yield "kv_cache='q4' with kv_placement='auto', which puts the overflow in host memory"
        if footprint.mixture and self._fits(footprint, expert_placement="auto"):
            yield "expert_placement='auto', which divides the experts between the device and RAM"
        yield from self._smaller_weights(footprint)
        if not machine.on_cpu or machine.host_bytes:
            counts = reversed(range(self.config.layers + 1))
            if (layers := next((n for n in counts if self._fits(footprint, device_layers=n)), None)) is not None:
                rest = self.config.layers - layers
                yield f"device_layers={layers}" + f", which keeps the other {rest} on the host, slowly" * (rest > 0)
        if machine.devices > 1 and not machine.on_cpu:
            yield from islice(self._more_devices(), 1)
        yield self._more_memory(footprint)

    def _more_devices(self) -> Iterator[str]:
        for count in device_counts(self.config):
            wider = replace(self, machine=replace(self.machine, devices=count))
            if count > self.machine.devices and wider._fits(wider._footprint(self.tensors)):
                yield f"devices={count}"

    def _more_memory(self, footprint: Footprint) -> str:
        most = MAX_BYTES // MIB
        short = _largest(most, lambda n: not self._fits(footprint, replace(self.machine, device_bytes=n * MIB)))
        return f"memory='{short + 1}MiB', where that much is free" if short < most else "more free RAM on the host"

    def _smaller_weights(self, footprint: Footprint) -> Iterator[str]:
        """The most accurate recipe that fits; failing that, the usual one and what else it takes.

        For a mixture of experts all that fit are listed, since its files are long downloads.
        """

        @cache
        def quantized(recipe: str) -> Footprint:
            return self._footprint(RECIPES[recipe].applied(self.config, self.tensors))

        def described(recipe: str) -> str:
            size = format_bytes(quantized(recipe).weights)
            if was_quantized(self.config, self.tensors):
                return f"its {recipe.upper()} file, or quantize={recipe!r} on the float model ({size} of weights)"
            return f"quantize={recipe!r} ({size} of weights)"

        smaller = [recipe for recipe in SUGGESTED_RECIPES if quantized(recipe).weights < footprint.weights]
        fitting = (recipe for recipe in smaller if self._fits(quantized(recipe)))
        if recipes := list(islice(fitting, None if footprint.mixture else 1)):
            yield from map(described, recipes)
        elif USUAL_RECIPE in smaller:
            plan = longest_plan(quantized(USUAL_RECIPE), self.options, self.machine)
            change = f"context={plan.max_context}" if plan else self._more_memory(quantized(USUAL_RECIPE))
            yield f"{described(USUAL_RECIPE)} with {change}"
