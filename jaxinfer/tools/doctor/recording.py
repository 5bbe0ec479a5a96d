"""A model's logits on a few tokens, and its residual stream after every stage on the way there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.models.block import run_layer
from jaxinfer.models.cache import Cache
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.executor import Executor

TOKENS = 80  # more than a page of the cache
DECODE_TOKENS = 8  # the last tokens go in one at a time, since decode may have other kernels than prefill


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
