"""The router's choice. One warp takes a token's largest logits one after another."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.formulas import Routing
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import iota, launch, load, ordered_sum, power_of_two, store


def route(logits: jax.Array, used: int, count: jax.Array, *, tuning: Tuning) -> Routing:
    """`reference.experts.route`. Rows past `count` are routed as if their logits were zeros."""
    tokens, experts = logits.shape

    def kernel(program: tuple[jax.Array, ...], inputs: Any, outputs: Routing) -> None:
        (token,), (source, count) = program, inputs
        numbers, turns = iota((power_of_two(experts),), 0), iota((power_of_two(used),), 0)
        row = load(source, (token, numbers), (numbers < experts) & (token < count[0]))
        is_sound = (jnp.abs(row) < jnp.inf).astype(jnp.int32).min() > 0
        left = jnp.where(numbers < experts, jnp.where(is_sound, row, 0), -jnp.inf)
        chosen, largest = jnp.zeros(turns.shape, jnp.int32), jnp.full(turns.shape, -jnp.inf, jnp.float32)
        for turn in range(used):
            peak = left.max()
            pick = jnp.where(left == peak, numbers, experts - 1).min()
            chosen, largest = jnp.where(turns == turn, pick, chosen), jnp.where(turns == turn, peak, largest)
            left = jnp.where(numbers == pick, -jnp.inf, left)
        powers = jnp.exp(largest - largest.max())
        shares = jnp.where(is_sound, powers / ordered_sum(powers, 0, interpret=tuning.interpret), jnp.nan)
        store(outputs.chosen, (token, turns), chosen, turns < used)
        store(outputs.shares, (token, turns), shares, turns < used)

    outputs = Routing._make(jax.ShapeDtypeStruct((tokens, used), dtype) for dtype in (jnp.int32, jnp.float32))
    inputs = logits, jnp.int32(count).reshape(1)
    return launch("route", kernel, (tokens,), inputs, outputs, interpret=tuning.interpret, warps=1)
