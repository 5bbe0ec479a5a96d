"""The constants and weights of formulas that the reference and every back end's kernels share."""

import math
from enum import IntEnum
from typing import NamedTuple

import jax

from jaxinfer.quant.array import Norm

# GELU's tanh form is x sigmoid(x (GELU_LINEAR + GELU_CUBIC x²)), since 1 + tanh(u) = 2 sigmoid(2u).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
LENGTH_EPS = 1e-6  # added to the squared length of a delta rule's query or key


class Gate(IntEnum):
    """The activation of a gated product. False and True are the first two."""

    NONE = 0
    SILU = 1
    GELU = 2  # the tanh form


class DeltaWeights(NamedTuple):
    decay: jax.Array  # float32 [layers, value heads], negative: a GGUF's `ssm_a`
    dt_bias: jax.Array  # float32 [layers, value heads]
    norm: Norm  # over one head
