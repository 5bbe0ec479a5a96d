"""What speculation costs and gains for one sequence. Each figure alternates with plain decoding in the same process.

python scripts/bench/speculation.py trained MODEL       a DSpark draft of random weights, built for the model
python scripts/bench/speculation.py named MODEL DRAFT   any real draft, on chat prompts
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import gguf
import numpy as np
from build_random_model import random_tensor

from jaxinfer import LLM, SamplingParams
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.loaders.gguf_writer import add_keys
from jaxinfer.loaders.open import describe
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.models.drafts.specs import dflash_from_gguf
from jaxinfer.scheduling.sequences import Span
from jaxinfer.scheduling.speculation import Row, Speculator
from jaxinfer.tools.bench.process import cpu_name

BLOCK, LAYERS, TAPS, RANK = 7, 5, 5, 256  # as in Nanbeige4.2-3B-DSpark
PUBLISHED_TOKENS_PER_ROUND = 3.95  # mlx-dspark 0.20, for that draft
TIMED_STEPS = 8
PROMPTS = {
    "code": "Write a Python function that merges two sorted lists, with a docstring and three tests.",
    "maths": "A train travels 180 km in 2 hours and then 120 km in 3 hours. Find its mean speed, step by step.",
    "prose": "Explain to a child why the sky is blue and why sunsets are red.",
}


def build_draft(model: str, path: Path) -> Path:
    """Q4_K_M, with layers of the model's own shape. It is confident and always wrong, which is the worst case."""
    target = describe(model).config
    keys = {
        "block_count": LAYERS,
        "block_size": BLOCK,
        "target_layers": [1 + round(n) for n in np.linspace(1, target.layers * target.num_loops - 3, TAPS)],
        "context_length": target.context,
        "embedding_length": target.width,
        "feed_forward_length": target.ffn_width,
        "attention.head_count": target.heads,
        "attention.head_count_kv": target.kv_heads,
        "attention.key_length": target.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys = {f"dflash.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.mask_token_id": 0}
    heads = {"markov_w1.weight": (target.vocab_size, RANK), "conf_proj.weight": (1, target.width + RANK)}
    spec, rng = dflash_from_gguf(keys, heads, target, "the draft"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "dflash")
    add_keys(writer, keys)
    for name, shape in spec.shapes().items():
        if len(shape) == 1:
            values = {"confidence.weight": 0, "confidence_bias.weight": 3}.get(name, 1)
            writer.add_tensor(spec.gguf_name(name), np.full(shape, values, np.float32))
        else:
            kind = gguf.GGMLQuantizationType[RECIPES["q4_k_m"].format_for(name, shape[1], spec.config, False).name]
            writer.add_tensor(name, random_tensor(shape, kind, rng).reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class WholeBlocks(Speculator):
    """Verifies all of the draft's guesses in every step, whatever becomes of them."""

    def __init__(self, runner: Any) -> None:
        super().__init__(0)
        self.runner, self.seconds = runner, list[float]()

    def propose(self, rows: list[Row], room: int) -> list[list[int]]:
        began = time.perf_counter()
        guesses = self.runner.guess([Span(each, each.computed, each.tokens[-1:]) for each, _ in rows], BLOCK)
        self.seconds.append(time.perf_counter() - began)
        return [tokens for tokens, _ in guesses]


def seconds_per_token(llm: LLM, prompt: list[int], params: SamplingParams) -> float:
    """Of the first few after the prompt. They lie within one page, so no draft is cut short."""
    engine: Any = llm.engine
    request = engine.prompts.completion(prompt, params)
    (sequence,) = request.sequences
    engine.add(request)
    engine.wait(lambda: len(sequence.tokens) > len(prompt) + 1)
    began, before = time.perf_counter(), len(sequence.tokens)
    engine.wait(lambda: len(sequence.tokens) >= before + TIMED_STEPS)
    seconds = (time.perf_counter() - began) / (len(sequence.tokens) - before)
    engine.cancel(request)
    return seconds


def alternate(rounds: int, first: Callable[[], float], second: Callable[[], float]) -> list[tuple[float, float]]:
    """Pairs of results, with each going first in turn."""
    return [(first(), second()) if n % 2 else (second(), first())[::-1] for n in range(rounds)]


def spread(values: list[float]) -> dict[str, float]:
    return {name: round(of(values), 3) for name, of in (("median", statistics.median), ("min", min), ("max", max))}


def decode_speed(llm: LLM, run: Callable[[LLM], Any], results: list[Any]) -> float:
    (result,) = run(llm)
    results.append(result)
    return (len(result.tokens) - 1) / result.timings.decode


def compare_answers(plain: LLM, drafting: LLM, run: Callable[[LLM], Any], rounds: int) -> dict[str, Any]:
    """Each run starts with a speculator that has measured nothing yet."""
    engine: Any = drafting.engine
    fresh, results = engine.speculator, list[Any]()

    def with_draft() -> float:
        engine.speculator = copy.deepcopy(fresh, {id(fresh.runner): fresh.runner})
        return decode_speed(drafting, run, results)

    pairs = alternate(rounds, lambda: decode_speed(plain, run, results), with_draft)
    engine.speculator = fresh
    if any(result.tokens != results[0].tokens for result in results):
        raise SystemExit("the draft changed an answer")
    return {
        "tokens": len(results[0].tokens),
        "plain tokens/s": spread([alone for alone, _ in pairs]),
        "speed-up": spread([helped / alone for alone, helped in pairs]),
        "most tokens per step": round(max(result.tokens_per_step for result in results), 2),
    }


def trained(plain: LLM, drafting: LLM, args: argparse.Namespace) -> dict[str, Any]:
    engine: Any = drafting.engine
    prompt = np.random.default_rng(0).integers(300, 1000, args.depth // PAGE_TOKENS * PAGE_TOKENS + 1).tolist()
    # Sampled from the whole vocabulary, since greedy text from random weights repeats, and lookup would guess it.
    params = SamplingParams(max_tokens=args.tokens, temperature=1.0, top_k=0, top_p=1.0, seed=0, ignore_eos=True)
    own, engine.speculator = engine.speculator, WholeBlocks(engine.runner)
    steps = alternate(
        args.step_rounds, *(lambda llm=llm: seconds_per_token(llm, prompt, params) for llm in (plain, drafting))
    )
    costs, guessing, engine.speculator = [whole / step for step, whole in steps], engine.speculator.seconds, own
    report = {
        "plain step, ms": spread([1e3 * step for step, _ in steps]),
        "the draft's run, ms": spread([1e3 * seconds for seconds in guessing]),
        f"a round of {BLOCK}, in plain steps": spread(costs),
        f"speed-up at {PUBLISHED_TOKENS_PER_ROUND} tokens a round (arithmetic)": round(
            PUBLISHED_TOKENS_PER_ROUND / statistics.median(costs), 2
        ),
    }
    if args.rounds:
        report["nothing accepted"] = compare_answers(
            plain, drafting, lambda llm: llm.generate(prompt, params), args.rounds
        )
    return report


def named(plain: LLM, drafting: LLM, args: argparse.Namespace) -> dict[str, Any]:
    params = SamplingParams(max_tokens=args.tokens, temperature=0)

    def chat(text: str) -> Callable[[LLM], Any]:
        return lambda llm: llm.chat([{"role": "user", "content": text}], params)

    return {name: compare_answers(plain, drafting, chat(text), args.rounds) for name, text in PROMPTS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["trained", "named"])
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of whole answers")
    parser.add_argument("--step-rounds", type=int, default=9, help=f"pairs of {TIMED_STEPS} steps, for trained")
    parser.add_argument("--tokens", type=int, default=128, help="of an answer")
    parser.add_argument("--depth", type=int, default=128, help="the prompt's tokens, for trained")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    if (args.kind == "named") != bool(args.draft):
        parser.error("named takes a draft, and trained builds its own")
    options = {"backend": args.backend, "threads": args.threads, "kv_cache": "f16", "progress": False}
    options["context"] = args.depth + args.tokens + 4 * PAGE_TOKENS
    with tempfile.TemporaryDirectory() as folder:
        draft = args.draft or build_draft(args.model, Path(folder) / "draft.gguf")
        with LLM(args.model, speculate="off", **options) as plain, LLM(args.model, speculate=draft, **options) as llm:
            machine = {"cpu": cpu_name(), "backend": str(llm._target.backend), "plan": str(llm.plan)}
            print(json.dumps(machine | (named if args.draft else trained)(plain, llm, args), indent=1))


if __name__ == "__main__":
    main()
