"""Cuts a text into windows and scores logits against a baseline's. Any engine's logits will do."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinfer.errors import InputError, JaxinferError

DEFAULT_TOKENS = 8192
DEFAULT_WINDOW = 2048
MAX_TOKENS = 1 << 24
FIRST_DEPTH_BAND = 128  # each later band is twice as deep
_ROWS_AT_ONCE = 8  # keeps the float64 copies in the processor's cache

# Reads one window from an empty cache and yields float32 [T, V] logits, in chunks of the same sizes for every run.
Run = Callable[[np.ndarray], Iterator[np.ndarray]]


def cut_windows(ids: Sequence[int], *, tokens: int, window: int, bos: int | None) -> list[np.ndarray]:
    """Windows that hold at most `tokens` positions together; each starts with `bos` if the model wants one."""
    if window < 2 or tokens < 2:
        raise InputError(f"window={window} and tokens={tokens} must both be at least 2")
    prefix = [] if bos is None else [bos]
    windows = []
    start = 0
    while tokens >= 2 and start < len(ids):
        body = ids[start : start + min(window, tokens) - len(prefix)]
        if len(prefix) + len(body) >= 2:
            windows.append(np.array([*prefix, *body], np.int32))
        start += len(body)
        tokens -= len(prefix) + len(body)
    if not windows:
        raise InputError(f"the text has {len(ids)} tokens, too few to score; give a few thousand words")
    return windows


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _score_chunk(logits: Mapping[str, np.ndarray], targets: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields runs' (loss, KL, same top token) as float64 [rows, 3]. The loss is NaN where the target is -1."""
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        logprobs = {name: _log_softmax(values[rows]) for name, values in logits.items()}
        baseline = next(iter(logprobs.values()))
        weights = np.exp(baseline)
        for name, own in logprobs.items():
            loss = np.where(targets[rows] < 0, np.nan, -own[np.arange(len(own)), targets[rows]])
            kl = np.einsum("tv,tv->t", weights, baseline - own)
            if not np.isfinite(kl).all():
                raise JaxinferError(f"the {name} run gave logits that are not finite; the weights may be damaged")
            yield name, np.stack([loss, kl, own.argmax(-1) == baseline.argmax(-1)], axis=1)


def _summary(scores: np.ndarray) -> dict[str, Any]:
    loss, kl, same_top = scores.T
    loss = loss[~np.isnan(loss)]
    return {
        "positions": len(kl),
        "perplexity": float(np.exp(loss.mean())) if len(loss) else None,
        "mean_kl": float(kl.mean()),
        "p99_kl": float(np.percentile(kl, 99)),
        "top_token_agreement": float(same_top.mean()),
    }


def _depth_bands(longest: int) -> Iterator[tuple[int, int]]:
    start, end = 0, FIRST_DEPTH_BAND
    while start < longest:
        yield start, min(end, longest)
        start, end = end, 2 * end


def compare(
    runs: Mapping[str, Run], windows: Sequence[np.ndarray], advance: Callable[[int], object] = lambda tokens: None
) -> dict[str, Any]:
    """Scores every position of every run against the first run. Only one chunk of logits per run is ever held."""
    parts = defaultdict(list)
    for window in windows:
        targets = np.concatenate([window[1:], [-1]])
        done = 0
        for chunk in zip(*(run(window) for run in runs.values()), strict=True):
            size = len(chunk[0])
            for name, rows in _score_chunk(dict(zip(runs, chunk, strict=True)), targets[done : done + size]):
                parts[name].append(rows)
            done += size
            advance(size)

    depths = np.concatenate([np.arange(len(window)) for window in windows])
    settings = []
    for name in runs:
        scores = np.concatenate(parts[name])
        by_depth = [
            {"start": start, "end": end, **_summary(scores[(depths >= start) & (depths < end)])}
            for start, end in _depth_bands(len(windows[0]))
        ]
        settings.append({"name": name, **_summary(scores), "by_depth": by_depth})
    return {
        "baseline": next(iter(runs)),
        "tokens": len(depths),
        "window": len(windows[0]),
        "tokens_sha256": hashlib.sha256(np.concatenate(windows).astype("<i4").tobytes()).hexdigest(),
        "settings": settings,
    }
