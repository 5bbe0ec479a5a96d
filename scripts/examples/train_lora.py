"""Teaches a quantized model to turn a sentence into a record, and measures it with `jaxinfer batch` on new rows.

pip install '.[train]'
python scripts/examples/train_lora.py OUTPUT_FOLDER
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxinfer

# The held-out rows have names and goods that training never shows.
NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivan", "Jun", "Kofi", "Lena", "Mateo"]
GOODS = ["apples", "lamps", "chairs", "pens", "mugs", "books", "plates", "coats", "ropes", "clocks", "drums"]
NEW_NAMES = ["Omar", "Priya", "Rosa", "Sven", "Tariq", "Uma"]
NEW_GOODS = ["maps", "boots", "kites", "spoons", "tents"]
SENTENCES = [
    "{name} ordered {count} {goods}.",
    "Please send {count} {goods} to {name}.",
    "We owe {name} {count} {goods}.",
    "{count} {goods} are waiting for {name}.",
]
BATCH, LENGTH = 4, 40
END_OF_TURN = "<|im_end|>"  # of ChatML


def make_rows(count: int, names: list[str], goods: list[str], draw: random.Random) -> list[dict]:
    rows = []
    for _ in range(count):
        order = {"name": draw.choice(names), "count": draw.randrange(2, 100), "goods": draw.choice(goods)}
        # An empty system message keeps the template from adding its own, which would double each row.
        messages = [
            {"role": "system", "content": ""},
            {"role": "user", "content": draw.choice(SENTENCES).format(**order)},
        ]
        rows.append({"messages": messages, "answer": "{goods}|{count}|{name}".format(**order)})
    return rows


def as_arrays(rows: list[dict], llm: jaxinfer.LLM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, their lengths, and the next tokens. Only the answers count, so the other targets are negative."""
    tokens, targets = np.zeros((len(rows), LENGTH), np.int32), np.full((len(rows), LENGTH), -1, np.int32)
    lengths = np.zeros(len(rows), np.int32)
    for index, row in enumerate(rows):
        prompt = llm.tokenizer.encode(llm.render(row["messages"]), special=True)
        ids = [*prompt, *llm.tokenizer.encode(row["answer"] + END_OF_TURN, add_bos=False, special=True)]
        lengths[index] = end = len(ids) - 1
        tokens[index, :end], targets[index, len(prompt) - 1 : end] = ids[:-1], ids[len(prompt) :]
    return tokens, lengths, targets


def train(model, data: tuple[np.ndarray, ...], steps: int) -> jaxinfer.LoRA:
    adapter = jaxinfer.LoRA.init(model, rank=8, alpha=16, key=jax.random.key(0))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(1e-3, steps)))

    def loss(adapter, model, cache, tokens, lengths, targets):
        logprobs, _ = model.with_lora(adapter)(tokens, cache, lengths, targets=targets)
        return -logprobs.sum() / (targets >= 0).sum()

    @jax.jit
    def step(adapter, state, *arguments):
        value, gradient = jax.value_and_grad(loss)(adapter, *arguments)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, updates), state, value

    state, cache = optimizer.init(adapter), model.init_cache(BATCH, LENGTH)
    for number in range(steps):
        batch = (array[number * BATCH : (number + 1) * BATCH] for array in data)
        adapter, state, value = step(adapter, state, model, cache, *batch)
        if number % 10 == 0 or number == steps - 1:
            print(f"step {number}: loss {value:.3f}", flush=True)
    return adapter


def accuracy(rows: list[dict], output: Path, *flags: str) -> float:
    questions = output.with_name("held-out.jsonl")
    questions.write_text("".join(json.dumps({"messages": row["messages"]}) + "\n" for row in rows))
    output.unlink(missing_ok=True)
    settings = "--temperature", "0", "--max-tokens", "16"
    subprocess.run([sys.executable, "-m", "jaxinfer", "batch", *flags, questions, output, *settings], check=True)
    answers = [json.loads(line)["text"].strip() for line in output.read_text(encoding="utf-8").splitlines()]
    return float(np.mean([answer == row["answer"] for answer, row in zip(answers, rows, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the adapter and the answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="q4_k_m")
    parser.add_argument("--steps", type=int, default=60)
    args, began, draw = parser.parse_args(), time.monotonic(), random.Random(0)
    training, held_out = make_rows(args.steps * BATCH, NAMES, GOODS, draw), make_rows(100, NEW_NAMES, NEW_GOODS, draw)

    model = jaxinfer.load_model(args.model, quantize=args.quantize)
    with jaxinfer.LLM(model, context=256) as llm:  # for its chat template
        data = as_arrays(training, llm)
    train(model, data, args.steps).save(args.folder / "adapter")
    print(f"trained in {time.monotonic() - began:.0f} s")

    flags = args.model, "--quantize", args.quantize
    before = accuracy(held_out, args.folder / "base.jsonl", *flags)
    after = accuracy(held_out, args.folder / "adapted.jsonl", *flags, "--lora", str(args.folder / "adapter"))
    print(f"exact answers on {len(held_out)} held-out rows: {before:.0%} without the adapter, {after:.0%} with it")
    print(f"{time.monotonic() - began:.0f} s in all")


if __name__ == "__main__":
    main()
