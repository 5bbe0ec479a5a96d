"""Feeds damaged files and replies to jaxinfer's parsers, each case under a cap on CPU time and memory.

    python scripts/fuzz/run.py [TARGET...] [--seconds 60] [--first-seed 0]
    python scripts/fuzz/run.py gguf --first-seed 1234 --cases 1      # one case again

A case must work or raise a JaxinferError. Any other exception, a crash or a passed cap is a fault, and makes the exit
status 1. Cases depend only on their target and seed. Run it from a checkout, whose test data it starts from.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from jaxinfer.errors import JaxinferError

Case = Callable[[random.Random], object]
Target = Callable[[Path], AbstractContextManager[Case]]  # given an empty folder, it prepares what its cases share
FINE = ("accepted", "refused")


class Caps(NamedTuple):
    seconds: float  # of CPU time, which a busy machine does not stretch
    mib: float  # resident, above what the process held when the case began


def run_case(case: Case, seed: int) -> str:
    """One of FINE; a fault raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            case(random.Random(seed))
        except JaxinferError:
            return "refused"
    return "accepted"


def _serve(target: Target, folder: Path, pipe: Connection) -> None:
    os.environ["JAXINFER_CACHE_DIR"] = ""
    with target(folder) as case:
        pipe.send("ready")
        for seed in iter(pipe.recv, None):
            try:
                pipe.send((run_case(case, seed), ""))
            except BaseException as error:  # a panic in a Rust library is no Exception
                last = traceback.extract_tb(error.__traceback__)[-1]
                kind = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
                pipe.send((kind, traceback.format_exc()[-3000:]))


class Worker:
    """A process that runs cases, watched from outside so that native code cannot hide a hang or a crash."""

    def __init__(self, target: Target) -> None:
        context = multiprocessing.get_context("spawn")
        self.folder, (self.pipe, theirs) = tempfile.TemporaryDirectory(), context.Pipe()
        self.process = context.Process(target=_serve, args=(target, Path(self.folder.name), theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.recv()
        self.watched = psutil.Process(self.process.pid)

    def usage(self) -> Caps:
        return Caps(sum(self.watched.cpu_times()[:2]), self.watched.memory_info().rss / (1 << 20))

    def run(self, seed: int, caps: Caps) -> tuple[str, str]:
        """One of FINE or a kind of fault, and its details."""
        before = self.usage()
        self.pipe.send(seed)
        try:
            while not self.pipe.poll(0.02):
                now = self.usage()
                if now.seconds - before.seconds > caps.seconds:
                    return "too slow", f"more than {caps.seconds} s of CPU time"
                if now.mib - before.mib > caps.mib:
                    return "too large", f"more than {caps.mib} MiB"
            return self.pipe.recv()
        except (EOFError, psutil.Error):
            self.process.join()
            return "crash", f"exit code {self.process.exitcode}"

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


def fuzz(target: Target, seeds: range, seconds: float, caps: Caps) -> Iterator[tuple[int, str, str]]:
    """Each seed's outcome and details, until the cases have used `seconds` of CPU time."""
    while seeds and seconds > 0:
        with closing(Worker(target)) as worker:  # a fault may leave the process in any state, so it gets a new one
            outcome = FINE[0]
            while seeds and seconds > 0 and outcome in FINE:
                before = worker.usage().seconds
                outcome, details = worker.run(seeds[0], caps)
                seconds -= caps.seconds if outcome == "crash" else worker.usage().seconds - before
                yield seeds[0], outcome, details
                seeds = seeds[1:]


def main() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from adapter_targets import adapters
    from apis import conversations, texts
    from retrieval import pooling
    from targets import TARGETS

    TARGETS.update({target.__name__: target for target in (conversations, texts, pooling, adapters)})

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="CPU time for each target")
    parser.add_argument("--cases", type=int, default=1 << 30, help="the most for each target")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--case-seconds", type=float, default=20, help="CPU time for one case, compiling included")
    parser.add_argument("--case-mib", type=float, default=1024, help="memory for one case")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(TARGETS)}")
    seeds, faults = range(arguments.first_seed, arguments.first_seed + arguments.cases), 0
    caps = Caps(arguments.case_seconds, arguments.case_mib)
    for name in arguments.targets or TARGETS:
        outcomes: Counter[str] = Counter()
        for seed, outcome, details in fuzz(TARGETS[name], seeds, arguments.seconds, caps):
            if outcome not in (*FINE, *outcomes):
                print(f"{name}, seed {seed}: {outcome}\n{details}", file=sys.stderr, flush=True)
            outcomes[outcome] += 1
            faults += outcome not in FINE
        print(f"{name}: {outcomes.total():,} cases, {dict(outcomes)}", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
