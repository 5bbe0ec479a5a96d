"""Causal, grouped-query attention."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer import sharding
from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.layer_spec import COLUMNS, ROWS, PageGeometry, Part, Tensor, matrix, norm
from jaxinfer.models.executor import Attending, Executor, Rotation, Weights, scaled
from jaxinfer.quant.array import StackedWeight

QKV = ("attn_q", "attn_k", "attn_v")


class Temperature(NamedTuple):
    """Sharpens attention far into a text: queries grow by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int

    def applied(self, q: jax.Array, batch: RaggedBatch) -> jax.Array:
        periods = (batch.positions(len(q)) // self.period).astype(jnp.float32)
        return rounded_product(q, 1 + scaled(jnp.log1p(periods), self.rate)[:, None, None])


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
    gated: bool = False  # `attn_q` follows each head's query with a gate for its result
    sinks: bool = False  # each head has a logit that joins the softmax and has no value
    temperature: Temperature | None = None
    value_norm: bool = False  # without a weight
    keys_as_values: bool = False  # there is no `attn_v`: values start from `attn_k`'s result
    # A layer that borrows has only queries, and reads the cache of the layer of the same geometry that lends.
    sharing: Literal["lends", "borrows"] | None = None

    @property
    def projections(self) -> tuple[str, ...]:
        return QKV[: 1 if self.sharing == "borrows" else 2 if self.keys_as_values else 3]

    def tensors(self, width: int) -> dict[str, Tensor]:
        dim, biases = self.head_dim, self.biases
        queries, keys = self.heads * dim, self.kv_heads * dim
        tensors = norm("attn_norm", "input_layernorm", width)
        for role in self.projections:
            rows = queries * (1 + self.gated) if role == "attn_q" else keys
            rope_head = None if role == "attn_v" else dim
            tensors |= matrix(role, f"self_attn.{role[-1]}_proj", (rows, width), ROWS, role in biases, rope_head)
        tensors |= matrix("attn_output", "self_attn.o_proj", (width, queries), COLUMNS, "attn_output" in biases)
        if self.qk_norm:
            for role in self.projections[:2]:
                tensors |= norm(f"{role}_norm", f"self_attn.{role[-1]}_norm", dim)
        if self.sinks:
            tensors["attn_sinks.weight"] = Tensor("self_attn.sinks", (self.heads,), ROWS)
        if self.output_norm:
            tensors |= norm("post_attention_norm", "input_layernorm_2", width)
        return tensors

    @property
    def geometry(self) -> PageGeometry:
        return PageGeometry(self.kv_heads, self.head_dim, self.window)

    def state(self) -> PageGeometry | None:
        return None if self.sharing == "borrows" else self.geometry

    def share(self, devices: int, block: int) -> Self:
        return replace(self, heads=self.heads // devices, kv_heads=self.kv_heads // devices)

    def activations(self, width: int) -> int:
        return ((3 + self.gated + 2 * self.sinks) * self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def attending(self) -> Attending:
        return Attending(self.geometry, self.heads // self.kv_heads, self.rope, self.scale)

    def prepare(self, run: Executor) -> None:
        run.prepare_attention(self.attending)

    def __call__(self, x: jax.Array, weights: Weights, slot: jax.Array, run: Executor) -> jax.Array:
        q, new, gate = run.compute(self.project, weights, x)
        if self.temperature:
            q = run.at_positions(self.temperature.applied, q)
        if self.sharing == "lends":
            run.lend(self.geometry, new, slot)
        elif self.sharing == "borrows":
            new, slot = run.borrow(self.geometry)
        output = weights.roles["attn_output"]
        is_direct = output.columns == q.shape[1] * self.head_dim and not (self.gated or self.sinks)
        feeds = weights.fed("attn_output") if is_direct else None
        attended, log_total = run.attend(self.attending, q, new, slot, feeds)
        if self.sinks:
            gate = [run.compute(self.sink_gate, weights, log_total)]
        return run.compute(self.add_output, weights, x, attended, *gate)

    @jax.named_scope("project")
    def project(self, weights: Weights, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...], list[jax.Array]]:
        """x [T, D] to queries [T, H, head], any keys and values [T, Hkv, head], and any gates like the queries."""
        projected = weights.linear(x, *self.projections, norm="attn_norm")
        q, *others = (heads.reshape(len(x), -1, self.head_dim) for heads in projected)
        q, *gate = (q[:, 0::2], q[:, 1::2]) if self.gated else (q,)

        def for_rope(heads: jax.Array, norm_role: str) -> jax.Array:
            heads = weights.norm(heads, norm_role) if self.qk_norm else heads
            return self.rope.paired(heads) if self.rope else heads

        if not others:
            return for_rope(q, "attn_q_norm"), (), gate
        k, v = others[0], others[-1]
        if self.value_norm:
            v = weights.plain_norm(v, weights.roles["attn_norm"].eps)
        return for_rope(q, "attn_q_norm"), (for_rope(k, "attn_k_norm"), v), gate

    def sink_gate(self, weights: Weights, log_total: jax.Array) -> jax.Array:
        """A sink leaves total / (total + exp(sink)) of the result, which is the sigmoid of this."""
        logits = log_total - weights.roles["attn_sinks"][weights.index]
        return jnp.broadcast_to(logits[..., None], (*logits.shape, self.head_dim))

    @jax.named_scope("attention_output")
    def add_output(self, weights: Weights, x: jax.Array, attended: Any, gate: jax.Array | None = None) -> jax.Array:
        if gate is not None:
            attended = weights.backend.kernels.sigmoid_gate(attended, gate, weights.count)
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
