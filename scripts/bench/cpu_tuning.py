"""Times decode under each tuning of the CPU kernels, for the table in jaxinfer/cpu/src/tuning.cpp.

It also gives the share of a one-thread step that further threads could not shorten.
"""

import argparse
import itertools
import random
import statistics
import time
from contextlib import closing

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="far larger than the processor's caches")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    print(cpu_name(), serial_share(args.model, args.rounds), sep="\n\n", end="\n\n", flush=True)
    print(compare_tunings(args.model, args.rounds, args.steps))


if __name__ == "__main__":
    main()
