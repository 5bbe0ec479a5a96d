"""One pre-norm transformer layer, as three pure steps over the weights of every layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxinfer import sharding
from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import ModelConfig
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import Slot, partial_attention, scheduled
from jaxinfer.quant.array import Norm, StackedWeight

Angles = tuple[jax.Array, jax.Array]  # RoPE's cos and sin, [T, head / 2]


@nnx.dataclass
class Block(nnx.Module):
    """Fields carry GGUF's tensor names. `layer` picks the weights, `slot` the cache, and `count` is the live tokens."""

    config: ModelConfig = nnx.static()
    backend: Backend = nnx.static()
    attn_norm: Norm = nnx.data()
    attn_q: StackedWeight = nnx.data()
    attn_k: StackedWeight = nnx.data()
    attn_v: StackedWeight = nnx.data()
    attn_output: StackedWeight = nnx.data()
    ffn_norm: Norm = nnx.data()
    ffn_gate: StackedWeight = nnx.data()
    ffn_up: StackedWeight = nnx.data()
    ffn_down: StackedWeight = nnx.data()
    attn_q_norm: Norm | None = nnx.data(default=None)
    attn_k_norm: Norm | None = nnx.data(default=None)
    post_attention_norm: Norm | None = nnx.data(default=None)
    post_ffw_norm: Norm | None = nnx.data(default=None)
    shares: int = nnx.static(default=1)  # above 1, the weights are one device's share, for use under `shard_map`

    def __call__(
        self, x: jax.Array, angles: Angles, pool: PagePool, batch: RaggedBatch, layer: jax.Array, slot: Slot
    ) -> tuple[jax.Array, PagePool]:
        """The three steps at once, which lets a back end fuse across them. The bits are the same."""
        q, k, v = self.project(x, None, layer, batch.count)
        feeds = self.attn_output if self.attn_output.columns == self.attn_q.rows else None
        with jax.named_scope("attend"):
            attended, _, pool = partial_attention(
                q, (k, v), pool, batch, slot, self.config.sliding_window, self.backend, angles=angles, feeds=feeds
            )
        return self.finish(x, attended, layer, batch.count), pool

    def schedule(self, tokens: int, pool: PagePool, batch: RaggedBatch) -> RaggedBatch:
        """The batch to give every layer of a step."""
        group = self.attn_q.rows // self.attn_k.rows
        return scheduled(batch, tokens, group, pool, self.config.sliding_window, self.backend)

    @jax.named_scope("project")
    def project(
        self, x: jax.Array, angles: Angles | None, layer: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """x [T, D] to queries [T, H, head] and keys and values [T, Hkv, head], turned by RoPE if there are angles."""
        kernels = self.backend.kernels
        projected = linear(x, (self.attn_q, self.attn_k, self.attn_v), layer, count, self.backend, norm=self.attn_norm)
        q, k, v = (heads.reshape(len(x), -1, self.config.head_dim) for heads in projected)

        def positioned(heads: jax.Array, norm: Norm | None) -> jax.Array:
            heads = heads if norm is None else kernels.rms_norm(heads, norm, layer, count)
            return heads if angles is None else kernels.rope(heads, *angles, count)

        return positioned(q, self.attn_q_norm), positioned(k, self.attn_k_norm), v

    @jax.named_scope("attend")
    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array
    ) -> tuple[jax.Array, jax.Array, PagePool]:
        """The attention's result [T, H, head], the log of its softmax sum [T, H], and the pool with k and v in it."""
        return partial_attention(q, (k, v), pool, batch, slot, self.config.sliding_window, self.backend)

    @jax.named_scope("finish")
    def finish(self, x: jax.Array, attended: Any, layer: jax.Array, count: jax.Array) -> jax.Array:
        """Adds the attention's and the feed-forward network's outputs to the residual stream x [T, D]."""

        def added(stream: jax.Array, inputs: Any, weight: StackedWeight, norm: Norm | None) -> jax.Array:
            if norm is None and self.shares == 1:
                return linear(inputs, (weight,), layer, count, self.backend, residual=stream)[0]
            (output,) = linear(inputs, (weight,), layer, count, self.backend)
            output = output if self.shares == 1 else sharding.add_up(output)
            return stream + (output if norm is None else self.backend.kernels.rms_norm(output, norm, layer, count))

        if len(attended.shape) == 3:  # or else attention has already made it the matmul's operand
            attended = self._in_whole_blocks(attended.reshape(len(x), -1))
        x = added(x, attended, self.attn_output, self.post_attention_norm)
        pair = self.ffn_gate, self.ffn_up
        (gated,) = linear(x, pair, layer, count, self.backend, norm=self.ffn_norm, gated=True, feeds=self.ffn_down)
        return added(x, gated, self.ffn_down, self.post_ffw_norm)

    def _in_whole_blocks(self, heads: jax.Array) -> jax.Array:
        """Where a device's heads begin or end inside a block of `attn_output`, zeros stand for its neighbours'."""
        weight, width = self.attn_output, heads.shape[1]
        if self.shares == 1 or width == weight.columns:
            return heads
        offset = sharding.own_index() * width % max(bank.format.block_values for bank in weight.banks)
        return lax.dynamic_update_slice_in_dim(jnp.zeros((len(heads), weight.columns), heads.dtype), heads, offset, 1)
