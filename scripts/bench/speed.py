"""Alternates jaxinfer and llama.cpp on one GGUF file with equal threads, and prints the ratios.

Each engine lives in a process of its own, which is suspended while the other is timed. For each row llama.cpp gets
its fastest setting, found by a short search unless --peer names it. A row "A:B" sets two jaxinfer rows against each
other instead, such as depth-8192:depth-8192-f16. llama.cpp gets no prompt lookup here, so the rows that use it,
rewrite and write, are set against jaxinfer's own plain decode.
"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from jaxinfer.display import format_table, split_names
from jaxinfer.errors import JaxinferError
from jaxinfer.tools.bench.report import format_fractions, format_heading, format_spread, spread
from jaxinfer.tools.bench.rows import DECODE_STEPS, ROW_HELP, Row, in_running_order, parse_row

SHALLOW_ROWS = "prefill-512,memory,decode-1,decode-4,decode-16,start-warm,start-cold"

_runner: Any = None  # in a worker's process


def _start(factory: str, arguments: tuple[Any, ...]) -> int:
    global _runner
    _runner = resolve_name(factory)(*arguments)
    return psutil.Process().pid


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_runner, method)(*arguments)


class Worker:
    """An object in another process, which runs only while it is being called."""

    def __init__(self, factory: str, *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(_start, factory, arguments).result())
        self._process.suspend()

    def __call__(self, method: str, *arguments: Any) -> Any:
        self._process.resume()
        try:
            return self._pool.submit(_call, method, arguments).result()
        finally:
            with suppress(psutil.NoSuchProcess):
                self._process.suspend()

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.resume()
        self._pool.shutdown()


def alternate(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> tuple[list[float], list[float]]:
    """They take turns to go first, so that a drift in the machine's speed favours neither."""
    samples: tuple[list[float], list[float]] = ([], [])
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            samples[side].append((ours, theirs)[side]())
    return samples


def paired(record: dict[str, Any], baseline: str, theirs: list[float]) -> dict[str, Any]:
    """Speeds are compared as a ratio, seconds and bytes as a difference."""
    pairs = list(zip(record["jaxinfer"]["samples"], theirs, strict=True))
    speeds = record["unit"] == "tokens/s"
    outcome = spread([a / b if speeds else a - b for a, b in pairs])
    return {**record, "against": baseline, "baseline": spread(theirs), "ratio" if speeds else "difference": outcome}


def against_peer(row: Row, ours: Worker, peer: Worker, setting: str | None, rounds: int) -> dict[str, Any]:
    prompt = ours("text_prompt", row) if row.needs_text else None
    tried = {} if setting else peer("fastest_setting", row, prompt)
    setting = setting or next(iter(tried))
    mine, theirs = alternate(lambda: ours("measure", row), lambda: peer("measure", row, setting, prompt), rounds)
    peer("release")
    return paired(ours("record", row, mine), f"llama.cpp {setting}", theirs) | {"peer_settings_tried": tried}


def against_self(row: Row, other: Row, ours: Worker, twin: Worker, rounds: int) -> dict[str, Any]:
    mine, theirs = alternate(lambda: ours("measure", row), lambda: twin("measure", other), rounds)
    return paired(ours("record", row, mine), f"jaxinfer {other.name}", theirs)


def table_row(record: dict[str, Any]) -> list[str]:
    outcome = format_spread(record["ratio"]) if "ratio" in record else format_spread(record["difference"], "+")
    medians = (f"{record[side]['median']:.2f}" for side in ("jaxinfer", "baseline"))
    return [record["row"], record["unit"], *medians, outcome, *format_fractions(record), record["against"]]


def compared_rows(entry: str) -> list[Row]:
    """One row to set against llama.cpp, or two to set against each other."""
    rows = [parse_row(name) for name in entry.split(":", 1)]
    if len(rows) == 1 and rows[0].speculate:
        rows.append(parse_row(f"{rows[0].name}-plain"))
    return rows


def run(args: argparse.Namespace) -> dict[str, Any]:
    comparisons = [compared_rows(entry) for entry in split_names(args.rows)]
    pinned = {row.lower(): setting for row, _, setting in (entry.rpartition("=") for entry in split_names(args.peer))}
    if unknown := set(pinned) - {"", *(rows[0].name for rows in comparisons)}:
        sys.exit(f"--peer names rows that are not in --rows: {', '.join(sorted(unknown))}")
    order = in_running_order(rows[0] for rows in comparisons)
    comparisons.sort(
        key=lambda rows: (rows[0].kind != "memory", order.index(rows[0]))
    )  # other rows would raise the peak

    with ExitStack() as stack:

        def start_jaxinfer() -> Worker:
            options = {"backend": "cpu", "threads": args.threads, "progress": False}
            return Worker("jaxinfer.tools.bench.runner:Runner", str(args.model), args.steps, options)

        ours = stack.enter_context(closing(start_jaxinfer()))
        ours("choose", [row for rows in comparisons for row in rows], True)
        report = {**ours("describe"), "rows": []}
        peer = stack.enter_context(closing(Worker("peer.rows:PeerRunner", args.model, report["threads"], args.steps)))
        peer("check_settings", list(pinned.values()))
        for row, *other in comparisons:
            if other:
                with closing(start_jaxinfer()) as twin:
                    record = against_self(row, other[0], ours, twin, row.rounds(args.rounds))
            else:
                record = against_peer(row, ours, peer, pinned.get(row.name, pinned.get("")), row.rounds(args.rounds))
            print(" | ".join(table_row(record)), file=sys.stderr)
            report |= ours("describe")  # the limits are measured with the rows
            report["rows"].append(record)
            if args.json:  # after every row, so that an interrupted run keeps its figures
                args.json.write_text(json.dumps(report, indent=2))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--rows", nargs="+", default=[SHALLOW_ROWS], help=f"{ROW_HELP}; default: %(default)s")
    parser.add_argument(
        "--peer",
        nargs="+",
        default=[],
        metavar="[ROW=]SETTING",
        help="llama.cpp's setting for one row or the rest: f16, q8_0 or q4_0, with +flash, +unified, +mmap, +norepack",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=DECODE_STEPS, help="tokens per sequence in decode and depth rows")
    parser.add_argument("--threads", type=int, help="for both engines; default: one per core")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every sample here")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    try:
        report = run(args)
    except JaxinferError as error:
        sys.exit(f"error: {error}")
    header = ["Row", "Unit", "jaxinfer", "Baseline", "Ratio or difference", "Of read bandwidth", "Of integer peak"]
    print(format_heading(report), format_table([*header, "Against"], list(map(table_row, report["rows"]))), sep="\n\n")


if __name__ == "__main__":
    main()
