"""The dense feed-forward network, with a gate: SwiGLU or GeGLU."""

import math
from dataclasses import dataclass, replace
from typing import Self

import jax

from jaxinfer.layer_spec import COLUMNS, ROWS, Part, Tensor, matrix, norm
from jaxinfer.models.executor import Executor, Weights
from jaxinfer.ops.linear import Gate


@dataclass(frozen=True)
class Dense(Part):
    ffn_width: int
    biases: tuple[str, ...] = ()  # the roles that have one
    output_norm: bool = False
    residual_scale: float = 1.0
    gate: Gate = Gate.SILU

    def tensors(self, width: int) -> dict[str, Tensor]:
        tensors = {
            **norm("ffn_norm", "post_attention_layernorm", width),
            **matrix("ffn_gate", "mlp.gate_proj", (self.ffn_width, width), ROWS, "ffn_gate" in self.biases),
            **matrix("ffn_up", "mlp.up_proj", (self.ffn_width, width), ROWS, "ffn_up" in self.biases),
            **matrix("ffn_down", "mlp.down_proj", (width, self.ffn_width), COLUMNS, "ffn_down" in self.biases),
        }
        if self.output_norm:
            tensors |= norm("post_ffw_norm", "post_attention_layernorm_2", width)
        return tensors

    def share(self, devices: int, block: int) -> Self:
        return replace(self, ffn_width=math.ceil(self.ffn_width / (devices * block)) * block)

    def activations(self, width: int) -> int:
        return 2 * self.ffn_width

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        return run.compute(self.add_output, weights, x)

    @jax.named_scope("feed_forward")
    def add_output(self, weights: Weights, x: jax.Array) -> jax.Array:
        (gated,) = weights.linear(x, "ffn_gate", "ffn_up", norm="ffn_norm", gated=self.gate, feeds="ffn_down")
        output_norm = "post_ffw_norm" if self.output_norm else None
        return weights.add_to_stream(x, gated, "ffn_down", output_norm, self.residual_scale)
