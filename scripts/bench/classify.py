"""Times `classify` against the prefill of the same prompts, which is `chat` with max_tokens=1. The two take turns.

Every row of every run has new random words, so the prefix cache saves neither side anything.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from jaxinfer import LLM, SamplingParams
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.tools.bench.report import format_spread, spread

LABELS = ["billing", "refund request", "bug report", "feature request", "account access", "shipping", "spam", "other"]
WORDS = "the order was late and my card did not work when I tried to pay for a new plan so please help me with it"
Rows = list[list[dict[str, str]]]


def make_rows(llm: LLM, count: int, tokens: int, draw: random.Random) -> Rows:
    """Their lengths vary by a page around `tokens`, so that they end at every place in one."""
    rows = []
    for _ in range(count):
        wanted, words = tokens + draw.randrange(-32, 32), []
        while True:
            words += draw.choices(WORDS.split(), k=2)
            messages = [{"role": "user", "content": f"{' '.join(words)}\n\nWhich is this: {', '.join(LABELS)}?"}]
            if len(llm.tokenizer.encode(llm.render(messages), special=True)) >= wanted:
                break
        rows.append(messages)
    return rows


def seconds(call: Callable[[Rows], list[Any]], rows: Rows) -> float:
    began = time.perf_counter()
    if errors := [outcome.error for outcome in call(rows) if outcome.error]:
        raise SystemExit(f"error: {errors[0]}")
    return time.perf_counter() - began


def measure(llm: LLM, rows: int, tokens: int, rounds: int) -> dict[str, list[float]]:
    calls: dict[str, Callable[[Rows], list[Any]]] = {
        "prefill": lambda some: llm.chat(some, SamplingParams(max_tokens=1, temperature=0)),
        "classify": lambda some: llm.classify(some, LABELS),
    }
    draw, times = random.Random(0), {name: list[float]() for name in calls}
    for call in calls.values():  # scoring compiles on first use
        seconds(call, make_rows(llm, 1, tokens, draw))
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds(call, make_rows(llm, rows, tokens, draw)))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--kv-cache", default="f16")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=300, help="in a prompt, on average")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.rows, args.tokens, args.rounds) < 1:
        parser.error("every count must be at least 1")
    with LLM(args.model, quantize=args.quantize, kv_cache=args.kv_cache, progress=False) as llm:
        times = measure(llm, args.rows, args.tokens, args.rounds)
        print(f"{args.model} on {cpu_name()}, {llm._target.backend}, {args.kv_cache} cache")
    for name, each in times.items():
        print(f"{name}: {format_spread(spread(each))} s, {args.rows / statistics.median(each):.1f} rows/s")
    ratios = [whole / prefill for whole, prefill in zip(times["classify"], times["prefill"], strict=True)]
    print(f"classify over prefill: {format_spread(spread(ratios))}")


if __name__ == "__main__":
    main()
