"""Times a job whose rows share an instruction: jaxinfer against llama-cpp-python's loop and llama.cpp's batched API.

All three get the same token ids, decode greedily and ignore the end of the turn. Each round has a new instruction, so
each engine computes it exactly once. Loading is not timed; jaxinfer's time includes reading and writing its files.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from speed import Worker

from jaxinfer.display import format_table
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.tools.bench.report import format_spread, spread

Prompts = list[list[int]]


class Ours:
    def __init__(self, path: Path, threads: int | None) -> None:
        from jaxinfer import LLM

        # Without speculation, since greedy text after random tokens repeats itself and would flatter it.
        self.llm = LLM(path, backend="cpu", threads=threads, kv_cache="f16", speculate="off", progress=False)

    def describe(self) -> tuple[int, list[int]]:
        """The threads, and tokens that are ordinary text."""
        tokenizer = self.llm.tokenizer
        ordinary = [token for token in range(self.llm.engine.prompts.vocab_size) if not tokenizer.is_control(token)]
        return self.llm._target.backend.threads, ordinary

    def job(self, prompts: Prompts, tokens: int) -> float:
        from jaxinfer import SamplingParams, run_batch

        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        with tempfile.TemporaryDirectory() as folder:
            rows = Path(folder, "rows.jsonl")
            rows.write_text("".join(json.dumps({"prompt": ids}) + "\n" for ids in prompts))
            began = time.perf_counter()
            summary = run_batch(self.llm, rows, Path(folder, "answers.jsonl"), params, progress=False)
            seconds = time.perf_counter() - began
        if summary.completion_tokens != tokens * len(prompts):
            raise RuntimeError(f"the job fell short: {summary}")
        return seconds


def make_prompts(ordinary: list[int], rows: int, shared: int, own: int, seed: int) -> Prompts:
    draw = random.Random(seed)
    instruction = draw.choices(ordinary, k=shared)
    return [instruction + draw.choices(ordinary, k=own) for _ in range(rows)]


def fastest(name: str, settings: list[tuple], seconds_of: Callable[[tuple], float]) -> tuple:
    seconds = {setting: seconds_of(setting) for setting in settings}
    print(f"{name}: {', '.join(f'{setting} {s:.2f} s' for setting, s in seconds.items())}", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def run(args: argparse.Namespace) -> dict:
    with ExitStack() as stack:
        ours = stack.enter_context(closing(Worker("batch_job:Ours", args.model, args.threads)))
        threads, ordinary = ours("describe")
        peer = stack.enter_context(closing(Worker("peer.job:PeerJob", args.model, threads, args.shared)))
        probe = make_prompts(ordinary, args.rows, args.shared, args.own, seed=-1000)
        ours("job", probe[:2], 2)

        def loop_seconds(prompts: Prompts, setting: tuple, timed_rows: int | None) -> float:
            timed = prompts[:timed_rows]
            instruction, rows = peer("loop", timed, args.tokens, *setting)
            return instruction + rows * len(prompts) / len(timed)

        def batched_seconds(prompts: Prompts, setting: tuple) -> float:
            return sum(peer("batched", prompts, args.tokens, *setting))

        # A few decode steps choose the attention. Repacking trades prefill against decode, so it takes a whole job.
        both, short, steps = (True, False), [ids[: args.shared + 1] for ids in probe], min(args.tokens, 4)
        attention = fastest(
            "attention", list(product(both, both)), lambda s: peer("batched", short, steps, *s, True)[1]
        )
        batched = fastest("batched", [(*attention, repack) for repack in both], lambda s: batched_seconds(probe, s))
        loop = fastest("loop", list(product(both, both)), lambda s: loop_seconds(probe, s, 1))
        engines = {
            "jaxinfer": lambda prompts: ours("job", prompts, args.tokens),
            f"llama.cpp batched (flash={batched[0]}, unified={batched[1]}, repack={batched[2]})": (
                lambda prompts: batched_seconds(prompts, batched)
            ),
            f"llama-cpp-python loop (flash={loop[0]}, repack={loop[1]})": (
                lambda prompts: loop_seconds(prompts, loop, args.loop_rows)
            ),
        }

        speeds: dict[str, list[float]] = {name: [] for name in engines}
        for turn in range(args.rounds):
            prompts = make_prompts(ordinary, args.rows, args.shared, args.own, turn)
            for name in list(engines)[:: -1 if turn % 2 else 1]:
                speeds[name].append(args.rows / engines[name](prompts))
                print(f"round {turn + 1}, {name}: {speeds[name][-1]:.3f} rows/s", file=sys.stderr)
    job = {name: getattr(args, name) for name in ("rows", "shared", "own", "tokens", "loop_rows")}
    return {"model": args.model.name, "cpu": cpu_name(), "threads": threads, **job, "rows_per_second": speeds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--shared", type=int, default=512, help="tokens in the instruction")
    parser.add_argument("--own", type=int, default=16, help="tokens that follow it in each row")
    parser.add_argument("--tokens", type=int, default=64, help="tokens that each row generates")
    parser.add_argument("--loop-rows", type=int, help="time only this many of the loop's rows, and scale; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, help="for every engine; default: one per core")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every sample here")
    args = parser.parse_args()
    if (
        min(args.rows, args.shared, args.own, args.tokens, args.rounds, 1 if args.loop_rows is None else args.loop_rows)
        < 1
    ):
        parser.error("every count must be at least 1")
    report = run(args)
    speeds = report["rows_per_second"]
    ratios = {name: [a / b for a, b in zip(speeds["jaxinfer"], each, strict=True)] for name, each in speeds.items()}
    rows = [[name, f"{statistics.median(speeds[name]):.3f}", format_spread(spread(ratios[name]))] for name in speeds]
    print(f"{report['model']} on {report['cpu']}, {report['threads']} threads\n")
    print(format_table(["Engine", "Rows/s", "jaxinfer over it"], rows))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
