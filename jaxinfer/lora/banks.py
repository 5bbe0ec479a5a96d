"""Adapters in the form that the kernels read: for each role, one bank over all adapters and layers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.formulas import RANK_BLOCK, LowRank
from jaxinfer.lora.factors import Base, Factors
from jaxinfer.lora.matrices import matched, order_of
from jaxinfer.models.block import Block
from jaxinfer.quant.array import StackedWeight

Banks = tuple[dict[str, LowRank], ...]  # `Block.adapters`


def banks_for(block: Block, adapters: Sequence[tuple[Mapping[str, Factors], Base]], compact: bool) -> Banks:
    """Unless they are `compact` the banks are float32, so that their gradient is too. The values are the same."""
    config = block.config
    places = {
        (layer, name.removesuffix(".weight")): place
        for layer, spec in enumerate(config.layer_specs)
        for part, place in zip(spec, block.places[layer], strict=True)
        for name in part.tensors(config.width)
    }
    pieces: defaultdict[tuple[int, str], list[Any]] = defaultdict(list)
    for number, (factors, base) in enumerate(adapters):
        for group, matrices in matched(config, factors, base, "the adapter"):
            by_stack = defaultdict(list)
            for index, matrix in matrices.items():
                place = places[matrix.layer, matrix.role]
                assert place is not None
                by_stack[place[0]].append((index, place[1]))
            for stack, indices in by_stack.items():
                sources, targets = np.array(indices).T
                matrix = matrices[sources[0]]
                a, b = (jnp.asarray(factor, jnp.float32)[sources] for factor in (group.a, group.b))
                a, b = order_of(config, matrix, base.is_gguf).to_model(a, b)
                scaled_b = b.swapaxes(1, 2) * np.float32(group.alpha / group.rank)
                pieces[stack, matrix.role].append((number, targets, LowRank(a, scaled_b)))

    banks: Banks = tuple({} for _ in block.stacks)
    for (stack, role), own in pieces.items():
        weight = block.stacks[stack][role]
        bank = _joined(own, len(adapters), weight)
        if block.backend.name == "cpu" and all(each.format.quantized for each in weight.banks):
            bank = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if compact else _rounded(x), bank)
        banks[stack][role] = bank
    return banks


def _joined(pieces: list[Any], adapters: int, weight: StackedWeight) -> LowRank:
    """Zeros stand for the layers and ranks that an adapter lacks."""
    rank = -(-max(piece.a.shape[1] for _, _, piece in pieces) // RANK_BLOCK) * RANK_BLOCK
    bank = [jnp.zeros((adapters, weight.layers, rank, size), jnp.float32) for size in (weight.columns, weight.rows)]
    for number, layers, piece in pieces:
        bank = [
            whole.at[number, layers, : part.shape[1]].set(part, unique_indices=True)
            for whole, part in zip(bank, piece, strict=True)
        ]
    return LowRank(*bank)


def _rounded(x: jax.Array) -> jax.Array:
    """To bfloat16's 8 bits, with the gradient of x itself.

    The CPU kernels round a quantized matrix's input to 8 bits too, and decoding takes as long as its bytes take to read.
    """
    held = lax.stop_gradient(x)
    return lax.reduce_precision(held, exponent_bits=8, mantissa_bits=7) + (x - held)
