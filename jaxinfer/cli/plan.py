"""`jaxinfer plan`: what fits, from the header alone."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxinfer.cli.options import JsonFlag, ModelArgument, ModelFlags
from jaxinfer.errors import InputError, warn_once

if TYPE_CHECKING:
    from jaxinfer.planner.advice import Setting
    from jaxinfer.planner.memory_plan import Plan

CARD_BANDWIDTH, RAM_BANDWIDTH = 448.0, 40.0  # GB/s: an RTX 2070 or 5060, and two channels of DDR4


def plan(
    model: ModelArgument,
    host_memory: Annotated[str | None, Option(help="RAM beside the card. Default: what is free here.")] = None,
    bandwidth: Annotated[float | None, Option(help="The device's GB/s. Default: 448 for a card, 40 for a CPU.")] = None,
    as_json: JsonFlag = False,
    *,
    loading: ModelFlags,
) -> None:
    """Show what fits, without reading weights. --memory describes a card, which need not be here."""
    from jaxinfer.backends.dispatch import BACKENDS, Backend, choose_backend
    from jaxinfer.engine.drafts.planning import DraftPlanner
    from jaxinfer.engine.startup import probe_groups, with_adapters
    from jaxinfer.loaders.open import describe
    from jaxinfer.loaders.shares import check_count
    from jaxinfer.lora.served import ServedAdapters
    from jaxinfer.planner import budget
    from jaxinfer.planner.advice import compare_settings, quantize_advice
    from jaxinfer.planner.footprint import Footprint
    from jaxinfer.planner.planning import Machine, Options
    from jaxinfer.planner.search import Planner
    from jaxinfer.runtime.devices import choose_devices, count_devices
    from jaxinfer.sources.files import format_bytes

    if bandwidth is not None and not 0 < bandwidth < math.inf:
        raise InputError(f"--bandwidth {bandwidth} must be a positive number of GB/s")
    described = describe(model, quantize=loading.quantize, revision=loading.revision)
    config = described.config
    names = {field.name for field in dataclasses.fields(Options)}
    options = Options(**{name: value for name, value in loading.given().items() if name in names}).checked(config)
    kind = (loading.backend or "auto").strip().lower()
    devices, replicas = count_devices(loading.devices, loading.replicas)
    check_count(config, devices)
    if options.memory is not None and kind in BACKENDS and kind not in ("cpu", "xla") and not Backend(kind).interpreted:
        backend = Backend("gpu" if kind == "auto" else kind)
        machine = Machine(False, budget.parse_bytes(options.memory), budget.free_host_bytes())
        machine = machine.shared_by(devices, replicas)
    else:
        budget.claim_device_memory(options.memory, devices, replicas)
        backend = choose_backend(kind, loading.threads)
        machine = probe_groups(backend, options.memory, choose_devices(devices, replicas, backend.platform))
    if host_memory is not None:
        machine = dataclasses.replace(machine, host_bytes=budget.parse_bytes(host_memory, "host_memory"))
        machine = machine.shared_by(devices, replicas)
    described = with_adapters(described, backend, ServedAdapters.read(loading.given().get("lora"), config), devices)
    tensors = described.tensors
    footprint = Footprint(config, tensors, backend, machine.on_cpu, devices)
    planned_for = machine
    if host_memory is None and options.memory and options.context and not machine.on_cpu and devices == 1:
        # The card may be another machine's, so this one's RAM is a reason to warn and not to refuse.
        roomy = dataclasses.replace(machine, host_bytes=budget.MAX_BYTES)
        if not Planner(footprint, options, machine).plan() and Planner(footprint, options, roomy).plan():
            warn_once(f"this plan needs more host memory than the {format_bytes(machine.host_bytes)} usable here")
            planned_for = roomy
    planner = DraftPlanner(described, loading.quantize, backend, options, planned_for)
    speculation = planner.plan(loading.speculate or "auto")
    chosen, compared = speculation.plan, (footprint, options, planned_for)
    if speculation.trained:
        compared = planner.footprint(speculation.trained), planner.on_device, planned_for
    elif speculation.small:
        compared = footprint, options, planner.beside(speculation.small[1])
    speed = bandwidth or (RAM_BANDWIDTH if machine.on_cpu else CARD_BANDWIDTH)
    host_speed = speed if machine.on_cpu else RAM_BANDWIDTH
    settings = compare_settings(*compared, speed * 1e9, host_speed * 1e9, chosen)
    (own,) = (setting for setting in settings if setting.kv_cache == chosen.kv_cache)
    advice = quantize_advice(config, tensors, backend, options, planned_for)
    if as_json:
        rows = [dataclasses.asdict(setting) for setting in settings]
        more = {"estimated_decode": own.estimated_decode_max_context, "advice": advice, "settings": rows}
        print(json.dumps({"backend": backend.name, **chosen.as_dict(), **more}))
        return
    print(f"{model} on {backend.name}: {chosen}\n{_speeds(own)}")
    if advice:
        print(advice)
    if footprint.mixture:
        on_device, on_host = map(format_bytes, footprint.read_per_token(chosen.sizes))
        print(
            f"A token uses {footprint.mixture.used} of each layer's {footprint.mixture.experts} experts, and reads "
            + (f"{on_device} on the device and {on_host} in RAM." if chosen.host_expert_layers else f"{on_device}.")
        )
    if chosen.state_bytes:
        print(
            f"Each sequence holds {format_bytes(chosen.state_bytes)} of recurrent state or windows, whatever its "
            f"length. The cache counts that for a full batch, and for {chosen.snapshots} snapshots of shared prefixes."
        )
    if chosen.left_in_file:
        print(f"The per-layer embeddings ({format_bytes(chosen.left_in_file)}) are read from the file, row by row.")
    print(f"\n{_accounts(chosen)}\n\n{_table(settings)}\n")
    print("The last column is the longest --context that stays on the device, with the smallest batch and step.")
    print(f"Speeds are estimates: the ceiling for one sequence at {speed:g} GB/s (--bandwidth).")
    if chosen.draft:
        print("They leave out what the draft gains, which depends on how many of its guesses are right.")
    if devices > 1:
        print(
            f"Bytes and bandwidth are those of each of the {devices} devices; exchanges between them are not counted."
        )
    if machine.host_bytes and planned_for is machine:
        each = ", for each replica" if replicas > 1 else ""
        print(f"The host counts as {format_bytes(machine.host_bytes)} (--host-memory) at {host_speed:g} GB/s{each}.")


def _speeds(own: "Setting") -> str:
    speeds = {
        own.max_context: own.estimated_decode_max_context,
        own.device_context: own.estimated_decode_device_context,
    }
    filled = [f"{speed} at {context:,} tokens" for context, speed in sorted(speeds.items()) if context]
    return f"Estimated tokens/s: {own.estimated_decode_empty} with an empty cache, {', '.join(filled)}."


def _columns(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)


def _accounts(chosen: "Plan") -> str:
    def line(label: str, account: Mapping[str, int]) -> list[str]:
        counts = [*(account.get(name, 0) for name in chosen.device), sum(account.values())]
        return [label, *(f"{count / 2**20:,.1f}" if count else "-" for count in counts)]

    return _columns([["MiB", *chosen.device, "total"], line("device", chosen.device), line("host", chosen.host)])


def _table(settings: "Sequence[Setting]") -> str:
    rows = [
        ["", "bytes", "context on", "whole", "estimated tokens/s:", "device", "whole", "longest on"],
        ["cache", "per token", "the device", "context", "empty cache", "full", "context", "the device"],
    ]
    for setting in settings:
        name, *numbers = dataclasses.astuple(setting)
        rows.append([name, *(f"{number:,}" if number else "-" for number in numbers)])
    return _columns(rows)
