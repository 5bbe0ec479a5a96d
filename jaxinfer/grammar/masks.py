"""Token masks: uint32 [ceil(V / 32)], in which bit `token % 32` of word `token // 32` allows the token."""

from collections.abc import Iterable

import numpy as np


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def only(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    mask = np.zeros(mask_words(vocab_size), np.uint32)
    for token in tokens:
        if token < vocab_size:
            mask[token // 32] |= np.uint32(1 << token % 32)
    return mask


def narrowed(mask: np.ndarray | None, wanted: np.ndarray) -> np.ndarray:
    """The tokens of `mask` that are `wanted`, or all of them if none is."""
    if mask is None:
        return wanted
    return mask & wanted if (mask & wanted).any() else mask


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)
