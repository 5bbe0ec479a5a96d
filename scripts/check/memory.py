"""Holds the memory plan against what the compiler, or the operating system, says. Prints JSON.

`compiled` compiles every program of a plan for a card that need not be here. The plan, less the driver's reserve, must
be 1.00 to 1.05 times XLA's figure. `resident` fills the pool on this CPU. The plan must be within 10% of the peak.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2]))  # for `tools`

import jax
import psutil

from jaxinfer import LLM, JaxinferError, SamplingParams
from jaxinfer.cache.pool import Unit
from jaxinfer.loaders.open import describe
from jaxinfer.planner.planning import Options
from jaxinfer.runtime.programs import DECODE, FORWARD, LOGITS, SAMPLE, SCORE, Programs
from jaxinfer.tools.bench.process import cpu_name, peak_memory_gib
from jaxinfer.tools.bench.synthetic import fill_randomly
from jaxinfer.tools.targets.cards import Card, find_card
from jaxinfer.tools.targets.compiler import compile_traced
from tools.compile_report.plan import card_plan, offload_programs, plan_programs, tree_bytes


def engine_programs(programs: Programs) -> Iterator[tuple[str, Any, int]]:
    """Each program's name, its trace, and the bytes that the runner holds beside its arguments."""
    sizes, rows = programs.sizes, programs.row_counts[-1]
    stream = 4 * sizes.chunk * programs.config.width
    keys = [(SAMPLE, rows), (SCORE, rows), (LOGITS, rows)]
    if not sizes.always_uses_host:
        keys += [(FORWARD, sizes.chunk), (DECODE, rows)]
    for program, size in keys:
        yield program.name, programs.trace(program, size), 0 if program in (FORWARD, DECODE) else stream


def check_compiled(model: str, quantize: str | None, options: Options, card: Card) -> dict[str, Any]:
    description: Any = describe(model, quantize=quantize)
    plan = card_plan(card, description, options)
    programs, sizes = plan_programs(card, description, plan), plan.sizes
    lasting = jax.tree.leaves((programs.model, programs.state))
    traces = list(engine_programs(programs))
    if sizes.offloads:
        traces += offload_programs(programs, description, sizes.chunk)
    peaks = {}
    for name, traced, held in traces:
        memory = compile_traced(card, traced).memory
        # A program's arguments are the model and the pool, which all programs share, and some of its own.
        own = jax.tree.leaves(traced.args_info)
        for shared in lasting:
            twin = next((leaf for leaf in own if (leaf.shape, leaf.dtype) == (shared.shape, shared.dtype)), None)
            own = [leaf for leaf in own if leaf is not twin]
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks[name] = tree_bytes(own) + results + memory.temp_size_in_bytes + held
    planned, measured = plan.device_bytes - plan.device["reserve"], tree_bytes(lasting) + max(peaks.values())
    return {
        "card": card.name,
        "plan": plan.as_dict(),
        "bytes_beside_weights_and_cache": peaks,
        "compiled_bytes": measured,
        "ratio": planned / measured,
        "ok": 1 <= planned / measured <= 1.05,
    }


def check_resident(model: str, quantize: str | None, options: Options) -> dict[str, Any]:
    jax.devices()
    before = psutil.Process().memory_info().rss
    with LLM(model, quantize=quantize, backend="cpu", prefix_cache=False, **vars(options)) as llm:
        plan, runner, sizes = llm.plan, llm.engine.runner, llm.plan.sizes
        fill_randomly(runner, list(range(sizes.pages)))
        fill_randomly(runner, list(range(sizes.window_pages or 0)), Unit.WINDOW_PAGE)
        for row in range(1, sizes.tails if sizes.recurrent else 0):
            runner.copy_row(0, row)
        # A full step of prompts, in a full batch.
        prompts = [[row + 1] * min(-(-sizes.chunk // sizes.rows), plan.max_context - 2) for row in range(sizes.rows)]
        llm.generate(prompts, SamplingParams(max_tokens=2, ignore_eos=True))
        peak = int(peak_memory_gib() * 2**30)
    planned = plan.device_bytes + plan.host_bytes
    return {
        "cpu": cpu_name(),
        "plan": plan.as_dict(),
        "bytes_before_loading": before,
        "peak_bytes": peak,
        "bytes_after_close": psutil.Process().memory_info().rss,
        "ratio": planned / (peak - before),
        "ratio_to_whole_process": planned / peak,
        "ok": abs(planned / (peak - before) - 1) <= 0.1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["compiled", "resident"])
    parser.add_argument("model")
    parser.add_argument("--card", default="rtx5060")
    parser.add_argument("--quantize")
    for name, default in vars(Options()).items():
        kind = int if name in ("context", "device_layers", "max_batch") else str
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=default)
    args = parser.parse_args()
    options = Options(**{name: getattr(args, name) for name in vars(Options())})
    jax.config.update("jax_platforms", "cpu")
    try:
        if args.check == "compiled":
            report = check_compiled(args.model, args.quantize, options, find_card(args.card))
        else:
            report = check_resident(args.model, args.quantize, options)
    except JaxinferError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2))
    sys.exit(not report["ok"])


if __name__ == "__main__":
    main()
