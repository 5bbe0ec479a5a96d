"""Holds a model on this machine to a recording, and finds the first stage that departs from it.

Rounding grows from layer to layer, and would hide where a fault begins. So each stage starts from the recorded input,
and only the error that it adds is judged. The logits are then judged on a free run of the whole model.
"""

from typing import Any

import numpy as np

from jaxinfer.models.decoder import Decoder
from jaxinfer.tools.doctor.recording import DECODE_TOKENS, Recording, Stage, StageRunner, stages, whole_logits
from jaxinfer.tools.quality import scores

# docs/reference/accuracy.md has the differences between sound back ends that these are set from.
STAGE_ERROR_LIMIT = 0.1
MEAN_KL_LIMIT = 0.02
LEAST_AGREEMENT = 0.8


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
