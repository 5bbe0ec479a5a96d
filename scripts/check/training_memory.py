"""Compiles a LoRA training step for a card that need not be here, and fails unless it fits. Nothing is run.

It needs JAX's CUDA plugin, as scripts/gpu_compile_report.py does.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
SCRIPTS = Path(__file__).resolve().parents[1]
sys.path += [str(SCRIPTS), str(SCRIPTS / "bench")]

import jax  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
from build_random_model import MIXED_SHAPES, SHAPES  # noqa: E402
from gpu_compile_report import describe  # noqa: E402
from lora import RANK, training_step  # noqa: E402

from jaxinfer import LoRA  # noqa: E402
from jaxinfer.backends.dispatch import Backend  # noqa: E402
from jaxinfer.loaders.assemble import abstract_model  # noqa: E402
from jaxinfer.planner.budget import DRIVER_RESERVE, GIB  # noqa: E402
from jaxinfer.tools.targets.cards import find_card  # noqa: E402
from jaxinfer.tools.targets.compiler import card_backend, compile_traced, described_device  # noqa: E402


def main() -> int:
    shapes = SHAPES | MIXED_SHAPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="rtx5060")
    parser.add_argument("--model", default="nanbeige", choices=shapes)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    card, description, optimizer = find_card(args.card), describe(shapes[args.model]), optax.adamw(1e-4)
    model = abstract_model(description.config, description.tensors, card_backend(card))
    adapter = jax.eval_shape(lambda key: LoRA.init(model, RANK, key=key), jax.random.key(0))
    on_host = abstract_model(description.config, description.tensors, Backend("xla"))
    cache = jax.eval_shape(lambda: on_host.init_cache(1, args.tokens))
    arguments = adapter, jax.eval_shape(optimizer.init, adapter), model, cache, np.zeros((1, args.tokens + 1), np.int32)
    sharding = jax.sharding.make_single_device_sharding(described_device(card))
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    compiled = compile_traced(card, training_step(optimizer).trace(*placed))
    total, scratch = compiled.device_bytes + DRIVER_RESERVE, compiled.memory.temp_size_in_bytes
    print(
        f"{shapes[args.model].title}, rank {RANK}, AdamW, {args.tokens:,} tokens on the {card.name}: "
        f"{total / GIB:.2f} GiB of {card.memory_gib}, with {scratch / GIB:.2f} of scratch "
        f"and {DRIVER_RESERVE / GIB:.2f} for the driver"
    )
    return total > card.memory_gib * GIB


if __name__ == "__main__":
    sys.exit(main())
