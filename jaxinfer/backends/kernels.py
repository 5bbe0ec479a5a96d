"""What a back end provides. The reference modules define each result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.backends.reference import attention as attention_reference
from jaxinfer.backends.reference import matmul as matmul_reference
from jaxinfer.backends.reference import rowwise as rowwise_reference
from jaxinfer.quant.formats import Format


class Kernels(NamedTuple):
    layout: str  # the weight layout that `linear` reads
    # Rearranges GGUF rows, uint8 [rows, row bytes], into that layout's planes, which are given as [tiles, ...].
    repack: Callable[[Format, np.ndarray, Sequence[np.ndarray]], None]
    linear: Callable[..., tuple[jax.Array, ...]]
    attention: Callable[..., Any]
    rms_norm: Callable[..., jax.Array]
    rope: Callable[..., jax.Array]
    embed: Callable[..., jax.Array]
    # Whether `attention` also takes RoPE's `angles` and the terms of a slot, and both it and `linear` the weight that
    # their result `feeds`.
    fuses_neighbours: bool = False
    # Works out what all layers' attention has in common: (batch, tokens, group, pool, window) to its `schedule`.
    schedule: Callable[..., Any] | None = None


def copy_rows(format: Format, rows: np.ndarray, planes: Sequence[np.ndarray]) -> None:
    planes[0][...] = rows


REFERENCE = Kernels(
    layout="gguf",
    repack=copy_rows,
    linear=matmul_reference.linear,
    attention=attention_reference.attention,
    rms_norm=rowwise_reference.rms_norm,
    rope=rowwise_reference.rope,
    embed=rowwise_reference.embed,
)
