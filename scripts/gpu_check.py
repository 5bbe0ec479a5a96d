"""Checks and times the GPU kernels on this machine's card, and writes a report. It needs no network and no model.

With `--backend interpret` or `interpret-mosaic` it runs on tiny sizes without a card, and its times mean nothing.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from build_random_model import SHAPES, Shape, build
from jax import lax

from jaxinfer import LLM, JaxinferError, SamplingParams
from jaxinfer.bench.rows import parse_row, random_prompts
from jaxinfer.bench.suite import run_suite
from jaxinfer.config import CACHE_FORMATS, ModelConfig
from jaxinfer.ops import RaggedBatch, gpu, gpu_checks, gpu_tuner
from jaxinfer.ops.dispatch import Backend, choose_backend
from jaxinfer.ops.timing import best_seconds
from jaxinfer.quant.formats import FORMATS
from jaxinfer.quant.kv import abstract_pool
from jaxinfer.targets.cards import find_card

# Tokens a second at Q4_K_M, as llama.cpp's users published them, by model and row of the benchmark.
PUBLISHED = {
    "nanbeige": {
        "prefill-302": "2,460 (RTX 5060)",
        "prefill-9221": "1,990 (RTX 5060)",
        "depth-500": "63 (RTX 5060, q4_0 cache)",
        "depth-2200": "47 (RTX 5060, q4_0 cache)",
        "depth-10000": "20 (RTX 5060, q4_0 cache)",
        "depth-12000": "16 (RTX 5060, q4_0 cache)",
    },
    "llama3-8b": {"decode-1": "40 (RTX A2000 6 GB)"},
    "mistral-7b": {"prefill-436": "617 (RTX 2070, weights on the host)", "decode-1": "about 40 (RTX 2070, mistral.rs)"},
}
Table = Iterator[tuple[Any, ...]]  # its heading, then its rows; a cell that begins with "FAILED" fails the run


@dataclass(frozen=True)
class Scale:
    shape: Shape
    layers: int  # of a timed stack
    batches: tuple[int, ...]
    depths: tuple[int, ...]
    rows: tuple[str, ...]  # of the benchmark


TINY = Scale(Shape("Tiny", "llama", 1, 256, 256, 2, 512, 256, 1e4, 1), 2, (1,), (130,), ("depth-70",))


@dataclass
class Run:
    backend: Backend
    scale: Scale
    options: argparse.Namespace
    model: Callable[[], str]

    @property
    def tuning(self) -> gpu.Tuning:
        return self.backend.tuning or gpu.default_tuning(self.backend.name)


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


@lru_cache
def measured_bandwidth() -> float:
    data = jnp.ones(1 << (28 if jax.default_backend() == "gpu" else 20), jnp.int32)
    return data.nbytes / best_seconds(partial(jax.jit(jnp.sum), data))


def share_of_card(bytes_per_second: float) -> str:
    """Of the data sheet's bandwidth, if the card is a described one."""
    with suppress(JaxinferError):
        return f"{bytes_per_second / find_card(jax.devices()[0].device_kind).bandwidth:.0%}"
    return f"{bytes_per_second / measured_bandwidth():.0%} of a plain read"


def kernels(run: Run) -> Table:
    """Kernels against the reference"""
    yield "Kernel", "Share of the allowed error", "Accurate", "Same bits in decode and prefill"
    group, dim = run.scale.shape.heads // run.scale.shape.kv_heads, run.scale.shape.head_dim
    checks = {f"{name} matmul": partial(gpu_checks.check_matmul, FORMATS[name]) for name in run.options.formats}
    for name in run.options.caches:
        checks[f"{name} attention"] = partial(gpu_checks.check_attention, CACHE_FORMATS[name], group, dim)
    with ThreadPoolExecutor(4) as workers:
        for name, job in [(name, workers.submit(check, run.tuning)) for name, check in checks.items()]:
            if error := job.exception():
                yield name, "", f"FAILED: {str(error).strip()[:200]!r}", ""
            else:
                yield name, f"{job.result().error:.2f}", verdict(job.result().passed), verdict(job.result().same_bits)


