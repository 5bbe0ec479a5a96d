"""Causal, grouped-query attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer import sharding
from jaxinfer.layer_spec import COLUMNS, ROWS, PageGeometry, Part, Tensor, matrix, norm
from jaxinfer.models.executor import Attending, Executor, Rotation, Weights
from jaxinfer.quant.array import StackedWeight

QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Attention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rotation | None  # None: positions are not encoded
    window: int | None = None  # a query sees this many positions, its own included
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    biases: tuple[str, ...] = ()  # the roles that have one
    qk_norm: bool = False
    output_norm: bool = False
    residual_scale: float = 1.0

    def tensors(self, width: int) -> dict[str, Tensor]:
        dim, biases = self.head_dim, self.biases
        queries, keys = self.heads * dim, self.kv_heads * dim
        tensors = {
            **norm("attn_norm", "input_layernorm", width),
            **matrix("attn_q", "self_attn.q_proj", (queries, width), ROWS, "attn_q" in biases, rope_head=dim),
            **matrix("attn_k", "self_attn.k_proj", (keys, width), ROWS, "attn_k" in biases, rope_head=dim),
            **matrix("attn_v", "self_attn.v_proj", (keys, width), ROWS, "attn_v" in biases),
            **matrix("attn_output", "self_attn.o_proj", (width, queries), COLUMNS, "attn_output" in biases),
        }
        if self.qk_norm:
            tensors |= norm("attn_q_norm", "self_attn.q_norm", dim) | norm("attn_k_norm", "self_attn.k_norm", dim)
        if self.output_norm:
            tensors |= norm("post_attention_norm", "input_layernorm_2", width)
        return tensors

    def state(self) -> PageGeometry:
        return PageGeometry(self.kv_heads, self.head_dim, self.window)

    def share(self, devices: int, block: int) -> Self:
        return replace(self, heads=self.heads // devices, kv_heads=self.kv_heads // devices)

    def activations(self) -> int:
        return (3 * self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def attending(self) -> Attending:
        return Attending(self.state(), self.heads // self.kv_heads, self.rope, self.scale)

    def prepare(self, run: Executor) -> None:
        run.prepare_attention(self.attending)

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        q, k, v = run.compute(self.project, weights, x)
        output = weights.roles["attn_output"]
        feeds = output if output.columns == q.shape[1] * self.head_dim else None
        attended = run.attend(self.attending, q, (k, v), slot, feeds)
        return run.compute(self.add_output, weights, x, attended)

    @jax.named_scope("project")
    def project(self, weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """x [T, D] to queries [T, H, head], and keys and values [T, Hkv, head]."""
        q, k, v = (heads.reshape(len(x), -1, self.head_dim) for heads in weights.linear(x, *QKV, norm="attn_norm"))
        if self.qk_norm:
            q, k = weights.norm(q, "attn_q_norm"), weights.norm(k, "attn_k_norm")
        return q, k, v

    @jax.named_scope("attention_output")
    def add_output(self, weights: Weights, x: jax.Array, attended: Any) -> jax.Array:
        if len(attended.shape) == 3:  # or else the kernel has already made it the matmul's operand
            attended = _in_whole_blocks(attended.reshape(len(x), -1), weights.roles["attn_output"])
        output_norm = "post_attention_norm" if self.output_norm else None
        return weights.add_to_stream(x, attended, "attn_output", output_norm, self.residual_scale)


def _in_whole_blocks(heads: jax.Array, weight: StackedWeight) -> jax.Array:
    """Where a device's heads begin or end inside a block of the weight, zeros stand for its neighbours' heads."""
    if heads.shape[1] == weight.columns:
        return heads
    offset = sharding.own_index() * heads.shape[1] % max(bank.format.block_values for bank in weight.banks)
    return lax.dynamic_update_slice_in_dim(jnp.zeros((len(heads), weight.columns), heads.dtype), heads, offset, 1)
