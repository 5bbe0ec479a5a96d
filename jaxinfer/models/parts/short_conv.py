"""LFM2's mixer: a short causal convolution between two gates."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.layer_spec import COLUMNS, ROWS, Part, RowGeometry, Tensor, filters, matrix, norm
from jaxinfer.models.executor import Executor, Weights
from jaxinfer.ops.paged_attention import Slot
from jaxinfer.ops.recurrent import causal_conv


@dataclass(frozen=True)
class ShortConv(Part):
    channels: int
    taps: int

    def tensors(self, width: int) -> dict[str, Tensor]:
        return {
            **norm("attn_norm", "operator_norm", width),
            **matrix("conv_in", "conv.in_proj", (3 * self.channels, width), ROWS),
            **filters("conv_filters", "conv.conv", self.channels, self.taps),
            **matrix("conv_out", "conv.out_proj", (width, self.channels), COLUMNS),
        }

    def state(self) -> RowGeometry:
        return RowGeometry((self.taps - 1, self.channels), "convolution")

    def activations(self, width: int) -> int:
        return 6 * self.channels

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        gated, output_gate = run.compute(self.project, weights, x)
        filtered = run.recur(self.convolve, weights, self.state(), slot, gated)
        return run.compute(self.add_output, weights, x, filtered, output_gate)

    @jax.named_scope("project")
    def project(self, weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        input_gate, output_gate, values = jnp.split(weights.linear(x, "conv_in", norm="attn_norm")[0], 3, -1)
        return rounded_product(input_gate, values), output_gate

    @jax.named_scope("convolve")
    def convolve(
        self, weights: Weights, history: jax.Array, slot: Slot, batch: RaggedBatch, x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        taps = weights.roles["conv_filters"].reshape(-1, self.channels, self.taps)
        return causal_conv(x, taps, weights.index, history, slot, batch, weights.backend, silu=False)

    @jax.named_scope("convolution_output")
    def add_output(self, weights: Weights, x: jax.Array, filtered: jax.Array, gate: jax.Array) -> jax.Array:
        return weights.add_to_stream(x, rounded_product(filtered, gate), "conv_out")
