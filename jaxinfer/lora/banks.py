"""Adapters in the form that the kernels read: for each role, one bank over all adapters and layers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.formulas import RANK_BLOCK, LowRank
from jaxinfer.lora.factors import Base, Factors
from jaxinfer.lora.matrices import matched, order_of
from jaxinfer.models.block import Block

Banks = tuple[dict[str, LowRank], ...]  # `Block.adapters`


class _Piece(NamedTuple):
    adapter: int
    layers: np.ndarray  # indices into the stack
    factors: LowRank  # without the axis of adapters


def banks_for(block: Block, adapters: Sequence[tuple[Mapping[str, Factors], Base]], for_serving: bool) -> Banks:
    """For the layers that the block holds. The values are the same either way.

    Banks `for_serving` are NumPy arrays of the smallest type. The others are traced, and float32 like their gradient.
    """
    config = block.config
    xp: Any = np if for_serving else jnp
    places = {
        (layer, name.removesuffix(".weight")): place
        for layer, spec in enumerate(config.layer_specs)
        for part, place in zip(spec, block.places[layer], strict=True)
        for name in part.tensors(config.width)
    }
    pieces: defaultdict[tuple[int, str], list[_Piece]] = defaultdict(list)
    for number, (factors, base) in enumerate(adapters):
        for group, matrices in matched(config, factors, base, "the adapter"):
            by_stack = defaultdict(list)
            for index, matrix in matrices.items():
                if place := places[matrix.layer, matrix.role]:
                    by_stack[place[0]].append((index, place[1]))
            for stack, indices in by_stack.items():
                sources, targets = np.array(indices).T
                matrix = matrices[sources[0]]
                a, b = (_taken(xp.asarray(factor, np.float32), sources) for factor in (group.a, group.b))
                a, b = order_of(config, matrix, base.is_gguf).to_model(a, b)
                scaled_b = b.swapaxes(1, 2) * np.float32(group.alpha / group.rank)
                pieces[stack, matrix.role].append(_Piece(number, targets, LowRank(a, scaled_b)))

    banks: Banks = tuple({} for _ in block.stacks)
    for (stack, role), own in pieces.items():
        weight = block.stacks[stack][role]
        bank = _joined(xp, own, len(adapters), weight.layers)
        if block.backend.name == "cpu" and all(each.format.quantized for each in weight.banks):
            bank = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if for_serving else _rounded(x), bank)
        banks[stack][role] = bank
    return banks


def _joined(xp: Any, pieces: list[_Piece], adapters: int, layers: int) -> LowRank:
    """Zeros stand for the layers and ranks that an adapter lacks."""
    rank = -(-max(piece.factors.a.shape[1] for piece in pieces) // RANK_BLOCK) * RANK_BLOCK
    filled = np.concatenate([piece.adapter * layers + piece.layers for piece in pieces])
    sources = np.full(adapters * layers, len(filled))
    sources[filled] = range(len(filled))

    def join(*parts: Any) -> Any:
        padded = [xp.pad(part, ((0, 0), (0, rank - part.shape[1]), (0, 0))) for part in parts]
        blank = [xp.zeros_like(padded[0][:1])] * (len(filled) < len(sources))
        return _taken(xp.concatenate(padded + blank), sources).reshape(adapters, layers, rank, -1)

    return jax.tree.map(join, *(piece.factors for piece in pieces))  # type: ignore[no-any-return]


def _taken(array: Any, indices: np.ndarray) -> Any:
    """The usual case takes everything in order, which should cost a training step nothing."""
    return array if np.array_equal(indices, range(len(array))) else array[indices]


def _rounded(x: jax.Array) -> jax.Array:
    """To bfloat16's 8 bits, with the gradient of x itself.

    The CPU kernels round a quantized matrix's input to 8 bits too, and in decoding an adapter costs its bytes.
    """
    held = lax.stop_gradient(x)
    return lax.reduce_precision(held, exponent_bits=8, mantissa_bits=7) + (x - held)
