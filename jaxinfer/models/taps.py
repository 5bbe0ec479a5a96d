"""Copies of the stream from chosen places inside a model, collected while its loops run."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxinfer.config import ModelConfig


class Tap(NamedTuple):
    """The stream in pass `loop` after that many `layers`.

    After none it is the pass's input: the embedding, or the pass before with its norm. After all, it has no norm yet.
    """

    loop: int
    layers: int


class Taps(struct.PyTreeNode):
    """What the loops over passes and layers carry. They write at every place, since a GPU's branch asks the host."""

    buffer: jax.Array  # float32 [wanted + 1, T, D]; the last entry takes what nobody wants
    wanted: tuple[Tap, ...] = struct.field(pytree_node=False)  # all different
    places: tuple[int, int] = struct.field(pytree_node=False)  # passes, and places in each

    @classmethod
    def empty(cls, wanted: tuple[Tap, ...], config: ModelConfig, stream: jax.Array) -> Self:
        buffer = jnp.zeros((len(wanted) + 1, *stream.shape), stream.dtype)
        return cls(buffer, wanted, (config.num_loops, config.layers + 1))

    def offered(self, loop: Any, layers: Any, stream: jax.Array) -> Self:
        entries = np.full(self.places, len(self.wanted), np.int32)
        for entry, tap in enumerate(self.wanted):
            entries[tap] = entry
        own = jnp.asarray(entries)[loop, layers]
        return self.replace(buffer=lax.dynamic_update_index_in_dim(self.buffer, stream, own, 0))

    @property
    def streams(self) -> jax.Array:
        """Float32 [wanted, T, D]."""
        return self.buffer[:-1]
