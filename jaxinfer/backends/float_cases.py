"""As `kernel_cases`, for the ops without a weight format: gates, soft cap, router, adapters and recurrences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.kernel_cases import Agreement, distance, run_case, run_reference
from jaxinfer.backends.kernels import REFERENCE, Kernels
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import Adapted, DeltaWeights, Gate, LowRank
from jaxinfer.quant.array import Norm

_TOKENS, _FEW = 37, 3
_WIDTH = 1100  # ends inside a program's block


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _compare_by_token(case: Callable[..., Any], name: str, kernels: Kernels, inputs: Any) -> Agreement:
    """All tokens, and then the first few again."""
    want, op = run_reference(case, getattr(REFERENCE, name), inputs), getattr(kernels, name)
    many, few = run_case(case, op, inputs), run_case(case, op, jax.tree.map(lambda x: x[:_FEW], inputs))
    error = distance(np.concatenate([many, few]), np.concatenate([want, want[:_FEW]]))
    return Agreement(error, np.array_equal(many[:_FEW], few))


def _compare_by_value(name: str, arrays: int, constants: tuple[float, ...], kernels: Kernels) -> Agreement:
    def case(op: Callable[..., Any], inputs: list[jax.Array]) -> jax.Array:
        return op(*inputs, *constants, jnp.int32(len(inputs[0])))

    return _compare_by_token(case, name, kernels, _normal(*[(_TOKENS, _WIDTH)] * arrays))


def _compare_gate(kernels: Kernels, kind: int = Gate.SILU) -> Agreement:
    def case(op: Callable[..., Any], inputs: list[jax.Array]) -> jax.Array:
        return op(Gate(kind), *inputs, jnp.int32(len(inputs[0])))

    return _compare_by_token(case, "gate", kernels, _normal(*[(_TOKENS, _WIDTH)] * 2))


def _compare_low_rank(kernels: Kernels) -> Agreement:
    x, product, a, b = _normal(*[(_TOKENS, _WIDTH)] * 2, *[(2, 2, 16, _WIDTH)] * 2)

    def case(op: Callable[..., Any], inputs: list[jax.Array]) -> jax.Array:
        x, product, chosen = inputs
        adapted = Adapted((None, LowRank(jnp.asarray(a / 128), jnp.asarray(b))), chosen)
        return op((x, product), x, adapted, jnp.int32(1), jnp.int32(len(x)))[1]

    return _compare_by_token(case, "add_low_rank", kernels, [x, product, np.arange(_TOKENS, dtype=np.int32) % 3 - 1])


def _two_sequences(first: int, second: int) -> RaggedBatch:
    """Of these lengths. The first goes on from row 2, and the second starts in row 0."""
    fields: list[Any] = [np.array(x, np.int32) for x in ([0, first, first + second], [5, 0], [[0], [0]], [2, 0])]
    return RaggedBatch(*fields)


def _compare_with_rows(case: Callable[..., Any], name: str, kernels: Kernels, inputs: Any, rows: Any) -> Agreement:
    """Both sequences, and then the first tokens of one again."""
    batch, op = _two_sequences(_TOKENS - 2, 2), getattr(kernels, name)
    want, want_rows = run_reference(case, getattr(REFERENCE, name), inputs, rows, batch)
    many, got_rows = run_case(case, op, inputs, rows, batch)
    few, _ = run_case(case, op, [x[:_FEW] for x in inputs], rows, _two_sequences(_FEW, 0))
    errors = distance(many, want), distance(few, want[:_FEW]), distance(got_rows, want_rows)
    return Agreement(float(np.max(errors)), np.array_equal(many[:_FEW], few))


def _compare_conv(kernels: Kernels, tap_count: int = 4) -> Agreement:
    x, taps, history = _normal((_TOKENS, _WIDTH), (2, _WIDTH, tap_count), (3, 2, tap_count - 1, _WIDTH))

    def case(op: Callable[..., Any], inputs: list[jax.Array], history: jax.Array, batch: RaggedBatch) -> Any:
        return op(*inputs, jnp.asarray(taps), jnp.int32(1), history, jnp.int32(1), batch, True)

    return _compare_with_rows(case, "causal_conv", kernels, [x], history)


def _compare_delta(kernels: Kernels, dim: int = 128) -> Agreement:
    key_heads, heads = 2, 4
    widths = (2 * key_heads + heads) * dim, heads * dim, heads, heads
    *inputs, decay, dt_bias, gains, state = _normal(
        *((_TOKENS, width) for width in widths), (2, heads), (2, heads), (2, dim), (3, 2, heads, dim, dim)
    )

    def case(op: Callable[..., Any], inputs: list[jax.Array], state: jax.Array, batch: RaggedBatch) -> Any:
        weights = DeltaWeights(-jnp.abs(decay) / 8, jnp.asarray(dt_bias), Norm(jnp.asarray(gains), 1e-6))
        return op(*inputs, weights, jnp.int32(1), state, jnp.int32(1), batch)

    return _compare_with_rows(case, "gated_delta", kernels, inputs, state)


def _compare_route(kernels: Kernels, experts: int = 128, used: int = 8) -> Agreement:
    def case(op: Callable[..., Any], logits: jax.Array) -> jax.Array:
        """The choices stand among the shares, so that another choice is an error."""
        chosen, shares = op(logits, used, jnp.int32(len(logits)))
        return jnp.concatenate([chosen / experts, shares], 1)

    logits = np.round(8 * _normal((_TOKENS, experts))[0]) / 8  # with ties
    return _compare_by_token(case, "route", kernels, logits)


# By the op's name in `Kernels`. Each takes the kernels, and then any `sizes`.
COMPARISONS: dict[str, Callable[..., Agreement]] = {
    "sigmoid_gate": partial(_compare_by_value, "sigmoid_gate", 2, ()),
    "gelu_gate": partial(_compare_by_value, "gelu_gate", 2, ()),
    "soft_cap": partial(_compare_by_value, "soft_cap", 1, (2.0,)),
    "gate": _compare_gate,
    "add_low_rank": _compare_low_rank,
    "causal_conv": _compare_conv,
    "gated_delta": _compare_delta,
    "route": _compare_route,
}


def sizes(name: str, arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """What in a call's arguments shapes its kernel: taps, a head size, the gate's kind or the router's numbers."""
    if name == "causal_conv":
        _, taps, *_ = arguments
        return (taps.shape[-1],)
    if name == "gated_delta":
        *_, state, _slot, _batch = arguments
        return (state.shape[-1],)
    if name == "gate":
        return (int(arguments[0]),)
    if name == "route":
        logits, used, _count = arguments
        return logits.shape[1], used
    return ()
