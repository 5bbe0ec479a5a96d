"""Every op as the doctor sees it: the kernels that it takes, a comparison with the reference, and work to time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxinfer.backends import expert_cases, float_cases, kernel_cases
from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.kernel_cases import Agreement, distance, run_case, run_reference
from jaxinfer.backends.kernels import FLOAT32_LIMIT, REFERENCE
from jaxinfer.config import CACHE_FORMATS, CacheFormat
from jaxinfer.errors import InputError, JaxinferWarning
from jaxinfer.formulas import Gate
from jaxinfer.quant.array import Norm, QuantArray
from jaxinfer.quant.formats import FORMATS, Q4_K, Format
from jaxinfer.sampling.batch import SamplingBatch
from jaxinfer.sampling.sampler import sample_step, start_state
from jaxinfer.tools.doctor import workloads

MODEL = "model"  # the tiny looped model, which `--only` names like an op
# The CPU kernels round activations to 8 bits for quantized weights, and queries and softmax weights to 14 bits for
# q8 pages and to 8 bits for smaller ones. Each limit is about twice the error that this gives.
_CPU_MATMUL_LIMITS = {32: 2.0**-6, 256: 2.0**-5}  # by the values that share a scale
_CPU_ATTENTION_LIMITS = {"q8": 2.0**-11, "q4": 2.0**-5, "q3": 2.0**-5}
STEPS = {"decode": 1, "prefill": workloads.PREFILL_TOKENS}
_PALLAS_CALLS = "pallas_call", "core_map", "mpmd_map"


class Op(NamedTuple):
    name: str
    compare: Callable[[Backend], Agreement]
    limit: Callable[[Backend], float]  # on `kernel_cases.distance`
    work: Callable[[Backend, int, int], workloads.Work]  # for this many tokens, over about this many bytes
    timed_tokens: int


def unchecked(backend: Backend) -> Backend:
    """Without the check on first use, which would put the reference in the place of a wrong kernel."""
    return replace(backend, tuning=replace(backend.tuning, device=None)) if backend.tuning else backend


def _product_limit(format: Format | CacheFormat, backend: Backend) -> float:
    if backend.name != "cpu" or not format.quantized:
        return backend.kernels.tolerance(format)
    return _CPU_MATMUL_LIMITS[format.block_values] if isinstance(format, Format) else _CPU_ATTENTION_LIMITS[format.name]


def _compare_matmul(format: Format, backend: Backend) -> Agreement:
    return kernel_cases.compare_matmul(format, backend.kernels)


def _compare_attention(format: CacheFormat, backend: Backend) -> Agreement:
    return kernel_cases.compare_attention(format, workloads.GROUP, workloads.HEAD_DIM, backend.kernels)


def _compare_experts(backend: Backend) -> Agreement:
    return expert_cases.compare_experts(Q4_K, backend.kernels, Gate.SILU)


def _experts_limit(backend: Backend) -> float:
    return expert_cases.PRODUCTS * _product_limit(Q4_K, backend)


def _compare_by_token(case: Callable[..., Any], op: Any, per_token: Any, shared: Any, want: np.ndarray) -> Agreement:
    many, few = (run_case(case, op, jax.tree.map(lambda x, n=n: x[:n], per_token), shared) for n in (len(want), 3))
    return Agreement(distance(np.concatenate([many, few]), np.concatenate([want, want[:3]])), (many[:3] == few).all())


def _normalize(rms_norm: Callable[..., Any], x: jax.Array, norm: Norm) -> jax.Array:
    return rms_norm(x, norm, jnp.int32(1), jnp.int32(len(x)))


def _compare_norm(backend: Backend) -> Agreement:
    rng = np.random.default_rng(0)
    x, norm = rng.standard_normal((37, 576), np.float32), Norm(jnp.asarray(1 + rng.random((2, 576), np.float32)), 0.01)
    want = run_reference(_normalize, REFERENCE.rms_norm, x, norm)
    return _compare_by_token(_normalize, backend.kernels.rms_norm, x, norm, want)


def _turn(rope: Callable[..., Any], inputs: Sequence[jax.Array], _: None) -> jax.Array:
    return rope(*inputs, jnp.int32(len(inputs[0])))


def _compare_rope(backend: Backend) -> Agreement:
    rng = np.random.default_rng(0)
    x, turns = rng.standard_normal((37, 6, 128), np.float32), 7 * rng.random((37, 64), np.float32)
    inputs = x, np.cos(turns), np.sin(turns)
    want = run_reference(_turn, REFERENCE.rope, inputs, None)
    return _compare_by_token(_turn, backend.kernels.rope, inputs, None, want)


def _look_up(embed: Callable[..., Any], tokens: jax.Array, tables: Sequence[QuantArray]) -> jax.Array:
    return jnp.stack([embed(tokens, table, jnp.int32(len(tokens))) for table in tables], 1)


def _compare_embed(backend: Backend) -> Agreement:
    """A table in each of its formats."""
    formats = backend.kernels.formats
    tokens = np.random.default_rng(0).permutation(150).astype(np.int32)
    plain, packed = (
        [kernel_cases.random_weight(format, kernels, 1, len(tokens), 256).banks[0] for format in formats]
        for kernels in (REFERENCE, backend.kernels)
    )
    want = run_reference(_look_up, REFERENCE.embed, tokens, plain)
    return _compare_by_token(_look_up, backend.kernels.embed, tokens, packed, want)


def _draw(backend: Any, inputs: tuple[jax.Array, SamplingBatch], _: None) -> jax.Array:
    """Each row's token and the likeliest ones, as numbers among their logprobs, so that another token is an error."""
    logits, batch = inputs
    drawn = sample_step(logits, batch, start_state(batch), backend=backend)[0]
    tokens = jnp.column_stack([drawn.tokens, drawn.top_tokens]) % 16
    return jnp.column_stack([tokens, drawn.logprob, drawn.top_logprobs]).astype(jnp.float32)


