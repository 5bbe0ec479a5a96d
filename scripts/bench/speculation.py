"""What speculation costs and gains for one sequence. Its steps alternate with plain decoding's, in one process.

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
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import gguf
import numpy as np
from build_random_model import random_tensor

from jaxinfer import LLM, SamplingParams
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.requests import Prompts, Request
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


def race(llms: list[LLM], make: Callable[[Prompts], Request], tokens: int) -> tuple[list[float], Request]:
    """Each engine's seconds for a token, up to that many after the first, and the last engine's request.

    The engine that is behind takes the next step, so a machine whose speed drifts slows both alike.
    """
    requests, seconds = [make(llm.engine.prompts) for llm in llms], [0.0] * len(llms)

    def written(own: int) -> list[int]:
        return requests[own].choices[0].sampler.generated

    for own, llm in enumerate(llms):
        runner = llm.engine.runner  # type: ignore[attr-defined]
        most, runner.max_steps = runner.max_steps, 1  # after a cached prompt, the first step may draw many tokens
        llm.engine.add(requests[own])
        llm.engine.wait(partial(written, own))
        runner.max_steps = most
    while going := [own for own, request in enumerate(requests) if not request.done and len(written(own)) <= tokens]:
        own, began = min(going, key=lambda own: len(written(own))), time.perf_counter()
        llms[own].engine.step()
        seconds[own] += time.perf_counter() - began
    for llm, request in zip(llms, requests, strict=True):
        llm.engine.cancel(request)
    if written(0)[:tokens] != written(1)[:tokens]:
        raise SystemExit("the draft changed an answer")
    return [each / (len(written(own)) - 1) for own, each in enumerate(seconds)], requests[-1]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def compare_answers(llms: list[LLM], make: Callable[[Prompts], Request], args: argparse.Namespace) -> dict[str, str]:
    """Each answer starts with a speculator that has measured nothing yet."""
    engine: Any = llms[1].engine
    fresh, runs = engine.speculator, []
    for _ in range(args.rounds):
        engine.speculator = copy.deepcopy(fresh, {id(fresh.runner): fresh.runner})
        runs.append(race(llms, make, args.tokens))
    engine.speculator = fresh
    return {
        "plain tokens/s": spread([1 / plain for (plain, _), _ in runs]),
        "speed-up": spread([plain / helped for (plain, helped), _ in runs]),
        "tokens per step": spread([request.result.tokens_per_step for _, request in runs if request.result]),
    }


def trained(llms: list[LLM], args: argparse.Namespace) -> dict[str, Any]:
    engine: Any = llms[1].engine
    # It ends early in a page, so that no timed draft is cut short at the page's end.
    prompt = np.random.default_rng(0).integers(300, 1000, args.depth // PAGE_TOKENS * PAGE_TOKENS + 1).tolist()
    # Sampled from the whole vocabulary, since greedy text from random weights repeats, and lookup would guess it.
    params = SamplingParams(max_tokens=args.tokens, temperature=1.0, top_k=0, top_p=1.0, seed=0, ignore_eos=True)

    def make(prompts: Prompts) -> Request:
        return prompts.completion(prompt, params)

    own, engine.speculator = engine.speculator, WholeBlocks(engine.runner)
    steps = [race(llms, make, TIMED_STEPS)[0] for _ in range(1 + args.step_rounds)][1:]
    costs, guessing, engine.speculator = [whole / step for step, whole in steps], engine.speculator.seconds, own
    arithmetic = PUBLISHED_TOKENS_PER_ROUND / statistics.median(costs)
    return {
        "plain step, ms": spread([1e3 * step for step, _ in steps]),
        "the draft's run, ms": spread([1e3 * seconds for seconds in guessing[TIMED_STEPS:]]),
        f"a round of {BLOCK}, in plain steps": spread(costs),
        f"speed-up at {PUBLISHED_TOKENS_PER_ROUND} tokens a round (arithmetic)": round(arithmetic, 2),
        "nothing accepted": args.rounds and compare_answers(llms, make, args),
    }


def named(llms: list[LLM], args: argparse.Namespace) -> dict[str, Any]:
    params = SamplingParams(max_tokens=args.tokens, temperature=0)

    def chat(text: str, prompts: Prompts) -> Request:
        return prompts.chat([{"role": "user", "content": text}], params)

    return {name: compare_answers(llms, partial(chat, text), args) for name, text in PROMPTS.items()}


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
            print(json.dumps(machine | (named if args.draft else trained)([plain, llm], args), indent=1))


if __name__ == "__main__":
    main()
