"""The gated DeltaNet: linear attention, in which each head keeps a matrix of a fixed size in place of a cache."""

from dataclasses import dataclass

import jax

from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.layer_spec import COLUMNS, ROWS, Part, RowGeometry, Tensor, filters, matrix, norm, vector
from jaxinfer.models.executor import Executor, Weights
from jaxinfer.ops.paged_attention import Slot
from jaxinfer.ops.recurrent import DeltaWeights, causal_conv, gated_delta


@dataclass(frozen=True)
class DeltaNet(Part):
    key_heads: int
    value_heads: int  # in GGUF's order: value head j uses key head j mod key_heads
    head_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    def tensors(self, width: int) -> dict[str, Tensor]:
        heads, values = self.value_heads, self.value_heads * self.head_dim
        return {
            **norm("attn_norm", "input_layernorm", width),
            **matrix("attn_qkv", "linear_attn.in_proj_qkv", (self.channels, width), ROWS),
            **matrix("attn_gate", "linear_attn.in_proj_z", (values, width), ROWS),
            **matrix("ssm_beta", "linear_attn.in_proj_b", (heads, width), ROWS),
            **matrix("ssm_alpha", "linear_attn.in_proj_a", (heads, width), ROWS),
            **filters("ssm_conv1d", "linear_attn.conv1d", self.channels, self.taps),
            **vector("ssm_a", "linear_attn.A_log", heads),
            **vector("ssm_dt", "linear_attn.dt_bias", heads),
            **norm("ssm_norm", "linear_attn.norm", self.head_dim),
            **matrix("ssm_out", "linear_attn.out_proj", (width, values), COLUMNS),
        }

    def state(self) -> tuple[RowGeometry, RowGeometry]:
        history = RowGeometry((self.taps - 1, self.channels), "delta_history")
        return history, RowGeometry((self.value_heads, self.head_dim, self.head_dim), "delta_state")

    def activations(self, width: int) -> int:
        return 2 * self.channels + 2 * self.value_heads * (self.head_dim + 1)

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        history, state = self.state()
        qkv, *gates = run.compute(self.project, weights, x)
        qkv = run.recur(self.convolve, weights, history, slot, qkv)
        return run.compute(self.add_output, weights, x, run.recur(self.update, weights, state, slot, qkv, *gates))

    @jax.named_scope("project")
    def project(self, weights: Weights, x: jax.Array) -> tuple[jax.Array, ...]:
        wide = weights.linear(x, "attn_qkv", "attn_gate", norm="attn_norm")
        return *wide, *weights.linear(x, "ssm_beta", "ssm_alpha", norm="attn_norm")

    @jax.named_scope("convolve")
    def convolve(
        self, weights: Weights, history: jax.Array, slot: Slot, batch: RaggedBatch, qkv: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        taps = weights.roles["ssm_conv1d"].reshape(-1, self.channels, self.taps)
        return causal_conv(qkv, taps, weights.index, history, slot, batch, weights.backend, silu=True)

    @jax.named_scope("delta_rule")
    def update(
        self, weights: Weights, state: jax.Array, slot: Slot, batch: RaggedBatch, *inputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        qkv, gate, beta, alpha = inputs
        own = DeltaWeights(weights.roles["ssm_a"], weights.roles["ssm_dt"], weights.roles["ssm_norm"])
        return gated_delta(qkv, gate, beta, alpha, own, weights.index, state, slot, batch, weights.backend)

    @jax.named_scope("delta_output")
    def add_output(self, weights: Weights, x: jax.Array, mixed: jax.Array) -> jax.Array:
        return weights.add_to_stream(x, mixed, "ssm_out")