def _compare_sampler(backend: Backend) -> Agreement:
    logits = 3 * np.random.default_rng(0).standard_normal((16, 2000), np.float32)
    inputs = logits, workloads.sampling_batch(*logits.shape)
    want = run_reference(_draw, Backend("xla"), inputs, None)  # type: ignore[arg-type]
    return _compare_by_token(_draw, backend, inputs, None, want)


def _float32_limit(backend: Backend) -> float:
    return FLOAT32_LIMIT


def _with_formats(name: str, formats: Any, compare: Callable[..., Any], work: Callable[..., Any]) -> list[Op]:
    return [
        Op(f"{name}:{f.name}", partial(compare, f), partial(_product_limit, f), partial(work, f), 1) for f in formats
    ]


def _float_op(name: str, timed_tokens: int) -> Op:
    def compare(backend: Backend) -> Agreement:
        return float_cases.COMPARISONS[name](backend.kernels)

    return Op(name, compare, _float32_limit, getattr(workloads, name), timed_tokens)


OPS = [
    *_with_formats("matmul", FORMATS.values(), _compare_matmul, workloads.matmul),
    *_with_formats("attention", CACHE_FORMATS.values(), _compare_attention, workloads.attention),
    Op("rms_norm", _compare_norm, _float32_limit, workloads.rms_norm, workloads.PREFILL_TOKENS),
    Op("rope", _compare_rope, _float32_limit, workloads.rope, workloads.PREFILL_TOKENS),
    Op("embed", _compare_embed, _float32_limit, workloads.embed, workloads.PREFILL_TOKENS),
    *(_float_op(name, workloads.PREFILL_TOKENS) for name in ("sigmoid_gate", "gelu_gate", "soft_cap", "causal_conv")),
    _float_op("gated_delta", 1),
    _float_op("route", workloads.PREFILL_TOKENS),
    Op("experts", _compare_experts, _experts_limit, workloads.experts, 1),
    Op("sample", _compare_sampler, _float32_limit, workloads.sample, 16),
]


def offered(ops: Sequence[Op], backend: Backend) -> list[Op]:
    """Without the matmuls of the formats that this back end widens, and so never multiplies."""
    widened = {f"matmul:{name}" for name, format in FORMATS.items() if format not in backend.kernels.formats}
    return [op for op in ops if op.name not in widened]


def select(only: Sequence[str]) -> tuple[list[Op], bool]:
    """The ops that these names stand for, and whether the tiny model is among them. No names stand for all."""
    spellings = {op.name: {op.name.lower(), op.name.partition(":")[0]} for op in OPS}
    wanted = {name.lower() for name in only}
    if unknown := wanted.difference({MODEL}, *spellings.values()):
        raise InputError(
            f"--only {min(unknown)} names no row; choose among matmul, attention, {', '.join(spellings)}, {MODEL}"
        )
    return [op for op in OPS if not wanted or wanted & spellings[op.name]], not wanted or MODEL in wanted


def kernel_names(jaxpr: Any) -> Iterator[str]:
    """Read from a traced program, so that no list of them can go stale."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ffi_call":
            yield f"C++ {equation.params['target_name'].removeprefix('jaxinfer_')}"
        elif equation.primitive.name in _PALLAS_CALLS:
            yield f"Pallas {equation.params.get('name') or 'kernel'}"
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from kernel_names(inner)


def trace_route(op: Op, backend: Backend) -> tuple[dict[str, list[str]], list[str]]:
    """The kernels of each step, none if XLA does it all; and what the back end warned of as it chose them."""
    route = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxinferWarning)
        for step, tokens in STEPS.items():
            work = op.work(backend, tokens, 0)
            route[step] = list(dict.fromkeys(kernel_names(jax.make_jaxpr(work.function)(*work.arguments).jaxpr)))
    return route, [str(warning.message) for warning in caught if warning.category is JaxinferWarning]
