"""Runs a draft's layers on tokens beyond its cache, and leaves the cache as it is."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference.rowwise import turned
from jaxinfer.cache.pool import PagePool, State
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.models.block import Block
from jaxinfer.models.executor import Attending, Executor, KeysAndValues
from jaxinfer.ops.paged_attention import partial_attention, scheduled


def no_tokens_ahead(block: Block, rows: int, room: int) -> State:
    """A place for the keys and values of `room` tokens from each anchor on: two of [layers, R, room, Hkv, head]."""
    config = block.config
    return State((), (jnp.zeros((config.layers, rows, room, config.kv_heads, config.head_dim), jnp.float32),) * 2)


class Lookahead(Executor):
    """Serves `width` tokens of each sequence, the `first` of which is that far after its anchor.

    The attention kernel takes the whole pages before the anchor's. What is left is the rest of that page and the tokens
    `ahead`, the `state` here. Those are few and may have to be seen in both directions, so XLA takes them.
    """

    def __init__(
        self, block: Block, pool: PagePool, anchors: RaggedBatch, ahead: State, first: Any, width: int, causal: bool
    ) -> None:
        self.pool, self.anchors, self.first, self.width, self.causal = pool, anchors, first, width, causal
        batch = RaggedBatch(anchors.starts * width, anchors.past + first, anchors.pages, anchors.tails)
        super().__init__(block.config, block.backend, len(anchors.past) * width, ahead, batch)

    def prepare_attention(self, how: Attending) -> None:
        assert how.rope is not None
        self.angles[how.rope] = how.rope.angles(self.batch, self.tokens)
        # Set at the start of the anchor's page, all queries see the same pages, even those that lie past its end.
        at_page_start = self.batch.replace(past=self.anchors.past // PAGE_TOKENS * PAGE_TOKENS)
        self.paged = scheduled(at_page_start, self.tokens, how.group, self.pool, None, self.backend)

    @jax.named_scope("attend_ahead")
    def attend(
        self, how: Attending, q: jax.Array, new: KeysAndValues, slot: jax.Array, feeds: Any
    ) -> tuple[Any, jax.Array]:
        angles, rows, dim = self.angles[how.rope], len(self.anchors.past), q.shape[-1]
        assert angles is not None
        q, new = turned(self.backend.kernels.rope, q, new, angles, self.batch.count)
        paged, log_total, _ = partial_attention(q, None, self.pool, self.paged, slot, None, self.backend)
        corner = jnp.array([slot, 0, self.first, 0, 0], jnp.int32)
        ahead = tuple(
            lax.dynamic_update_slice(kept, added.reshape(1, rows, self.width, -1, dim), corner)
            for kept, added in zip(self.state.rows, new, strict=True)
        )
        self.state = self.state.replace(rows=ahead)
        keys, values = (
            jnp.concatenate([cached[..., :dim], kept[slot].swapaxes(1, 2)], 2)
            for cached, kept in zip(self._open_pages(slot), ahead, strict=True)
        )

        grouped = rows, self.width, -1, how.group
        scores = jnp.einsum("rqhgd,rhnd->rqhgn", q.reshape(*grouped, dim), keys, precision="highest") * dim**-0.5
        scores = jnp.where(self._visible(ahead[0].shape[2])[:, :, None, None], scores, -jnp.inf)
        scores = jnp.concatenate([log_total.reshape(*grouped, 1), scores], -1)  # the pages count as one more key
        shares = jax.nn.softmax(scores)
        mixed = jnp.einsum("rqhgn,rhnd->rqhgd", shares[..., 1:], values, precision="highest")
        mixed += shares[..., :1] * paged.reshape(*grouped, dim)
        return mixed.reshape(q.shape), jax.nn.logsumexp(scores, -1).reshape(log_total.shape)

    def _is_cached(self) -> jax.Array:
        """Bool [R, 64]: the places of the anchor's page that come before it."""
        return jnp.arange(PAGE_TOKENS) < self.anchors.past[:, None] % PAGE_TOKENS

    def _open_pages(self, slot: jax.Array) -> KeysAndValues:
        """The anchors' pages, float32 [R, Hkv, 64, padded head]. Stale places, which may hold NaN, become zeros."""
        pool, batch = self.pool, self.anchors
        if pool.tail_keys is None or pool.tail_values is None:
            index = batch.pages[jnp.arange(len(batch.past)), batch.past // PAGE_TOKENS]
            keys, values = pool.keys[index, slot], pool.values[index, slot]
        else:
            keys, values = pool.tail_keys[batch.tails, slot], pool.tail_values[batch.tails, slot]
        cached = self._is_cached()[:, None, :, None]
        keys, values = (jnp.where(cached, page.astype(jnp.float32), 0) for page in (keys.swapaxes(2, 3), values))
        return keys, values

    def _visible(self, room: int) -> jax.Array:
        """Bool [R, width, 64 + room]."""
        own = jnp.arange(self.width) if self.causal else jnp.full(self.width, self.width - 1)
        cached, ahead = self._is_cached()[:, None], jnp.arange(room) <= self.first + own[:, None]
        queries = len(cached), self.width
        return jnp.concatenate([jnp.broadcast_to(each, (*queries, each.shape[-1])) for each in (cached, ahead)], -1)
