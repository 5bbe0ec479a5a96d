"""As `kernel_cases`, for a mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.kernel_cases import Agreement, distance, random_rows, random_weight, run_case, run_reference
from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.quant.formats import Format

PRODUCTS = 3  # whose errors add up
_FEW, _MANY = 3, 37
_ODDS, _USED = (0.8, 0, 0.15, 0.05), 2  # one expert needs several tiles, and one has none
_WIDTH = 1024  # long enough for split sums
_GATE_SIZE = 4  # so that some values are clamped


def _weight_size(format: Format) -> float:
    rows = random_rows(format, 8, _WIDTH, np.random.default_rng(0))
    return float(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(format.ggml_type)).std())


def _weights(format: Format, kernels: Kernels, size: float) -> ExpertWeights:
    """With biases that matter beside weights of this size. An expert ends inside a tile, if the format allows it."""
    rng, experts, ffn_width = np.random.default_rng(2), len(_ODDS), max(format.block_values, 160)
    gate = random_weight(format, kernels, 2, experts * ffn_width, _WIDTH)
    up = gate.replace(indices=((1, 0),))  # the other layer's matrix
    down = random_weight(format, kernels, 2, experts * _WIDTH, ffn_width)
    pairs = (gate, 1), (up, 1), (down, size * ffn_width**0.5)
    return ExpertWeights(*(w.replace(bias=scale * rng.standard_normal((2, w.rows), np.float32)) for w, scale in pairs))


def _tokens(rng: np.random.Generator, size: float) -> np.ndarray:
    """Rows of about this size that add up to zero, and that no kernel has to round, even to 8 bits.

    Random weights with minimums have a large mean. It would turn a row's sum, or that of its rounding errors, into one
    shift of all of its gates, which the last matrix would magnify.
    """
    codes = rng.integers(-127, 128, (_MANY, _WIDTH // 2))
    codes[:, ::32], codes[:, 1::32] = 127, -127
    unit = 2.0 ** np.round(np.log2(size / codes.std()))
    return (unit * np.hstack([codes, -codes[:, ::-1]])).astype(np.float32)


def _mix(gate: Gate, experts: Callable[..., Any], x: jax.Array, routing: Routing, weights: ExpertWeights) -> jax.Array:
    return experts(x, routing, weights, jnp.int32(1), jnp.int32(len(x)), gate)


def compare_experts(format: Format, kernels: Kernels, gate: Gate) -> Agreement:
    """All three matrices in one format, under uneven routing."""
    rng, size, mix = np.random.default_rng(1), _weight_size(format), partial(_mix, gate)
    x = _tokens(rng, _GATE_SIZE / size / _WIDTH**0.5)
    chosen = np.array([rng.choice(len(_ODDS), _USED, replace=False, p=_ODDS) for _ in x], np.int32)
    routing = Routing._make((chosen, rng.uniform(0.3, 0.7, chosen.shape).astype(np.float32)))
    want = run_reference(mix, REFERENCE.experts, x, routing, _weights(format, REFERENCE, size))
    packed = _weights(format, kernels, size)
    many, few = (
        run_case(mix, kernels.experts, x[:n], Routing._make(part[:n] for part in routing), packed)
        for n in (_MANY, _FEW)
    )
    error = distance(np.concatenate([many, few]), np.concatenate([want, want[:_FEW]]))
    return Agreement(error, np.array_equal(many[:_FEW], few))
