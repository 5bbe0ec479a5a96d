"""Runs every kernel and the tiny model on each device, beside the reference."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
import psutil
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend, choose_backend, requested_backend
from jaxinfer.backends.timing import best_seconds
from jaxinfer.cpu import limits
from jaxinfer.errors import InputError, JaxinferWarning, UnsupportedError
from jaxinfer.runtime.devices import other_card_reason
from jaxinfer.tools.doctor import cases, machine, nvidia, recording, tiny_model, workloads
from jaxinfer.tools.doctor.cases import trace_route
from jaxinfer.tools.targets.cards import find_card

# Bytes that a timed program goes through: beyond the usual caches, but little for the slow reference.
TIMED_BYTES = {"cpu": 128 << 20, "xla": 16 << 20}
ACCELERATOR_TIMED_BYTES = 512 << 20


def check_machine(
    only: Sequence[str] = (), backend: str | None = None, threads: int | None = None, progress: bool | None = None
) -> dict[str, Any]:
    """Without a `backend`, each device runs all that it has, or else the reference."""
    ops, with_model = cases.select(only)
    versions, found = machine.versions(), nvidia.survey()
    versions |= {"nvidia-driver": found.gpus[0].driver} if found.gpus else {}
    report: dict[str, Any] = {"ok": False, "versions": versions, "devices": [], "advice": [], "checks": []}
    try:
        devices = machine.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when JAX_PLATFORMS leaves it no device
        devices, report["advice"] = [], [f"JAX does not start: {error or 'JAX_PLATFORMS names no device that is here'}"]
    if all(device.platform != "gpu" for device in devices):
        report["advice"] += nvidia.advice(found, versions)
    report["devices"] = [machine.describe(device) for device in devices]
    report["advice"] += [reason for device in devices if (reason := other_card_reason(device))]
    devices = [device for device in devices if not other_card_reason(device)]
    try:
        plans = list(_plans(devices, backend, threads)) if devices else []
    except UnsupportedError as error:
        plans, report["advice"] = [], [str(error), *report["advice"]]
    hidden = None if progress is None else not progress
    total = sum(len(cases.offered(ops, chosen)) + with_model for _, chosen, _ in plans)
    with tqdm(total=total, unit="row", leave=False, disable=hidden) as bar:
        for device, chosen, why in plans:
            bar.set_description(f"{chosen.name} on {machine.device_name(device)}")
            own = cases.offered(ops, chosen)
            report["checks"].append(_check_backend(device, chosen, why, own, with_model, bar.update))
    if plans and not total:
        report["advice"].append("Nothing was checked: no back end here has a kernel for the types that --only names")
    return report | {"ok": total > 0 and all(row["ok"] for check in report["checks"] for row in check["rows"])}


def _plans(
    devices: list[jax.Device], name: str | None, threads: int | None
) -> Iterator[tuple[jax.Device, Backend, str]]:
    """What to run where, and why."""
    requested, variable = requested_backend(name or "auto")
    if requested != "auto":
        backend, setting = choose_backend(name or "auto", threads), "JAXINFER_BACKEND" if variable else "--backend"
        yield from ((d, backend, f"{setting} names it") for d in devices if d.platform == backend.platform)
        return
    with warnings.catch_warnings(action="ignore", category=JaxinferWarning):  # the report gives the reason
        default = choose_backend("auto")
    for device in devices:
        usable, refusals = [], []
        for candidate in machine.kernel_backends(device):
            try:
                usable.append(choose_backend(candidate, threads if candidate == "cpu" else None))
            except UnsupportedError as error:
                refusals.append(str(error))
        for backend in usable or [Backend("xla")]:
            fit = f"it has kernels for this {device.platform.upper()}" if usable else "no faster kernels run here"
            is_default = backend.name == default.name and device.platform == default.platform
            use = "backend='auto' takes it" if is_default else f"backend='auto' takes {default.name!r} instead"
            yield device, backend, "; ".join([fit, use, *refusals])


def _memory_bandwidth(device: jax.Device, backend: Backend) -> float | None:
    """Measured on a CPU, which takes a GiB, and from the data sheet of a card that is known."""
    if backend.name == "cpu" and psutil.virtual_memory().available > 4 << 30:
        return limits.read_rate([np.ones(limits.ENOUGH_BYTES, np.uint8)], backend.threads)
    with suppress(InputError):
        return find_card(device.device_kind).bandwidth
    return None


def _check_backend(
    device: jax.Device, backend: Backend, why: str, ops: list[cases.Op], with_model: bool, advance: Callable[[], Any]
) -> dict[str, Any]:
    rows = []
    with jax.default_device(device):
        for op in ops:
            rows.append(_op_row(op, backend, device))
            advance()
        if with_model:
            rows.append(_model_row(backend, device))
            advance()
    return {
        "device": machine.device_name(device),
        "backend": backend.name,
        "description": str(backend),
        "interpreted": backend.interpreted,
        "why": why,
        "memory_bytes_per_s": _memory_bandwidth(device, backend),
        "rows": rows,
    }


@contextmanager
def new_row(name: str, **fields: Any) -> Iterator[dict[str, Any]]:
    """A row to fill in. A crash fails this row, and the others still run."""
    row = {"name": name, "ok": False, "fault": None, **fields}
    try:
        yield row
    except Exception as error:  # a compiler or a driver can fail in any way
        row["fault"] = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    row["ok"] = row["fault"] is None


_MEASURES = dict.fromkeys(("error", "limit", "same_bits", "bytes_per_s"))


def _explain(backend: Backend, route: dict[str, list[str]]) -> str:
    if backend.name == "xla":
        return "this back end is the reference"
    left = [step for step, kernels in route.items() if not kernels]
    return f"this back end leaves its {' and '.join(left)} to XLA" if left else "this back end has a kernel for it"


def _op_row(op: cases.Op, backend: Backend, device: jax.Device) -> dict[str, Any]:
    with new_row(op.name, kernels=None, why=None, **_MEASURES) as row:
        route, warned = trace_route(op, backend)
        row |= {"kernels": route, "why": "; ".join(warned) or _explain(backend, route), "limit": op.limit(backend)}
        raw = cases.unchecked(backend)
        if raw != backend and trace_route(op, raw)[0] != route:
            row["fault"] = "the check on first use turned its kernel down"
        error, same_bits = op.compare(raw)
        row |= {"error": error, "same_bits": bool(same_bits)}
        if not error <= row["limit"]:
            row["fault"] = "it disagrees with the reference"
        elif not same_bits:
            row["fault"] = "its results depend on the batch"
        if not backend.interpreted:
            work = op.work(raw, op.timed_tokens, TIMED_BYTES.get(backend.name, ACCELERATOR_TIMED_BYTES))
            row["bytes_per_s"] = workloads.bytes_per_second(work, device)
    return row


def _model_row(backend: Backend, device: jax.Device) -> dict[str, Any]:
    with new_row(cases.MODEL, comparison=None, **_MEASURES) as row:
        model = tiny_model.build(backend, device)
        result = recording.compare(model, tiny_model.reference_recording())
        row |= {"comparison": result, "error": result["worst_stage"]["error"], "limit": recording.STAGE_ERROR_LIMIT}
        row["fault"] = None if result["ok"] else "it disagrees with the reference"
        if not backend.interpreted:
            cache, token = recording.empty_cache(model, recording.TOKENS), np.zeros((1, 1), np.int32)
            layers, output = (sum(x.nbytes for x in jax.tree.leaves(part)) for part in (model.block, model.output))
            row["bytes_per_s"] = (model.config.num_loops * layers + output) / best_seconds(lambda: model(token, cache))  # type: ignore[arg-type]
    return row
