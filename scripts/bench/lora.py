"""What a rank-16 adapter on all matrices costs: a training step against a prefill, and decoding against the base model.

The sides take turns, and each figure is a median with its range.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxinfer
from jaxinfer import LLM, LoRA, SamplingParams

RANK = 16


def training_step(optimizer: Any, all_logits: bool = False) -> Any:
    """A jitted function of the adapter, the optimizer's state, the model, a cache and tokens."""

    def loss(adapter: LoRA, model: Any, cache: Any, tokens: jax.Array) -> jax.Array:
        adapted, inputs, targets = model.with_lora(adapter), tokens[:, :-1], tokens[:, 1:]
        if all_logits:
            return optax.softmax_cross_entropy_with_integer_labels(adapted(inputs, cache)[0], targets).mean()
        return -adapted(inputs, cache, targets=targets)[0].mean()

    def step(adapter: LoRA, state: Any, *arguments: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(adapter, *arguments), state, adapter)
        return optax.apply_updates(adapter, updates), state

    return jax.jit(step)


def in_turns(sides: dict[str, Callable[[], float]], rounds: int, unit: str) -> None:
    """Prints each side's figure, and its ratio to the first side's in the same round."""
    results = [{name: measure() for name, measure in sides.items()} for _ in range(rounds + 1)][1:]

    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    for name in sides:
        ratios = [each[name] / next(iter(each.values())) for each in results]
        print(f"{name}: {spread([each[name] for each in results])} {unit}; ratio {spread(ratios)}", flush=True)


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


def train(model: Any, adapter: LoRA, args: argparse.Namespace) -> None:
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (1, args.tokens + 1), np.int32)
    optimizer = optax.adamw(1e-4)
    arguments = adapter, optimizer.init(adapter), model, model.init_cache(1, args.tokens), tokens
    step = training_step(optimizer, args.all_logits).lower(*arguments).compile()
    print(f"scratch of a step of {args.tokens} tokens: {step.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB")
    with LLM(model, context=args.tokens + 1, prefix_cache=False, progress=False) as llm:
        prompt, params = tokens[0, :-1], SamplingParams(max_tokens=1)
        sides = {
            "prefill": lambda: seconds(lambda: llm.generate(prompt, params)),
            "training step": lambda: seconds(lambda: step(*arguments)),
        }
        in_turns(sides, args.rounds, "s")


def decode(model: Any, adapter: LoRA, args: argparse.Namespace) -> None:
    def speed(llm: LLM, names: list[str | None]) -> Callable[[], float]:
        params = [SamplingParams(max_tokens=args.decoded + 1, temperature=0, ignore_eos=True, lora=n) for n in names]
        prompts = [[10 + row] for row in range(len(names))]
        return lambda: len(names) * (args.decoded + 1) / seconds(lambda: llm.generate(prompts, params))

    def prefill(llm: LLM, name: str | None) -> Callable[[], float]:
        prompt, params = list(range(args.tokens)), SamplingParams(max_tokens=1, lora=name)
        return lambda: args.tokens / seconds(lambda: llm.generate(prompt, params))

    options: dict[str, Any] = {"context": 1024, "speculate": "off", "prefix_cache": False, "progress": False}
    with LLM(model, **options) as base, LLM(model, lora=dict.fromkeys("abcd", adapter), **options) as adapted:
        alone = {"base": speed(base, [None]), "adapter": speed(adapted, ["a"]), "none chosen": speed(adapted, [None])}
        in_turns(alone, args.rounds, "tokens/s")
        if args.more:
            batches = {"4 rows": speed(base, [None] * 4), "4 adapters": speed(adapted, list("abcd"))}
            in_turns(batches, args.rounds, "tokens/s")
            in_turns({"prefill": prefill(base, None), "with adapter": prefill(adapted, "a")}, args.rounds, "tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["train", "decode"])
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--tokens", type=int, default=512, help="of a training step and a prefill")
    parser.add_argument("--decoded", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--all-logits", action="store_true", help="take the loss from the logits, not with targets=")
    parser.add_argument("--more", action="store_true", help="with decode: also a batch of four adapters, and prefill")
    args = parser.parse_args()
    model = jaxinfer.load_model(args.model, quantize=args.quantize)
    adapter = jax.tree.map(lambda x: x + 1e-3, LoRA.init(model, RANK, key=jax.random.key(0)))
    print(f"{args.model} on {model.backend}")
    (train if args.what == "train" else decode)(model, adapter, args)


if __name__ == "__main__":
    main()
