"""Between a caller's rows [B, T, ...], padded on the right, and the ragged token axis that the model works on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.backends.gradients.rules import live
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.errors import InputError
from jaxinfer.models.executor import Hook


class PaddedRows(NamedTuple):
    batch: RaggedBatch
    steps: int  # T

    def ragged(self, rows: jax.Array) -> jax.Array:
        """[B, T, ...] to [B * T, ...], with zeros after the last token."""
        tokens = len(rows) * self.steps
        if len(rows) == 1:
            return live(rows[0], self.batch.count)
        sequences = self.batch.sequences(tokens)
        steps = jnp.minimum(jnp.arange(tokens) - self.batch.starts[sequences], self.steps - 1)
        return live(rows[sequences, steps], self.batch.count)

    def padded(self, ragged: jax.Array, filler: Any = 0) -> jax.Array:
        """[..., B * T, n] to [..., B, T, n]. The `filler` is a number or [B, T, 1]."""
        starts, step = self.batch.starts, jnp.arange(self.steps)
        if len(starts) == 2:
            rows = ragged[..., None, :, :]
        else:
            rows = jnp.take(ragged, starts[:-1, None] + step, axis=-2, mode="clip")
        return jnp.where((step < jnp.diff(starts)[:, None])[..., None], rows, filler)

    def ragged_hook(self, hook: Hook) -> Hook:
        """From a caller's, which takes and returns [B, T, D]."""

        def on_ragged(x: jax.Array, layer: jax.Array, loop: jax.Array) -> jax.Array:
            stream = self.padded(x)
            changed = hook(stream, layer, loop)
            if (shape := getattr(changed, "shape", changed)) != stream.shape:
                raise InputError(f"the hook returned {shape!r:.60}; it must return the stream, of shape {stream.shape}")
            return self.ragged(jnp.asarray(changed, jnp.float32))

        return on_ragged
