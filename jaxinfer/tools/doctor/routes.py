"""Which kernels an op takes. They are read from its traced program, so no list of them can go stale."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxinfer.backends.dispatch import Backend
from jaxinfer.errors import JaxinferWarning
from jaxinfer.tools.doctor.cases import Op
from jaxinfer.tools.doctor.workloads import PREFILL_TOKENS

STEPS = {"decode": 1, "prefill": PREFILL_TOKENS}
_PALLAS_CALLS = "pallas_call", "core_map", "mpmd_map"


def kernel_names(jaxpr: Any) -> Iterator[str]:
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
