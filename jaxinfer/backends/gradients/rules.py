"""Gives a kernel, which JAX cannot look into, a rule for `vmap` and one for derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Op = Callable[..., Any]


def _split(call: Any, is_input: Callable[[int, Any], bool]) -> tuple[dict[int, Any], Callable[[Op, Any], Any]]:
    """Some leaves of a call's (arguments, options), and a function that makes the call with others in their place."""
    leaves, structure = jax.tree.flatten(call)
    inputs = {place: leaf for place, leaf in enumerate(leaves) if is_input(place, leaf)}
    fixed = [None if place in inputs else leaf for place, leaf in enumerate(leaves)]

    def apply(op: Op, inputs: dict[int, Any]) -> Any:
        arguments, options = jax.tree.unflatten(structure, [inputs.get(i, leaf) for i, leaf in enumerate(fixed)])
        with jax.enable_x64(False):  # or the kernels' Python numbers would have 64 bits
            return op(*arguments, **options)

    return inputs, apply


def _is_array(place: int, leaf: Any) -> bool:
    return not isinstance(leaf, bool | int | float)


def mapped_in_turn(kernel: Op) -> Op:
    """Under `vmap` the kernel runs once for each item, so each gets the bits that it has alone."""

    def call(*arguments: Any, **options: Any) -> Any:
        arrays, apply = _split((arguments, options), _is_array)
        return jax.custom_batching.sequential_vmap(lambda arrays: apply(kernel, arrays))(arrays)

    return call


def _with_rule(kernel: Op, differentiated: Op, keeps_values: bool) -> Op:
    def call(*arguments: Any, **options: Any) -> Any:
        arrays, apply = _split((arguments, options), _is_array)
        op = jax.custom_jvp(lambda arrays: apply(kernel, arrays))

        def rule(primals: Any, tangents: Any) -> Any:
            moving = {place: t for place, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
            start = {place: primals[0][place] for place in moving}
            values, slopes = jax.jvp(lambda moved: apply(differentiated, primals[0] | moved), (start,), (moving,))
            return op(*primals) if keeps_values else values, slopes

        op.defjvp(rule, symbolic_zeros=True)
        return op(arrays)

    return call


def differentiated_as(stand_in: Op, kernel: Op) -> Op:
    """The kernel, whose place a `stand_in` with the same results takes where an argument is being differentiated."""
    return _with_rule(kernel, stand_in, keeps_values=False)


def with_slope_of(formula: Op, kernel: Op) -> Op:
    """The kernel's results with the derivative of a `formula` in plain JAX, whose own results are never computed."""
    return _with_rule(kernel, formula, keeps_values=True)


def live(arrays: Any, count: jax.Array) -> Any:
    """Arrays [T, ...] with zeros in the padding. A kernel may leave NaN there, which a gradient of zero would keep."""

    def masked(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) < count, x, jnp.zeros((), x.dtype))

    return jax.tree.map(masked, arrays)
