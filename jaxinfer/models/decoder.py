"""The decoder that every family shares: a scan over layers inside a scan over passes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxinfer.config import ModelConfig, cache_format
from jaxinfer.errors import InputError
from jaxinfer.models.block import Block
from jaxinfer.models.cache import Cache
from jaxinfer.ops.dispatch import Backend
from jaxinfer.ops.linear import linear
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.ops.storage import allocate_pool, default_device
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.kv import PagePool, abstract_pool


@nnx.dataclass
class Decoder(nnx.Module):
    """A language model as an immutable pytree whose leaves are its packed weights."""

    block: Block = nnx.data()
    token_embd: StackedWeight = nnx.data()
    output_norm: Norm = nnx.data()
    output: StackedWeight | None = nnx.data(default=None)  # None: tied to the embedding

    @property
    def config(self) -> ModelConfig:
        return self.block.config

    @property
    def backend(self) -> Backend:
        return self.block.backend

    def init_cache(self, batch: int = 1, context: int = 512, kv_cache: str = "f16") -> Cache:
        """An empty cache for `batch` sequences of up to `context` tokens."""
        for name, value in (("batch", batch), ("context", context)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name}={value!r} must be a whole number of at least 1")
        if context > self.config.context:
            raise InputError(f"context={context} is beyond this model's limit of {self.config.context} tokens")
        format = cache_format(kv_cache)
        shapes = abstract_pool(self.config, format, batch * format.pages_for(context), batch)
        device = default_device(self.backend)
        lengths, overflowed = jax.device_put((np.zeros(batch, np.int32), np.zeros(batch, bool)), device)
        return Cache(allocate_pool(shapes, device), lengths, overflowed, int(context))

    def __call__(
        self, tokens: jax.Array, cache: Cache, lengths: jax.Array | None = None, *, return_hidden: bool = False
    ) -> tuple[Any, ...]:
        """Appends integer tokens [B, T] to the cache, and returns float32 logits [B, T, V] and the new cache.

        Row b has `lengths[b]` tokens, and its logits after them are zero. Tokens that the cache has no room for are not
        stored: their logits are NaN and `cache.overflowed[b]` turns true. `return_hidden` adds a third result, the
        stream after each pass and its norm, as [passes, B, T, D].
        """
        tokens = jnp.asarray(tokens)
        rows = len(cache.lengths)
        if tokens.ndim != 2 or len(tokens) != rows or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(f"tokens is {tokens.dtype} {tokens.shape}; this cache takes integers [{rows}, T >= 1]")
        steps = tokens.shape[1]
        wanted = jnp.full(rows, steps, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32).clip(0, steps)
        if wanted.shape != (rows,):
            raise InputError(f"lengths has shape {wanted.shape}; it needs one entry for each of the {rows} rows")
        counts = jnp.minimum(wanted, cache.context - cache.lengths)
        batch = cache.batch(counts)
        sequences = batch.sequences(tokens.size)
        flat = tokens[sequences, jnp.minimum(jnp.arange(tokens.size) - batch.starts[sequences], steps - 1)]
        passes, pool = self.run_passes(self.embed(flat, batch.count), cache.pool, batch)

        def by_row(ragged: jax.Array) -> jax.Array:
            step = jnp.arange(steps)
            filler = jnp.where(step < wanted[:, None], jnp.nan, 0)[..., None]
            gathered = jnp.take(ragged, batch.starts[:-1, None] + step, axis=-2, mode="clip")
            return jnp.where((step < counts[:, None])[..., None], gathered, filler)

        logits = by_row(self.logits(passes[-1], batch.count))
        cache = cache.replace(
            pool=pool, lengths=cache.lengths + counts, overflowed=cache.overflowed | (counts < wanted)
        )
        return (logits, cache, by_row(passes)) if return_hidden else (logits, cache)

    def forward(self, tokens: jax.Array, pool: PagePool, batch: RaggedBatch) -> tuple[jax.Array, PagePool]:
        """Ragged tokens [T] to the final, normed stream [T, D], which `logits` takes."""
        passes, pool = self.run_passes(self.embed(tokens, batch.count), pool, batch)
        return passes[-1], pool

    def embed(self, tokens: jax.Array, count: jax.Array) -> jax.Array:
        return self.backend.kernels.embed(tokens.astype(jnp.int32), self.token_embd.banks[0], jnp.int32(count))

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """RoPE's cos and sin, float32 [T, head / 2]. Half precision would lose the slow frequencies."""
        turns = positions.astype(jnp.float32)[:, None] * np.float32(self.config.rope_frequencies)
        return jnp.cos(turns) * self.config.rope_magnitude, jnp.sin(turns) * self.config.rope_magnitude

    def end_pass(self, x: jax.Array, index: jax.Array, count: jax.Array) -> jax.Array:
        """The final norm follows every pass, unless the model keeps it for the last."""
        normed = self.backend.kernels.rms_norm(x, self.output_norm, jnp.int32(0), count)
        return normed if self.config.norm_between_loops else jnp.where(index == self.config.num_loops - 1, normed, x)

    def run_passes(self, x: jax.Array, pool: PagePool, batch: RaggedBatch) -> tuple[jax.Array, PagePool]:
        """Embeddings [T, D] to the stream after each pass, [passes, T, D]."""
        config, block, count = self.config, self.block, batch.count
        if pool.keys.shape[1] != config.kv_slots:
            raise InputError(f"the cache has {pool.keys.shape[1]} slots and this model needs {config.kv_slots}")
        angles = self.angles(batch.positions(len(x)))
        Carry = tuple[jax.Array, PagePool]

        # The scans run over indices: scanning over the weights would copy a layer before each kernel.
        def run_pass(carry: Carry, index: jax.Array) -> tuple[Carry, jax.Array]:
            def run_layer(carry: Carry, layer: jax.Array) -> tuple[Carry, None]:
                x, pool = carry
                q, k, v = block.project(x, angles, layer, count)
                attended, _, pool = block.attend(q, k, v, pool, batch, index * config.layers + layer)
                return (block.finish(x, attended, layer, count), pool), None

            (x, pool), _ = lax.scan(run_layer, carry, jnp.arange(config.layers, dtype=jnp.int32))
            x = self.end_pass(x, index, count)
            return (x, pool), x

        (_, pool), passes = lax.scan(run_pass, (x, pool), jnp.arange(config.num_loops, dtype=jnp.int32))
        return passes, pool

    def logits(self, hidden: jax.Array, count: jax.Array | int) -> jax.Array:
        """The first `count` rows of the final stream [R, D] to float32 [R, V]; the other rows are unspecified."""
        return linear(hidden, (self.token_embd if self.output is None else self.output,), 0, count, self.backend)[0]
