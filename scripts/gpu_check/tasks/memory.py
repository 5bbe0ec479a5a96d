"""Memory as a user meets it: the whole card, a card of 8 GiB, and a cache that spills to the host."""

from typing import Any

import jax
import numpy as np

from gpu_check.tasks.requests import QUIET, bits, generate, prompts_of
from gpu_check.tasks.variants import Variant
from gpu_check.worker import Events, Result, attempt
from jaxinfer import LLM, CapacityError
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.loaders.open import describe
from jaxinfer.planner.budget import GIB, claim_device_memory
from jaxinfer.planner.planning import Options, make_plan

_LEAST_CLAIM = 0.85  # of the card's free memory; JAX alone takes 0.75 of its total
_SPILL_LIMIT = 0.1  # of the change that other tokens in the spilled pages make


def _pool(limit_gib: float) -> tuple[str, bool]:
    if not (stats := jax.local_devices()[0].memory_stats()):
        return "this device keeps no count", jax.default_backend() == "cpu"
    peak, size = stats["peak_bytes_in_use"] / GIB, stats["bytes_limit"] / GIB
    return f"{size:.2f} GiB, of which at most {peak:.2f} were in use", size <= limit_gib


def _runs_at(llm: LLM, depth: int, prompt: int) -> tuple[str, bool]:
    (result,) = generate(llm, prompts_of(prompt), 3, [depth])
    logprobs = [logprob for _, logprob in bits(result)]
    return f"logprobs {np.round(logprobs, 2).tolist()}", len(logprobs) == 3 and np.isfinite(logprobs).all()


def _full_batch(llm: LLM) -> tuple[str, bool]:
    results = generate(llm, prompts_of(*[40] * llm.plan.max_batch), 3)
    return f"{len(results)} sequences", np.isfinite([bits(result) for result in results]).all()


def small_card(variant: Variant, model: str) -> Events:
    """Every option but the memory has its default."""
    claim_device_memory("8GiB")
    llm = LLM(model, backend=variant.backend(), memory="8GiB", progress=False)
    plan, prompt = llm.plan, 40 if variant.interpreted else 600
    yield Result("plan", f"Plan, {variant.name}", "", str(plan), plan.device_bytes <= 8 * GIB)
    yield attempt("plan", "A full batch", "", _full_batch, llm)
    depth = (plan.device_context - prompt) // PAGE_TOKENS * PAGE_TOKENS - PAGE_TOKENS
    yield attempt("plan", f"With the card's cache full, at {depth:,}", "", _runs_at, llm, depth, prompt)
    if (depth := plan.device_context + 2048) + 2 * PAGE_TOKENS < plan.max_context:
        yield attempt("plan", f"Spilled, at {depth:,}", "", _runs_at, llm, depth, PAGE_TOKENS)
    yield attempt("plan", "JAX's pool", "", _pool, 8)


def _same_in_far_pages(llm: LLM, depth: int) -> tuple[str, bool]:
    """A deep sequence takes the first pages, so that its neighbour's lie where 32-bit offsets do not reach."""
    deep, prompt = prompts_of(2, 130)
    (near,), (_, far) = generate(llm, [prompt], 4), generate(llm, [deep, prompt], 4, [depth])
    same = bits(near) == bits(far) and np.isfinite(bits(near)).all()
    return "the same bits" if same else f"{bits(far)}, and alone {bits(near)}", same


def whole_card(variant: Variant, model: str, free_gib: float) -> Events:
    claim_device_memory()
    llm = LLM(model, backend=variant.backend(), max_batch=8, **QUIET)
    plan = llm.plan
    yield Result("memory", "Plan", "", str(plan))
    if not variant.interpreted:
        share = jax.local_devices()[0].memory_stats()["bytes_limit"] / GIB / free_gib
        yield Result("memory", "Claimed", "", f"{share:.1%} of the free {free_gib:.1f} GiB", _LEAST_CLAIM < share < 1)
    # Keys and values have an array each, and both should pass 4 GiB.
    depth = min(9 * GIB // plan.kv_bytes_per_token, plan.device_context - 6 * PAGE_TOKENS)
    label = f"Beside a sequence of {depth * plan.kv_bytes_per_token / GIB:.1f} GiB"
    yield attempt("memory", label, "", _same_in_far_pages, llm, depth)
    yield attempt("memory", "JAX's pool", "", _pool, free_gib)


def _budget_that_spills(model: str, backend: Any, roomy: LLM, options: dict[str, Any]) -> int:
    """The largest that keeps at most half of the context on the device."""
    header, backend = describe(model), choose_backend(backend)
    for memory in range(roomy.plan.device_bytes, 0, -roomy.plan.device["cache"] // 32):
        plan = make_plan(header.config, header.tensors, backend, Options(memory=memory, **options))
        if plan.device_context <= plan.max_context // 2:
            return memory
    raise CapacityError("no budget spills this model's cache")


def spill(variant: Variant, model: str) -> Events:
    """Pages on the host are read by other kernels, so the logits are close, and not equal."""
    context, backend = describe(model).config.context, variant.as_users_get_it()
    options = {"context": context, "kv_cache": "q4", "max_batch": 1}
    length, scored = context * 7 // 8, 8
    # Random weights attend almost evenly, so only long runs of one token make each part of the cache matter.
    prompt, other = (np.repeat(runs, length // 16).tolist() for runs in prompts_of(16, 16))
    other[length // 4 :] = prompt[length // 4 :]

    def logprobs(llm: LLM, tokens: list[int], continuation: list[int]) -> np.ndarray:
        return np.array(llm.score([(tokens, continuation)])[0].token_logprobs)

    with LLM(model, backend=backend, **options, **QUIET) as roomy:
        if variant.interpreted:  # a tiny cache is smaller than the buffers that spilling needs
            squeeze: dict[str, Any] = {"kv_placement": "host"}
        else:
            squeeze = {"memory": _budget_that_spills(model, backend, roomy, options)}
        with LLM(model, backend=backend, **squeeze, **options, **QUIET) as tight:
            yield Result("spill", f"Plan, {variant.name}", "", str(tight.plan))
            tokens, got = zip(*bits(generate(tight, [prompt], scored)[0]), strict=True)
        want, control = (logprobs(roomy, start, list(tokens)) for start in (prompt, other))
    error, effect = (np.sqrt(np.mean((values - want) ** 2)) for values in (np.array(got), control))
    text = f"differ by {error:.1e} from the card's alone; another first quarter of the prompt makes {effect:.1e}"
    yield Result("spill", f"Logprobs after {length:,} tokens", "", text, bool(error < _SPILL_LIMIT * effect))
