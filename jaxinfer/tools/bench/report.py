"""Benchmark results as records, a table and a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxinfer.display import format_table, save_plot


def spread(samples: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples), "samples": list(samples)}


def format_spread(figures: dict[str, Any], sign: str = "") -> str:
    median, low, high = (f"{figures[key]:{sign}.2f}" for key in ("median", "min", "max"))
    return median if len(figures["samples"]) == 1 else f"{median} ({low} to {high})"


def format_fractions(record: dict[str, Any]) -> list[str]:
    return [f"{record[key]:.0%}" if key in record else "-" for key in ("of_read_bandwidth", "of_integer_peak")]


def format_heading(report: dict[str, Any]) -> str:
    model = report["model"] + (" (random weights)" if report["random_weights"] else "")
    lines = [f"{model} on {report['device']}, back end {report['backend']}"]
    if limits := report["limits"]:
        read, multiply = limits["bytes_per_s"] / 1e9, limits["macs_per_s"] / 1e9
        lines.append(f"The machine reads {read:.1f} GB/s and peaks at {multiply:.0f} G integer multiply-adds/s.")
    return "\n".join([*lines, "Figures are medians, with the range over the rounds."])


def format_report(report: dict[str, Any]) -> str:
    rows = [[row["row"], row["unit"], format_spread(row["jaxinfer"]), *format_fractions(row)] for row in report["rows"]]
    header = ["Row", "Unit", "jaxinfer", "Of read bandwidth", "Of integer peak"]
    return f"{format_heading(report)}\n\n{format_table(header, rows)}"


def plot_report(report: dict[str, Any], path: Path) -> None:
    """Decode speed against depth, for each cache format, and against the number of sequences."""

    def draw(axes: Any, rows: list[dict[str, Any]], key: str, label: str) -> None:
        rows = sorted(rows, key=lambda row: row[key])
        median, low, high = ([row["jaxinfer"][figure] for row in rows] for figure in ("median", "min", "max"))
        positions = [row[key] for row in rows]
        axes.plot(positions, median, "o-", label=label)
        axes.fill_between(positions, low, high, alpha=0.2)

    batches = [row for row in report["rows"] if row["kind"] == "decode"]
    shallow = [row for row in batches if row["sequences"] == 1]
    deep = [row for row in report["rows"] if row["kind"] == "depth"] + shallow
    with save_plot(path, format_heading(report).splitlines()[0], panels=2) as (by_depth, by_batch):
        for kv_cache in sorted({row["kv_cache"] for row in deep}):
            draw(by_depth, [row for row in deep if row["kv_cache"] == kv_cache], "depth", f"{kv_cache} cache")
        draw(by_batch, batches, "sequences", "")
        by_depth.set(xlabel="Depth (tokens)", ylabel="Decode (tokens/s)", ylim=(0, None))
        by_batch.set(xlabel="Sequences", ylabel="Decode, all sequences (tokens/s)", ylim=(0, None))
        if deep:
            by_depth.legend()
