"""The doctor's findings as text and as JSON."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

from jaxinfer.display import format_table
from jaxinfer.sources.files import format_bytes

Report = dict[str, Any]


def to_json(report: Report) -> str:
    """JSON has no NaN or infinity, so such an error is null."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if math.isfinite(value) else "not finite"


def _verdict(rows: list[Report], success: str) -> Iterator[str]:
    failed = [row for row in rows if not row["ok"]]
    yield from (f"FAILED: {row['name']}: {row['fault']}" for row in failed)
    yield f"{len(failed)} of {len(rows)} rows failed." if failed else success


def _place(entry: Report) -> str:
    return {
        "embedding": "the embedding",
        "layer": f"layer {entry['layer']} of pass {entry['pass']}",
        "norm": f"the norm that ends pass {entry['pass']}",
        "output": "the output matrix",
    }[entry["stage"]]


def _comparison_lines(result: Report) -> Iterator[str]:
    limits, worst, first = result["limits"], result["worst_stage"], result["first_divergence"]
    yield f"Mean KL: {_number(result['mean_kl'])} (limit {limits['mean_kl']})"
    yield f"Top-token agreement: {result['top_token_agreement']:.1%} (at least {limits['top_token_agreement']:.0%})"
    yield f"Largest error of a stage: {_number(worst['error'])} in {_place(worst)} (limit {limits['stage_error']})"
    where = first and f"{_place(first)}, counting from 0, with an error of {_number(first['error'])}"
    yield f"First divergence: {where or 'none in any one stage'}"


def _device_line(device: Report) -> str:
    memory, capability = device["memory_bytes"], device.get("compute_capability")
    parts = memory and format_bytes(memory), capability and f"compute capability {capability}", device.get("runtime")
    return f"{device['name']}: {', '.join(filter(None, (device['kind'], *parts)))}"


def _kernel_list(kernels: list[str]) -> str:
    """["Pallas append", "Pallas attend"] as "Pallas append + attend"."""
    return " + ".join([*kernels[:1], *(kernel.partition(" ")[2] for kernel in kernels[1:])]) or "XLA"


def _route_lines(rows: list[Report]) -> Iterator[str]:
    """Formats that take the same route share a line."""
    routed = [row for row in rows if row.get("kernels")]
    for (op, route, why), same in itertools.groupby(
        routed, lambda r: (r["name"].split(":")[0], r["kernels"], r["why"])
    ):
        formats = ", ".join(row["name"].partition(":")[2] for row in same)
        decode, prefill = (_kernel_list(route[step]) for step in ("decode", "prefill"))
        kernels = decode if decode == prefill else f"{decode} in decode, {prefill} in prefill"
        yield f"  {op}{f' ({formats})' if formats else ''}: {kernels}; {why}"


def _cells(row: Report) -> list[str]:
    same_bits = {True: "yes", False: "no", None: ""}[row["same_bits"]]
    rate = f"{row['bytes_per_s'] / 1e9:.1f}" if row["bytes_per_s"] else ""
    return [row["name"], _number(row["error"]), _number(row["limit"]), same_bits, rate, "ok" if row["ok"] else "FAILED"]


def _check_lines(check: Report) -> Iterator[str]:
    yield f"\nBack end {check['description']} on {check['device']}: {check['why']}"
    yield from _route_lines(check["rows"])
    header = "Row", "Error", "Limit", "Same bits in any batch", "GB/s", "Result"
    yield "\n" + format_table(header, [_cells(row) for row in check["rows"]]) + "\n"
    if check["interpreted"]:
        yield "Interpreted: this checks the kernels' arithmetic, and neither their compiler nor their speed."
    if check["backend"] == "xla" and check["device"].startswith("cpu"):
        yield "These rows compare the reference with itself, so they show little more than that it runs."
    if bandwidth := check["memory_bytes_per_s"]:
        yield f"This device's memory delivers {bandwidth / 1e9:.1f} GB/s."
    for row in check["rows"]:
        if row.get("comparison"):
            yield "The tiny looped model against the reference:"
            yield from (f"  {line}" for line in _comparison_lines(row["comparison"]))
    yield from _verdict(check["rows"], f"All {len(check['rows'])} rows agree with the reference.")


def machine_lines(report: Report) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield from map(_device_line, report["devices"])
    for check in report["checks"]:
        yield from _check_lines(check)
    if report["advice"]:
        yield "\n" + "\n  ".join(["To fix:", *report["advice"]])


def target_lines(report: Report) -> Iterator[str]:
    yield f"Back end {report['backend']}, {report['proof']} for {report['target']} and not run:"
    for row in report["rows"]:
        yield f"  {row['name']}: {_kernel_list(row['kernels']) if row['ok'] else 'FAILED'}"
    yield from _verdict(report["rows"], f"All {len(report['rows'])} programs {report['proof']}.")


def saved_lines(report: Report) -> Iterator[str]:
    yield f"Recorded {report['tokens']} tokens of {report['model']} (hash {report['hash']})"
    yield f"on {report['backend']}, {report['device']}, in {report['file']} ({format_bytes(report['bytes'])})."
    if not report["ok"]:
        yield "FAILED: the logits are not finite. Comparing this file on a sound machine shows where that begins."


def compared_lines(report: Report) -> Iterator[str]:
    for title, origin in (("Saved", report["saved"]), ("Here", report["here"])):
        yield f"{title}: {origin['model']} (hash {origin['hash']}) on {origin['backend']}, {origin['device']}"
    yield f"Model hash: {'the same' if report['same_model'] else 'DIFFERENT, so these are not copies of one model'}"
    yield from _comparison_lines(report)
    agreement = "the same bit for bit" if report["same_bits"] else "within the tolerance"
    yield f"The logits of {report['tokens']} tokens are {agreement}." if report["ok"] else "FAILED: they do not agree."
