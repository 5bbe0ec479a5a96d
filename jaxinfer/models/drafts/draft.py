"""What all trained drafts share: their weights, their state, and how each of the target's steps fills their cache.

The target is the model that a draft guesses for. R is the sequences that it guesses for at once, and G its guesses.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxinfer.cache.pool import PagePool, State, abstract_state
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import CacheFormat, ModelConfig
from jaxinfer.models.block import Block
from jaxinfer.models.executor import Stack, Weights
from jaxinfer.models.taps import Tap
from jaxinfer.ops.paged_attention import partial_attention, scheduled

MAX_ROWS = 4  # sequences; a wider batch is bound by arithmetic, and has no room to verify long drafts
MAX_VERIFIED = 32  # tokens in a step; a card runs more with the tiles of a prefill


class Seen(NamedTuple):
    """One step of the target."""

    tokens: jax.Array  # int32 [T]
    batch: RaggedBatch
    tapped: jax.Array | None  # float32 [taps, T, D]
    final: jax.Array  # float32 [T, D], after the output norm


class Guesses(NamedTuple):
    tokens: jax.Array  # int32 [R, G]
    confidence: jax.Array  # float32 [R, G]: its own estimate that a guess is right if those before it are
    logits: jax.Array  # float32 [R, G, V], whose largest are the tokens


class Drafter(ABC):
    """A kind of draft, as a frozen dataclass of its settings. It holds no arrays."""

    name: str
    taps: tuple[Tap, ...]
    width: int  # the tokens of a sequence that pass its layers together
    is_stepwise: bool  # each guess costs a run of its layers; otherwise one run gives them all
    keeps_stream: bool  # it has a row of state, with the target's final stream at each sequence's last token
    context_norm: str | None  # the role of the norm through which each layer reads `context`

    @property
    @abstractmethod
    def length(self) -> int:
        """G."""

    @abstractmethod
    def context(self, draft: "Draft", seen: Seen, state: State) -> tuple[jax.Array, State]:
        """What the draft's keys and values for a step's tokens are made from, float32 [T, D]."""

    @abstractmethod
    def guess(self, draft: "Draft", state: State, anchors: jax.Array, batch: RaggedBatch, steps: jax.Array) -> Guesses:
        """What follows each sequence's anchor [R]: its newest token, which is not in the cache and is `batch`'s one.

        Only the first `steps` guesses are specified. Nothing is stored, so there is nothing to take back.
        """

    def logit_rows(self, sequences: int) -> int:
        """The rows of logits that verify its guesses, in a plan for batches of that many sequences."""
        return min(min(sequences, MAX_ROWS) * (self.length + 1), MAX_VERIFIED)

    def rows(self, logit_rows: int) -> int:
        """The most sequences that it guesses for at once, in a plan with room for that many rows of logits."""
        return max(1, min(MAX_ROWS, logit_rows // self.width))

    def abstract_state(self, config: ModelConfig, format: CacheFormat, pages: int, sequences: int) -> State:
        """It goes by the target's page ids and rows, so whatever shares, frees or copies those does the same here."""
        row: Any = jax.ShapeDtypeStruct((sequences, 1, config.width), np.float32)
        return abstract_state(config, format, pages, sequences).replace(rows=(row,) * self.keeps_stream)


class Draft(struct.PyTreeNode):
    """A draft's weights. Its layers are all alike."""

    block: Block
    outer: Stack  # the weights outside the layers
    drafter: Drafter = struct.field(pytree_node=False)

    def weights(self, count: Any) -> Weights:
        """The `outer` ones, for `count` tokens."""
        return Weights(self.outer, jnp.int32(0), jnp.int32(count), self.block.backend, 1)

    def embed(self, tokens: jax.Array, count: Any, role: str = "token_embd") -> jax.Array:
        return self.block.backend.kernels.embed(tokens, self.outer[role].banks[0], jnp.int32(count))

    @jax.named_scope("draft_store")
    def store(self, seen: Seen, state: State) -> State:
        """Caches each layer's keys and values for the step's tokens, none of which passes the layers."""
        context, state = self.drafter.context(self, seen, state)
        backend, tokens, (pool,) = self.block.backend, len(context), state.pools
        first = self.block.bind(0, seen.batch.count)[0]
        attention: Any = first.part
        # The kernels store only as they attend. A window of one token, for one query head a key, leaves little of that.
        batch = scheduled(seen.batch.through(None), tokens, 1, pool, 1, backend)
        angles = attention.rope.angles(seen.batch, tokens)

        def store_layer(layer: jax.Array, pool: PagePool) -> PagePool:
            weights = first.weights.replace(index=layer)
            projected = weights.linear(context, "attn_k", "attn_v", norm=self.drafter.context_norm)
            k, v = (heads.reshape(tokens, -1, attention.head_dim) for heads in projected)
            k = attention.rope.paired(weights.norm(k, "attn_k_norm"))
            return partial_attention(k, (k, v), pool, batch, layer, 1, backend, angles=angles)[2]

        return state.with_pool(0, lax.fori_loop(np.int32(0), np.int32(self.block.config.layers), store_layer, pool))


def likeliest(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The likeliest token on the last axis, and its probability."""
    peak = logits.max(-1, keepdims=True)
    return logits.argmax(-1).astype(jnp.int32), 1 / jnp.exp(logits - peak).sum(-1)
