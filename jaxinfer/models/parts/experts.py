"""A mixture of experts: a router sends each token to a few of many small feed-forward networks."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp

from jaxinfer import sharding
from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.config import ModelConfig
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.layer_spec import COLUMNS, ROWS, Part, Tensor, matrix, norm, vector
from jaxinfer.models.executor import Executor, Weights, scaled
from jaxinfer.models.parts.dense import Dense

EXPERT_ROLES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
ROUTER_ROLES = ("ffn_gate_inp", "ffn_gate_inp_shexp")


@dataclass(frozen=True)
class Experts(Part):
    experts: int
    used: int  # by each token
    ffn_width: int  # of one expert
    shared_width: int = 0  # of a further expert that every token uses, to a degree that the token sets
    gate: Gate = Gate.SILU
    biased: bool = False
    residual_scale: float = 1.0
    # These two say where the experts are, and are no part of the model.
    held: int | None = None  # on each of several devices
    shelf: int | None = None  # they are in RAM under this number, and not among the part's weights

    def tensors(self, width: int) -> dict[str, Tensor]:
        tensors = norm("ffn_norm", "post_attention_layernorm", width)
        tensors |= matrix("ffn_gate_inp", "mlp.gate", (self.experts, width), None, self.biased)
        if shared := self.shared_width:
            tensors["ffn_gate_inp_shexp.weight"] = Tensor(
                "mlp.shared_expert_gate.weight", (1, width), file_shape=(width,)
            )
            tensors |= matrix("ffn_gate_shexp", "mlp.shared_expert.gate_proj", (shared, width), ROWS)
            tensors |= matrix("ffn_up_shexp", "mlp.shared_expert.up_proj", (shared, width), ROWS)
            tensors |= matrix("ffn_down_shexp", "mlp.shared_expert.down_proj", (width, shared), COLUMNS)
        return tensors | self.expert_tensors(width)

    def expert_tensors(self, width: int) -> dict[str, Tensor]:
        """A role's experts are one matrix, so devices that split its rows each get some whole experts."""
        if self.shelf is not None:
            return {}
        held, tensors = self.held or self.experts, {}
        for role in EXPERT_ROLES:
            rows, columns = (width, self.ffn_width) if role == "ffn_down_exps" else (self.ffn_width, width)
            name = f"mlp.experts.{role.split('_')[1]}_proj"
            tensors[f"{role}.weight"] = Tensor(name, (held * rows, columns), ROWS, file_shape=(held, rows, columns))
            if self.biased:
                tensors[f"{role}.bias"] = Tensor(f"{name}_bias", (held * rows,), ROWS, file_shape=(held, rows))
        return tensors

    def share(self, devices: int, block: int) -> Self:
        shared_width = Dense(self.shared_width).share(devices, block).ffn_width
        return replace(self, held=-(-self.experts // devices), shared_width=shared_width)

    def activations(self, width: int) -> int:
        own = self.used * (self.ffn_width + width) if self.shelf is None else 0
        return 2 * width + self.experts + max(own, 2 * self.shared_width + 2 * width)

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        normed, routing, *more = run.compute(self.route, weights, x)
        if self.shelf is None:
            mixed = run.compute(self.mix, weights, normed, *routing)
        else:
            mixed = run.mix_on_host(self.shelf, slot, normed, routing)  # every layer has this part
        return run.compute(self.add_output, weights, x, mixed, *more)

    @jax.named_scope("route")
    def route(self, weights: Weights, x: jax.Array) -> tuple:
        """The experts' input, their `Routing`, and what else `add_output` takes."""
        normed = weights.norm(x, "ffn_norm")
        logits, *shared_logit = weights.linear(normed, *ROUTER_ROLES[: 2 if self.shared_width else 1])
        routing = weights.backend.kernels.route(logits, self.used, weights.count)
        return (normed, routing, normed, *shared_logit) if shared_logit else (normed, routing)

    @jax.named_scope("experts")
    def mix(self, weights: Weights, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        own = ExpertWeights(*(weights.roles[role] for role in EXPERT_ROLES))
        if weights.shares > 1:  # the other devices' experts get numbers that are none of this one's
            chosen -= sharding.own_index() * own.experts
        return weights.backend.kernels.experts(x, Routing(chosen, shares), own, weights.index, weights.count, self.gate)

    @jax.named_scope("feed_forward")
    def add_output(self, weights: Weights, x: jax.Array, mixed: jax.Array, *for_shared: jax.Array) -> jax.Array:
        if for_shared:
            mixed += self._shared_expert(weights, *for_shared)
        return x + scaled(weights.added_up(mixed), self.residual_scale)

    def _shared_expert(self, weights: Weights, x: jax.Array, logit: jax.Array) -> jax.Array:
        (gated,) = weights.linear(x, "ffn_gate_shexp", "ffn_up_shexp", gated=self.gate, feeds="ffn_down_shexp")
        (output,) = weights.linear(gated, "ffn_down_shexp")
        return weights.backend.kernels.sigmoid_gate(output, jnp.broadcast_to(logit, output.shape), weights.count)


@dataclass(frozen=True)
class ExpertsBesideDense(Experts):
    """Gemma 4's: a dense network of `shared_width`, the router and the experts each norm the stream their own way."""

    def tensors(self, width: int) -> dict[str, Tensor]:
        return {
            **Dense(self.shared_width, output_norm=True).tensors(width),
            **norm("post_dense_norm", "post_feedforward_layernorm_1", width),
            **vector("router_norm", "router.scale", width),
            **matrix("ffn_gate_inp", "router.proj", (self.experts, width), None),
            **vector("expert_scales", "router.per_expert_scale", self.experts),
            **norm("experts_norm", "pre_feedforward_layernorm_2", width),
            **self.expert_tensors(width),
            **norm("post_experts_norm", "post_feedforward_layernorm_2", width),
        }

    @jax.named_scope("route")
    def route(self, weights: Weights, x: jax.Array) -> tuple:
        (logits,) = weights.linear(x, "ffn_gate_inp", norm="router_norm")
        chosen, shares = weights.backend.kernels.route(scaled(logits, x.shape[1] ** -0.5), self.used, weights.count)
        scales = jnp.take(weights.roles["expert_scales"][weights.index], chosen, mode="clip")
        return weights.norm(x, "experts_norm"), Routing(chosen, rounded_product(shares, scales))

    @jax.named_scope("feed_forward")
    def add_output(self, weights: Weights, x: jax.Array, mixed: jax.Array, *for_shared: jax.Array) -> jax.Array:
        (gated,) = weights.linear(x, "ffn_gate", "ffn_up", norm="ffn_norm", gated=self.gate, feeds="ffn_down")
        dense = weights.norm(weights.added_up(weights.linear(gated, "ffn_down")[0]), "post_dense_norm")
        both = dense + weights.norm(weights.added_up(mixed), "post_experts_norm")
        return x + weights.norm(both, "post_ffw_norm")


def mixture_of(config: ModelConfig) -> Experts | None:
    """The first of a model's `Experts` parts. Its others have the same number of experts, and use as many."""
    return next((part for part in config.parts if isinstance(part, Experts)), None)
