"""The kernels' values: against the reference, and in whole models against llama.cpp's logits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gpu_check.shapes import ALL_SHAPES
from gpu_check.tasks.variants import Variant
from gpu_check.worker import Events, attempt
from jaxinfer import load_model
from jaxinfer.backends import first_use, float_cases
from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.formulas import Gate
from jaxinfer.quant.formats import FORMATS

_GOLDEN_LIMIT = 1 / 4  # of llama.cpp's own error with int8 activations, as in the tests
_FAMILY_LIMIT = 2  # the same, where a token may change its experts
_LAST_STEP = 3  # tokens, few enough for the decode kernels
_GROUPS = {256: 4, 512: 8}  # query heads for each KV head, by the head's size


def _against_reference(check: Callable[..., Any], *case: Any) -> tuple[str, bool]:
    outcome = check(*case)
    note = "" if outcome.same_bits else ", and decode's bits differ from prefill's"
    return f"{outcome.error:.2f}{note}", outcome.passed and outcome.same_bits


def matmuls(variant: Variant, formats: list[str]) -> Events:
    kernels = variant.backend().kernels
    for name in formats:
        case = first_use.check_matmul, kernels, FORMATS[name]
        yield attempt("kernels", f"{name} matmul", variant.name, _against_reference, *case)


def experts(variant: Variant, formats: list[str]) -> Events:
    kernels = variant.backend().kernels
    for name in formats:
        case = first_use.check_experts, kernels, FORMATS[name], Gate.CLAMPED if name == "MXFP4" else Gate.SILU
        yield attempt("kernels", f"{name} experts", variant.name, _against_reference, *case)


def float_ops(variant: Variant) -> Events:
    kernels = variant.backend().kernels
    for name in float_cases.COMPARISONS:
        yield attempt("kernels", name, variant.name, _against_reference, first_use.check_float_op, kernels, name)


def attentions(variant: Variant, shape: str, caches: list[str]) -> Events:
    kernels, sizes = variant.backend().kernels, ALL_SHAPES[shape]
    for name in caches:
        case = first_use.check_attention, kernels, CACHE_FORMATS[name], sizes.heads // sizes.kv_heads, sizes.head_dim
        yield attempt("kernels", f"{name} attention", variant.name, _against_reference, *case)


def heads(variant: Variant, dim: int, caches: list[str]) -> Events:
    kernels = variant.backend().kernels
    for name in caches:
        case = first_use.check_attention, kernels, CACHE_FORMATS[name], _GROUPS[dim], dim
        yield attempt("heads", f"{dim}, {name}", variant.name, _against_reference, *case)


def _squared_errors(path: Path, backend: Backend) -> list[np.ndarray]:
    """Of a fixture's logits, [tokens, vocabulary]: in a prefill, and in a short step after it."""
    model, expected = load_model(path, backend=backend, progress=False), np.load(path.with_suffix(".npz"))
    step = jax.jit(lambda model, tokens, cache: model(tokens, cache))
    cache, logits = model.init_cache(1, len(expected["tokens"])), []
    for tokens in np.split(expected["tokens"], [-_LAST_STEP]):
        out, cache = step(model, tokens[None], cache)
        logits.append(np.asarray(out[0]))
    return np.split((np.concatenate(logits) - expected["logits"]) ** 2, [-_LAST_STEP])


def _within(limit: float, errors: list[float]) -> tuple[str, bool]:
    return ", ".join(f"{error / limit:.2f}" for error in errors), all(error < limit for error in errors)


def _golden_error(path: Path, backend: Backend) -> tuple[str, bool]:
    limit = _GOLDEN_LIMIT * np.load(path.with_suffix(".npz"))["peer_rms_error"]
    return _within(limit, [np.sqrt(squares.mean()) for squares in _squared_errors(path, backend)])


def _family_error(path: Path, backend: Backend) -> tuple[str, bool]:
    limit = _FAMILY_LIMIT * np.load(path.with_suffix(".npz"))["peer_error"]
    return _within(limit, [np.median(np.sqrt(squares.mean(1))) for squares in _squared_errors(path, backend)])


def family(variant: Variant, path: Path) -> Events:
    yield attempt("families", path.stem, variant.name, _family_error, path, variant.backend())


def golden(variant: Variant, paths: list[str]) -> Events:
    backend = variant.backend()
    for path in map(Path, paths):
        yield attempt("golden", path.stem, variant.name, _golden_error, path, backend)
