"""Records a model's logits and its residual stream after every stage, and holds another machine to that recording.

Rounding grows from layer to layer, and would hide where a fault begins. So each stage starts from the recorded input,
and only the error that it adds is judged. The logits are then judged on a free run of the whole model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.models.block import run_layer
from jaxinfer.models.decoder import Cache, Decoder
from jaxinfer.models.executor import Executor
from jaxinfer.tools.quality import scores

TOKENS = 80  # more than a page of the cache
DECODE_TOKENS = 8  # the last tokens go in one at a time, since decode may have other kernels than prefill
# docs/reference/accuracy.md has the differences between sound back ends that these are set from.
STAGE_ERROR_LIMIT = 0.1
MEAN_KL_LIMIT = 0.02
LEAST_AGREEMENT = 0.8


class Stage(NamedTuple):
    kind: str  # "embedding", "layer", "norm" (at the end of a pass) or "output"
    loop: int | None = None
    layer: int | None = None


@dataclass(frozen=True)
class Recording:
    tokens: np.ndarray  # int32 [T]
    streams: np.ndarray  # float32 [stages - 1, T, D]: the result of each stage but the output
    logits: np.ndarray  # float32 [T, V]


def stages(config: ModelConfig) -> list[Stage]:
    found = [Stage("embedding")]
    for loop in range(config.num_loops):
        found += [*(Stage("layer", loop, layer) for layer in range(config.layers)), Stage("norm", loop)]
    return [*found, Stage("output")]


def run_stages(model: Decoder, tokens: np.ndarray, decoded: int = DECODE_TOKENS) -> Recording:
    results, runner = [tokens], StageRunner(model, len(tokens), decoded)
    for stage in stages(model.config):
        results.append(runner.run(stage, results[-1]))
    return Recording(tokens, np.stack(results[1:-1]), results[-1])


def record(model: Decoder, tokens: np.ndarray) -> Recording:
    return replace(run_stages(model, tokens), logits=whole_logits(model, tokens))


def _steps(tokens: int, decoded: int) -> Iterator[slice]:
    """One prefill, then single tokens."""
    prompt = max(tokens - decoded, 1)
    yield slice(0, prompt)
    yield from (slice(position, position + 1) for position in range(prompt, tokens))


def empty_cache(model: Decoder, tokens: int) -> Cache:
    (device,) = model.output_norm.weight.devices()
    return jax.device_put(model.init_cache(1, tokens, "f16"), device)


def whole_logits(model: Decoder, tokens: np.ndarray) -> np.ndarray:
    """Through the model's own scans, as generation runs it."""
    cache, parts = empty_cache(model, len(tokens)), []
    for step in _steps(len(tokens), DECODE_TOKENS):
        logits, cache = model(tokens[None, step], cache)  # type: ignore[arg-type]
        parts.append(np.asarray(logits)[0])
    return np.concatenate(parts)


@partial(jax.jit, static_argnames="kind", donate_argnames="cache")
def _run_stage(model: Decoder, kind: str, x: jax.Array, cache: Cache, past: Any, loop: Any, parts: Any) -> Any:
    batch = cache.replace(lengths=past[None]).batch(jnp.array([len(x)]))
    if kind == "embedding":
        return model.embed(x, batch.count), cache
    if kind == "norm":
        return model.end_pass(x, loop, batch.count), cache
    if kind == "output":
        return model.logits(x, batch.count), cache
    run = Executor(model.config, model.backend, len(x), cache.state, batch)
    run.start_pass(loop)
    return run_layer(parts, x, run), cache.with_state(run.state)


class StageRunner:
    """Runs one stage at a time on all of a sequence's tokens, from any input."""

    def __init__(self, model: Decoder, tokens: int, decoded: int = DECODE_TOKENS) -> None:
        self.model, self.cache, self.steps = model, empty_cache(model, tokens), list(_steps(tokens, decoded))

    def run(self, stage: Stage, x: np.ndarray) -> np.ndarray:
        results = []
        for step in self.steps:
            past, loop, count = np.array([step.start, stage.loop or 0, step.stop - step.start], np.int32)
            parts = [] if stage.layer is None else list(self.model.block.bind(stage.layer, count).values())
            result, self.cache = _run_stage(self.model, stage.kind, x[step], self.cache, past, loop, parts)
            results.append(np.asarray(result))
        return np.concatenate(results)


def _stage_error(stage: Stage, x: np.ndarray, got: np.ndarray, want: np.ndarray) -> float:
    """Each token's error over the size of what the stage contributes, as the worse RMS of prefill and decode."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    if stage.kind == "output":  # a softmax ignores what all logits share
        got, want = got - got.mean(-1, keepdims=True), want - want.mean(-1, keepdims=True)
    contribution = want - x if stage.kind == "layer" else want
    # A layer that adds next to nothing must not be judged on the rounding of the stream that it adds to.
    size = np.linalg.norm(contribution, axis=-1) + 1e-4 * np.linalg.norm(want, axis=-1) + 1e-30
    squares = (np.linalg.norm(got - want, axis=-1) / size) ** 2
    if not np.isfinite(squares).all():
        return np.inf
    return max(float(np.sqrt(part.mean())) for part in np.split(squares, [-DECODE_TOKENS]) if len(part))


def _score(saved: Recording, logits: np.ndarray) -> tuple[float, float]:
    """The mean KL from the recording, and the share of positions with the same top token."""
    if not (np.isfinite(logits).all() and np.isfinite(saved.logits).all()):
        return np.inf, 0.0
    runs = {"saved": lambda _: iter([saved.logits]), "here": lambda _: iter([logits])}
    here = scores.compare(runs, [saved.tokens])["settings"][1]
    return here["mean_kl"], here["top_token_agreement"]


def compare(model: Decoder, saved: Recording) -> dict[str, Any]:
    """The recording must have this model's shapes."""
    runner, errors = StageRunner(model, len(saved.tokens)), []
    inputs, results = [saved.tokens, *saved.streams], [*saved.streams, saved.logits]
    for stage, x, want in zip(stages(model.config), inputs, results, strict=True):
        with np.errstate(invalid="ignore"):
            error = _stage_error(stage, x, runner.run(stage, x), want)
        errors.append({"stage": stage.kind, "pass": stage.loop, "layer": stage.layer, "error": error})
    logits = whole_logits(model, saved.tokens)
    kl, agreement = _score(saved, logits)
    first = next((entry for entry in errors if entry["error"] > STAGE_ERROR_LIMIT), None)  # type: ignore[operator]
    return {
        "ok": first is None and kl <= MEAN_KL_LIMIT and agreement >= LEAST_AGREEMENT,
        "same_bits": np.array_equal(logits, saved.logits),
        "mean_kl": kl,
        "top_token_agreement": agreement,
        "first_divergence": first,
        "worst_stage": max(errors, key=lambda entry: entry["error"]),  # type: ignore[arg-type,return-value]
        "limits": {"mean_kl": MEAN_KL_LIMIT, "top_token_agreement": LEAST_AGREEMENT, "stage_error": STAGE_ERROR_LIMIT},
        "stages": errors,
    }