def tiles(run: Run) -> Table:
    """Tuned tiles"""
    yield "Step", "Before", "After"
    before, shape = run.tuning, run.scale.shape
    after = gpu_tuner.tune(before, run.scale.layers, shape.width, shape.ffn_width, max(*run.scale.batches, 33))
    run.backend = replace(run.backend, tuning=after)
    yield from (("decode", before.decode, after.decode), ("prefill", before.prefill, after.prefill))


def matmul(run: Run) -> Table:
    """Matmul by batch, on the shape of the feed-forward network's last matrix"""
    yield "Weights", "Tokens", "µs", "GB/s", "Of the bandwidth", "Of dense f16's GB/s", "Dense f16, µs"
    rows, columns, layers = run.scale.shape.width, run.scale.shape.ffn_width, run.scale.layers
    keys = jax.random.split(jax.random.key(0), max(layers // 4, 1))
    dense = [jax.random.normal(key, (rows, columns), jnp.float16) for key in keys]
    products = jax.jit(lambda x, dense: [jnp.dot(x, matrix.T) for matrix in dense])
    baselines = {
        tokens: best_seconds(partial(products, jnp.ones((tokens, columns), jnp.float16), dense)) / len(dense)
        for tokens in run.scale.batches
    }
    for name in [name for name in run.options.formats if name in ("Q4_K", "Q6_K")] or run.options.formats[:1]:
        weight = gpu_tuner.weight_stack(FORMATS[name], layers, rows, columns, run.tuning)
        for tokens, baseline in baselines.items():
            seconds = best_seconds(gpu_tuner.through_layers(weight, tokens, run.tuning)) / layers
            rate = rows * FORMATS[name].row_bytes(columns) / seconds
            shares = share_of_card(rate), f"{rate * baseline / dense[0].nbytes:.0%}"
            yield name, tokens, f"{seconds * 1e6:.0f}", f"{rate / 1e9:.0f}", *shares, f"{baseline * 1e6:.0f}"


def attention_seconds(run: Run, config: ModelConfig, cache: str) -> Iterator[float]:
    """One layer's decode at each depth. The time does not depend on what the pages hold."""
    pages = CACHE_FORMATS[cache].pages_for(max(run.scale.depths) + 1)
    pool = jax.tree.map(jnp.ones_like, abstract_pool(config, CACHE_FORMATS[cache], pages, 1))
    q, k = (jnp.ones((1, heads, config.head_dim)) for heads in (config.heads, config.kv_heads))

    @partial(jax.jit, donate_argnums=0)
    def layers(pool: Any, batch: RaggedBatch) -> Any:
        def layer(slot: jax.Array, state: Any) -> Any:
            return run.backend.kernels.attention(state[0], (k, k), state[1], batch, slot, None, 0.1)[::2]

        return lax.fori_loop(0, config.layers, layer, (q, pool))

    def decode(batch: RaggedBatch) -> jax.Array:
        nonlocal pool
        out, pool = layers(pool, batch)
        return out

    table = np.random.default_rng(0).permutation(pages)[None]
    for depth in run.scale.depths:
        batch = RaggedBatch(*(jnp.asarray(field, jnp.int32) for field in ([0, 1], [depth], table, [0])))
        yield best_seconds(partial(decode, batch)) / config.layers


def attention(run: Run) -> Table:
    """Attention by depth, for one token in one layer"""
    yield "Cache", "Depth", "µs", "GB/s", "Of the bandwidth", "Of the f16 cache's time"
    shape, baseline = run.scale.shape, {}
    config = ModelConfig("", 1, 1, 1, run.scale.layers // 2, shape.heads, shape.kv_heads, shape.head_dim, 1, 0, ())
    for cache in dict.fromkeys(["f16", *run.options.caches]):
        for depth, seconds in zip(run.scale.depths, attention_seconds(run, config, cache), strict=True):
            rate = depth * CACHE_FORMATS[cache].bytes_per_token(config) / config.layers / seconds
            relative = seconds / baseline.setdefault(depth, seconds)
            yield cache, depth, f"{seconds * 1e6:.0f}", f"{rate / 1e9:.0f}", share_of_card(rate), f"{relative:.0%}"


def invariance(run: Run) -> Table:
    """The engine's answers, alone and in a batch"""
    yield "Prompt tokens", "Same tokens and logprobs"
    settings = {"kv_cache": "q4", "speculate": False, "max_batch": 16, "prefix_cache": False, "progress": False}
    with LLM(run.model(), backend=run.backend.name, **settings) as llm:
        prompts = [random_prompts(1, length, 256)[0] for length in (3, 63, 130)]
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
        for prompt, batched in zip(prompts, llm.generate(prompts, params), strict=True):
            (alone,) = llm.generate([prompt], params)
            answers = [[(entry.token, entry.logprob) for entry in result.logprobs] for result in (alone, batched)]
            yield len(prompt), verdict(len(answers[0]) == params.max_tokens and answers[0] == answers[1])


def speed(run: Run) -> Table:
    """End to end, in tokens a second. The published figures are from other cards, and with trained weights"""
    yield "Row", "jaxinfer", "Published for llama.cpp"
    published = {} if run.options.model or run.scale is TINY else PUBLISHED[run.options.shape]
    rows = sorted(map(parse_row, dict.fromkeys([*published, *run.scale.rows])), key=lambda row: row.kv_cache)
    options = {"backend": run.backend.name, "progress": False}
    for _, group in groupby(rows, lambda row: row.kv_cache):  # each loads the model anew, so time can run out between
        report = run_suite(run.model(), list(group), rounds=2, steps=3 if run.scale is TINY else 32, options=options)
        for record in report["rows"]:
            yield record["row"], f"{record['jaxinfer']['median']:,.0f}", published.get(record["row"], "")
        yield from ((name, "does not fit", published.get(name, "")) for name in report["skipped"])


SECTIONS = {section.__name__: section for section in (kernels, tiles, invariance, matmul, attention, speed)}


def report_lines(run: Run, sections: list[str], deadline: float) -> Iterator[str]:
    where = run.tuning.device or "the interpreter: no card was used, and the times mean nothing"
    model = run.options.model or f"{run.scale.shape.title} shape, random weights"
    yield f"# jaxinfer on {where}\n\nModel: {model}. Lowering: {run.tuning.lowering}."
    for name in sections:
        yield f"\n## {SECTIONS[name].__doc__}\n"
        rows = SECTIONS[name](run)
        heading = next(rows)
        yield f"| {' | '.join(heading)} |\n|{' --- |' * len(heading)}"
        try:
            while time.monotonic() < deadline:
                if not (row := next(rows, None)):
                    break
                yield f"| {' | '.join(map(str, row))} |"
            else:
                yield "\nFAILED. Out of time: run the rest with --sections, or raise --minutes."
        except (JaxinferError, jax.errors.JaxRuntimeError) as error:
            yield f"\nFAILED: {error}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpu", choices=["gpu", "mosaic", "interpret", "interpret-mosaic"])
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--shape", default="nanbeige", choices=SHAPES, help="of the kernels and of the random model")
    parser.add_argument("--model", help="a model of yours, in place of the random one")
    parser.add_argument(
        "--sections", nargs="+", default=[name for name in SECTIONS if name != "tiles"], choices=SECTIONS
    )
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS, type=str.upper)
    parser.add_argument("--caches", nargs="+", default=list(CACHE_FORMATS), choices=CACHE_FORMATS, type=str.lower)
    parser.add_argument("--minutes", type=float, default=8, help="nothing new starts after this")
    options = parser.parse_args(arguments)
    deadline, failed = time.monotonic() + 60 * options.minutes, False
    scale = Scale(SHAPES[options.shape], 32, (1, 8, 16, 32, 512), (512, 2048, 8192, 32768), ("decode-1", "decode-16"))
    scale = TINY if options.backend.startswith("interpret") else scale
    try:
        backend = choose_backend(options.backend)
        with tempfile.TemporaryDirectory() as folder, options.output.open("w", encoding="utf-8") as report:

            def model() -> str:
                path = Path(folder, "random.gguf")
                if not options.model and not path.exists():
                    build(scale.shape, path)
                return options.model or str(path)

            for line in report_lines(Run(backend, scale, options, model), options.sections, deadline):
                failed |= "FAILED" in line
                for stream in (sys.stdout, report):
                    print(line, file=stream, flush=True)
    except (JaxinferError, OSError) as error:
        sys.exit(str(error))
    return failed


if __name__ == "__main__":
    sys.exit(main())
