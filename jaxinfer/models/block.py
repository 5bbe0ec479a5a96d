"""One pre-norm transformer layer, as three pure steps over the weights of every layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxinfer import sharding
from jaxinfer.config import ModelConfig
from jaxinfer.ops.dispatch import Backend
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import partial_attention
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.quant.array import Norm, StackedWeight
from jaxinfer.quant.kv import PagePool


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

    @jax.named_scope("project")
    def project(
        self, x: jax.Array, angles: tuple[jax.Array, jax.Array], layer: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """x [T, D] to queries [T, H, head] and keys and values [T, Hkv, head]. `angles` is RoPE's cos and sin."""
        kernels = self.backend.kernels
        projected = linear(x, (self.attn_q, self.attn_k, self.attn_v), layer, count, self.backend, norm=self.attn_norm)
        q, k, v = (heads.reshape(len(x), -1, self.config.head_dim) for heads in projected)

        def positioned(heads: jax.Array, norm: Norm | None) -> jax.Array:
            return kernels.rope(heads if norm is None else kernels.rms_norm(heads, norm, layer, count), *angles, count)

        return positioned(q, self.attn_q_norm), positioned(k, self.attn_k_norm), v

    @jax.named_scope("attend")
    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array
    ) -> tuple[jax.Array, jax.Array, PagePool]:
        """The attention's result [T, H, head], the log of its softmax sum [T, H], and the pool with k and v in it."""
        return partial_attention(q, (k, v), pool, batch, slot, self.config.sliding_window, self.backend)

    @jax.named_scope("finish")
    def finish(self, x: jax.Array, attended: jax.Array, layer: jax.Array, count: jax.Array) -> jax.Array:
        """Adds the attention's and the feed-forward network's outputs to the residual stream x [T, D]."""

        def added(stream: jax.Array, inputs: jax.Array, weight: StackedWeight, norm: Norm | None) -> jax.Array:
            if norm is None and self.shares == 1:
                return linear(inputs, (weight,), layer, count, self.backend, residual=stream)[0]
            (output,) = linear(inputs, (weight,), layer, count, self.backend)
            output = output if self.shares == 1 else sharding.add_up(output)
            return stream + (output if norm is None else self.backend.kernels.rms_norm(output, norm, layer, count))

        x = added(x, self._in_whole_blocks(attended.reshape(len(x), -1)), self.attn_output, self.post_attention_norm)
        (gated,) = linear(x, (self.ffn_gate, self.ffn_up), layer, count, self.backend, norm=self.ffn_norm, gated=True)
        return added(x, gated, self.ffn_down, self.post_ffw_norm)

    def _in_whole_blocks(self, heads: jax.Array) -> jax.Array:
        """Where a device's heads begin or end inside a block of `attn_output`, zeros stand for its neighbours'."""
        weight, width = self.attn_output, heads.shape[1]
        if self.shares == 1 or width == weight.columns:
            return heads
        offset = sharding.own_index() * width % max(bank.format.block_values for bank in weight.banks)
        return lax.dynamic_update_slice_in_dim(jnp.zeros((len(heads), weight.columns), heads.dtype), heads, offset, 1)
