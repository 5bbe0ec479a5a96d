"""What closes a Gemma 4 layer: it may add the layer's own embedding of the token, and it scales the whole stream."""

from dataclasses import dataclass

import jax
from jax import lax

from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.layer_spec import Part, Tensor, norm, vector
from jaxinfer.models.executor import Executor, Weights


@dataclass(frozen=True)
class Closing(Part):
    input_width: int  # 0: the model has no per-layer embeddings

    def tensors(self, width: int) -> dict[str, Tensor]:
        tensors = vector("layer_output_scale", "layer_scalar", 1)
        if self.input_width:  # these are small, so every device has all of them
            tensors["inp_gate.weight"] = Tensor("per_layer_input_gate.weight", (self.input_width, width))
            tensors["proj.weight"] = Tensor("per_layer_projection.weight", (width, self.input_width))
            tensors |= norm("post_norm", "post_per_layer_input_norm", width)
        return tensors

    def activations(self, width: int) -> int:
        return 3 * self.input_width

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        if self.input_width:
            assert run.layer_inputs is not None
            own = lax.dynamic_index_in_dim(run.layer_inputs, slot, 1, keepdims=False)  # every layer has this part
            x = run.compute(self.add_input, weights, x, own)
        return run.compute(self.scale, weights, x)

    @jax.named_scope("layer_input")
    def add_input(self, weights: Weights, x: jax.Array, own: jax.Array) -> jax.Array:
        gated = weights.backend.kernels.gelu_gate(own, weights.linear(x, "inp_gate")[0], weights.count)
        return x + weights.norm(weights.linear(gated, "proj")[0], "post_norm")

    def scale(self, weights: Weights, x: jax.Array) -> jax.Array:
        return rounded_product(x, weights.roles["layer_output_scale"][weights.index])
