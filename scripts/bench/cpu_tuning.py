"""Times decode under each tuning of the CPU kernels, for the table in jaxinfer/cpu/src/tuning.cpp.

It also gives the share of a one-thread step that further threads could not shorten, and on Linux the speed that is
left when one core is slower.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import time
from contextlib import closing

import psutil

from jaxinfer import LLM, SamplingParams
from jaxinfer.cpu.limits import shared_seconds
from jaxinfer.cpu.tuning import tuned
from jaxinfer.display import format_table
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.tools.bench.report import format_spread, spread
from jaxinfer.tools.bench.rows import parse_row
from jaxinfer.tools.bench.runner import Runner

CANDIDATES = list(itertools.product((1, 2, 4), (512, 2048, 4096)))
ROWS = "decode-1", "decode-4"
BURST_SECONDS = 1e-4  # far shorter than a kernel, so that the core seems slow and not absent


def compare_tunings(model: str, rounds: int, steps: int) -> str:
    """Each speed is set against the mean of its round, which cancels the machine's drift."""
    ratios = {candidate: {name: [] for name in ROWS} for candidate in CANDIDATES}
    with closing(Runner(model, steps, {"backend": "cpu"})) as runner:
        for name, _ in itertools.product(ROWS, range(rounds)):
            speeds = {}
            for candidate in random.sample(CANDIDATES, len(CANDIDATES)):
                with tuned(*candidate) as usual:
                    speeds[candidate] = runner.time_row(parse_row(name))
            for candidate, speed in speeds.items():
                ratios[candidate][name].append(speed / statistics.mean(speeds.values()))
    rows = [
        [*map(str, candidate), *(format_spread(spread(r)) for r in ratios[candidate].values())] for candidate in ratios
    ]
    table = format_table(["Streams", "Distance", *ROWS], rows)
    return f"{table}\n\nThe table gives this processor {usual.streams} streams and a distance of {usual.distance}."


def serial_share(model: str, rounds: int) -> str:
    """Python, dispatch, XLA's own operations and the kernels' preparations, over a whole `generate` call."""
    params, shares = SamplingParams(max_tokens=32, temperature=0.7, ignore_eos=True), []
    with LLM(model, backend="cpu", threads=1, speculate="off", progress=False) as llm:
        for _ in range(1 + rounds):
            start, shared = time.perf_counter(), shared_seconds()
            llm.generate([0], params)
            shares.append(100 * (1 - (shared_seconds() - shared) / (time.perf_counter() - start)))
    return f"Serial share of a one-thread step, in percent: {format_spread(spread(shares[1:]))}"


def slow_a_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    while True:
        time.sleep(BURST_SECONDS)
        end = time.perf_counter() + BURST_SECONDS
        while time.perf_counter() < end:
            pass


def with_a_slower_core(model: str, rounds: int, steps: int) -> str:
    """Another process takes a part of one core, in short bursts."""
    child = multiprocessing.get_context("spawn").Process(target=slow_a_core, daemon=True)
    with closing(Runner(model, steps, {"backend": "cpu"})) as runner, closing(child):
        child.start()
        rival, rows = psutil.Process(child.pid), []
        try:
            for row in map(parse_row, ("prefill-128", "decode-1", "decode-16")):
                runner.time_row(row)
                kept, taken = [], []
                for _ in range(rounds):
                    rival.suspend()
                    alone = runner.time_row(row)
                    rival.resume()
                    rival.cpu_percent()
                    kept.append(runner.time_row(row) / alone)
                    taken.append(rival.cpu_percent() / 100)
                lost = statistics.median(taken)
                bounds = 1 - lost, 1 - lost / runner.backend.threads
                rows.append([row.name, format_spread(spread(kept)), *(f"{bound:.2f}" for bound in bounds)])
        finally:
            child.kill()
            child.join()
    return format_table(["With a slower core", "Speed kept", "With equal shares", "At best"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="far larger than the processor's caches")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    print(cpu_name(), serial_share(args.model, args.rounds), sep="\n\n", end="\n\n", flush=True)
    print(compare_tunings(args.model, args.rounds, args.steps))
    if hasattr(os, "sched_setaffinity"):
        print("\n" + with_a_slower_core(args.model, args.rounds, args.steps))


if __name__ == "__main__":
    main()
