"""Derivatives for every back end: its kernels give the values, and `formulas` in plain JAX give the slopes."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxinfer.backends.gradients import formulas
from jaxinfer.backends.gradients.attention import attention as attention_formula
from jaxinfer.backends.gradients.rules import differentiated_as, with_slope_of
from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.formulas import Gate

OWN_STATE = "own_state"  # names a layer's slot of the cache, which is all that it needs to run again


def _on_own_slot(op: Callable[..., Any], like: Callable[..., Any], state_name: str) -> Callable[..., Any]:
    """Runs an op on a copy of its slot of the state. Otherwise a gradient would keep the whole cache for each layer.

    The op takes its arguments in the order of `like`, which names the state and the `slot`.
    """
    names = list(inspect.signature(like).parameters)
    state_position, slot_position = names.index(state_name), names.index("slot")

    def call(*given: Any, **options: Any) -> Any:
        arguments = list(given)
        state, slot = given[state_position], sum(jax.tree.leaves(given[slot_position]))
        own = jax.tree.map(lambda plane: checkpoint_name(lax.dynamic_slice_in_dim(plane, slot, 1, 1), OWN_STATE), state)
        arguments[state_position], arguments[slot_position] = own, jnp.int32(0)
        *results, own = op(*arguments, **options)
        return *results, jax.tree.map(
            lambda plane, new: lax.dynamic_update_slice_in_dim(plane, new, slot, 1), state, own
        )

    return call


def differentiable(kernels: Kernels) -> Kernels:
    """Outside `grad` and `jvp`, these run exactly as the kernels do. What is differentiated must not use `feeds`."""
    slopes: dict[str, Any] = {name: getattr(formulas, name) for name in ("rms_norm", "gate", "experts")}
    for name in ("rope", "sigmoid_gate", "gelu_gate", "soft_cap", "route"):
        slopes[name] = formulas.by_token(getattr(REFERENCE, name))
    ops: dict[str, Any] = {name: with_slope_of(formula, getattr(kernels, name)) for name, formula in slopes.items()}

    products = with_slope_of(formulas.linear, kernels.linear)

    def linear(x: Any, weights: Any, layer: Any, count: Any, *fused: Any, feeds: Any = None, **options: Any) -> Any:
        norm, residual, gated = fused
        results = products(x, weights, layer, count, norm, residual, Gate.NONE, **options)
        return (ops["gate"](gated, *results, count),) if gated else results

    attend = _on_own_slot(with_slope_of(attention_formula, kernels.attention), attention_formula, "pool")
    stand_ins = {
        "linear": linear,
        "attention": lambda *arguments, feeds=None, **options: attend(*arguments, **options),
        "causal_conv": _on_own_slot(
            with_slope_of(formulas.causal_conv, kernels.causal_conv), REFERENCE.causal_conv, "history"
        ),
        "gated_delta": _on_own_slot(
            with_slope_of(formulas.gated_delta, kernels.gated_delta), REFERENCE.gated_delta, "state"
        ),
    }
    ops |= {name: differentiated_as(stand_in, getattr(kernels, name)) for name, stand_in in stand_ins.items()}
    return kernels._replace(**ops)
