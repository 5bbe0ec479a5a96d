"""Gates and the soft cap: their formulas, for any kernel, and a kernel for each that skips the padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.formulas import CLAMP_LIMIT, CLAMP_SLOPE, GELU_CUBIC, GELU_LINEAR, Gate
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import Ref, iota, launch, load, power_of_two, rounded_product, store

_MOST_VALUES = 1024  # of a program


def times_sigmoid(x: jax.Array, gate: jax.Array) -> jax.Array:
    return x / (1 + jnp.exp(-gate))


def gelu_logit(x: jax.Array, *, interpret: bool) -> jax.Array:
    """gelu(x) is x times the sigmoid of this."""
    slope = GELU_LINEAR + rounded_product(x * x, jnp.float32(GELU_CUBIC), interpret=interpret)
    return rounded_product(x, slope, interpret=interpret)


def gated(kind: Gate, gate: jax.Array, up: jax.Array, *, interpret: bool) -> jax.Array:
    """`reference.rowwise.gated`."""
    if kind != Gate.CLAMPED:
        return times_sigmoid(gate * up, gelu_logit(gate, interpret=interpret) if kind == Gate.GELU else gate)
    # Triton's minimum and maximum would turn a NaN into the limit.
    gate, up = (jnp.where(x > CLAMP_LIMIT, CLAMP_LIMIT, x) for x in (gate, up))
    up = jnp.where(up < -CLAMP_LIMIT, -CLAMP_LIMIT, up)
    return times_sigmoid(gate * (up + 1), rounded_product(gate, jnp.float32(CLAMP_SLOPE), interpret=interpret))


def _map_values(
    name: str, formula: Callable[..., jax.Array], arrays: tuple[jax.Array, ...], count: jax.Array, tuning: Tuning
) -> jax.Array:
    """`formula(*arrays)` for the first `count` tokens of float32 arrays of one shape [T, ...]."""
    rows = [x.reshape(len(x), -1) for x in arrays]
    tokens, width = rows[0].shape
    size = min(power_of_two(width), _MOST_VALUES)

    def kernel(program: tuple[jax.Array, ...], inputs: Any, output: Ref) -> None:
        (token, block), (sources, count) = program, inputs
        columns = block * size + iota((size,), 0)
        wanted = (token < count[0]) & (columns < width)
        store(output, (token, columns), formula(*(load(x, (token, columns), wanted) for x in sources)), wanted)

    grid, output = (tokens, -(-width // size)), jax.ShapeDtypeStruct((tokens, width), jnp.float32)
    inputs = rows, jnp.int32(count).reshape(1)
    return launch(name, kernel, grid, inputs, output, interpret=tuning.interpret).reshape(arrays[0].shape)


def sigmoid_gate(x: jax.Array, gate: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    return _map_values("sigmoid_gate", times_sigmoid, (x, gate), count, tuning)


def gelu_gate(x: jax.Array, gate: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    def formula(x: jax.Array, gate: jax.Array) -> jax.Array:
        return times_sigmoid(gate * x, gelu_logit(gate, interpret=tuning.interpret))

    return _map_values("gelu_gate", formula, (x, gate), count, tuning)


def gate(kind: Gate, gate: jax.Array, up: jax.Array, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    return _map_values("gate", partial(gated, kind, interpret=tuning.interpret), (gate, up), count, tuning)


def soft_cap(x: jax.Array, cap: float, count: jax.Array, *, tuning: Tuning) -> jax.Array:
    return _map_values("soft_cap", lambda x: jnp.tanh(x * (1 / cap)) * cap, (x,), count, tuning)
