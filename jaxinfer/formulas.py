"""The constants and weights of formulas that the reference and every back end's kernels share."""

import math
from enum import IntEnum
from typing import NamedTuple

import jax

from jaxinfer.quant.array import Norm, StackedWeight

# GELU's tanh form is x sigmoid(x (GELU_LINEAR + GELU_CUBIC x²)), since 1 + tanh(u) = 2 sigmoid(2u).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702  # of `Gate.CLAMPED`
EXPERT_ROW_MULTIPLE = 32  # divides both sides of an expert's matrices, so that kernels can cut a bank between experts
RANK_BLOCK = 8  # adapters are padded with zeros to a multiple of this rank, and summed in such blocks
LENGTH_EPS = 1e-6  # added to the squared length of a delta rule's query or key


class Gate(IntEnum):
    """The activation of a gated product. False and True are the first two."""

    NONE = 0
    SILU = 1
    GELU = 2  # the tanh form
    CLAMPED = 3  # only for experts: g sigmoid(slope g) (u + 1), with g at most the limit, and u within it


class DeltaWeights(NamedTuple):
    decay: jax.Array  # float32 [layers, value heads], negative: a GGUF's `ssm_a`
    dt_bias: jax.Array  # float32 [layers, value heads]
    norm: Norm  # over one head


class Routing(NamedTuple):
    """Each token's experts, the likeliest first. A number that is no expert's adds nothing to the result."""

    chosen: jax.Array  # int32 [T, used]
    shares: jax.Array  # float32 [T, used]


class ExpertWeights(NamedTuple):
    """Each matrix holds all of a layer's experts, one's rows after another's. So does each bias."""

    gate: StackedWeight  # [experts * ffn_width, width]
    up: StackedWeight
    down: StackedWeight  # [experts * width, ffn_width]

    @property
    def width(self) -> int:
        return self.gate.columns

    @property
    def ffn_width(self) -> int:
        return self.down.columns

    @property
    def experts(self) -> int:
        return self.gate.rows // self.ffn_width


class LowRank(NamedTuple):
    """What several adapters add to one role's products: `(x aᵀ) b`. The scale is part of b."""

    a: jax.Array  # float32 [adapters, layers, rank, K]; the CPU kernels take bfloat16 too
    b: jax.Array  # [adapters, layers, rank, N]


class Adapted(NamedTuple):
    """The adapters of one call of `linear`."""

    terms: tuple[LowRank | None, ...]  # one for each weight
    chosen: jax.Array  # int32 [T]: each token's adapter; a negative number is none
