"""Each sampling rule in plain float64 NumPy, with sorts."""

import numpy as np


def softmax(scores):
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def adjusted(logits, params, prompt, generated):
    logits = logits.astype(np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    sequence = [(token, False) for token in prompt] + [(token, True) for token in generated]
    if params.penalty_window is not None and params.penalty_window >= 0:
        sequence = sequence[max(len(sequence) - params.penalty_window, 0) :]
    for token in {token for token, _ in sequence}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
        count = sequence.count((token, True))
        logits[token] -= count * params.frequency_penalty + (count > 0) * params.presence_penalty
    return logits


def smallest_set(probabilities, mass):
    return np.searchsorted(np.cumsum(probabilities), mass) + 1


def filtered(scores, kept, params):
    if params.top_k > 0:
        kept = kept[: params.top_k]
    if params.tail_free_z < 1 and len(kept) > 2:
        bends = np.abs(np.diff(softmax(scores[kept[:128]]), 2))
        kept = kept[: max(np.argmax(np.cumsum(bends) / bends.sum() > params.tail_free_z), 1)]
    if params.typical_p < 1:
        p = softmax(scores[kept])
        closest = np.argsort(np.abs(-np.log(p) - -(p * np.log(p)).sum()))
        kept = kept[np.sort(closest[: smallest_set(p[closest], params.typical_p)])]
    if params.top_p < 1:
        kept = kept[: smallest_set(softmax(scores[kept]), params.top_p)]
    p = softmax(scores[kept])
    return kept[p >= params.min_p * p.max()]


def mirostat(scores, kept, version, mu):
    p = softmax(scores[kept])
    if version == 2:
        return kept[: max((-np.log2(p) <= mu).sum(), 1)]
    ranks = np.arange(1, min(len(p), 100))
    t, b = np.log((ranks + 1) / ranks), np.log(p[ranks - 1] / p[ranks])
    s = (t * b).sum() / (t * t).sum()
    return kept[: max(int(((s - 1) * 2**mu / (1 - len(scores) ** (1 - s))) ** (1 / s)), 1)]


def distribution(logits, params, prompt=(), generated=(), allowed=None, mu=None):
    logits = adjusted(logits, params, prompt, generated)
    if allowed is not None:
        logits[~allowed] = -np.inf
    kept = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    temperature = params.temperature or 1
    if params.temperature == 0:
        kept = kept[:1]
    elif params.mirostat:
        kept = mirostat(logits / temperature, kept, params.mirostat, 2 * params.mirostat_tau if mu is None else mu)
    else:
        kept = filtered(logits if params.temperature_last else logits / temperature, kept, params)
    probabilities = np.zeros(len(logits))
    probabilities[kept] = softmax(logits[kept] / temperature)
    return probabilities
