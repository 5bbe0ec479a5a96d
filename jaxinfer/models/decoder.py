"""The decoder that every family shares: a scan over layers inside a scan over passes."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from flax.nnx.pytreelib import PytreeState
from jax import lax

from jaxinfer import sharding
from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.gradients.attention import from_earlier_call
from jaxinfer.backends.storage import allocate_pool, default_device
from jaxinfer.cache.pool import PagePool, State, abstract_state
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import ModelConfig, cache_format
from jaxinfer.errors import InputError, whole_number
from jaxinfer.formulas import LowRank
from jaxinfer.models.block import Block
from jaxinfer.models.drafts.draft import Draft, Guesses, Seen
from jaxinfer.models.executor import Carried, Executor, Hook, scaled
from jaxinfer.models.exporting import register_for_export
from jaxinfer.models.logprobs import target_logprobs
from jaxinfer.models.padded import PaddedRows
from jaxinfer.models.taps import Tap, Taps
from jaxinfer.ops.linear import linear
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight


class Cache(struct.PyTreeNode):
    """The functional layer's state: pages for B sequences of up to `context` tokens. Donate it to update in place."""

    pool: PagePool  # the first pool, and in most models the only one
    lengths: jax.Array  # int32 [B]: tokens held
    overflowed: jax.Array  # bool [B]: a call brought more tokens than there was room for
    context: int = struct.field(pytree_node=False)
    rest: State = State(())  # any further pools, and the rows

    @property
    def state(self) -> State:
        return self.rest.replace(pools=(self.pool, *self.rest.pools))

    def with_state(self, state: State) -> "Cache":
        return self.replace(pool=state.pools[0], rest=state.replace(pools=state.pools[1:]))

    def batch(self, counts: jax.Array) -> RaggedBatch:
        """The layout of `counts` [B] new tokens per row."""
        rows = len(self.lengths)
        return RaggedBatch(
            starts=jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0)),
            past=self.lengths,
            pages=jnp.arange(self.pool.pages, dtype=jnp.int32).reshape(-1, rows).T,
            tails=jnp.arange(rows, dtype=jnp.int32),
        )


@dataclass(frozen=True)
class Origin:
    """What a model was loaded from. All origins are equal, so that models of one shape have one tree structure.

    A jitted function therefore returns its first trace's origin. `weights` tells whether one fits its model.
    """

    fingerprint: str = field(default="", compare=False)  # of the files, when they were read
    quantize: str | None = field(default=None, compare=False)
    hugging_face_name: str | None = field(default=None, compare=False)  # a hub id or a folder; None for a GGUF
    description: Any = field(default=None, compare=False, repr=False)  # the loader's
    # The arrays that it made, by `named_weights`' names, to tell which the user has replaced.
    weights: Mapping[str, weakref.ref[jax.Array]] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, as in an exported function, says nothing of the files."""
        return Origin, ()


@runtime_checkable
class Adapter(Protocol):
    """A `jaxinfer.LoRA`."""

    def bank_for(self, block: Block) -> tuple[dict[str, LowRank], ...]: ...


@nnx.dataclass
class Decoder(nnx.Module):
    """A language model as an immutable pytree whose leaves are its packed weights.

    Under offloading each memory has a decoder of its own, in which the weights that are elsewhere are None.
    """

    block: Block = nnx.data()
    token_embd: StackedWeight = nnx.data(default=None)
    output_norm: Norm = nnx.data(default=None)
    output: StackedWeight | None = nnx.data(default=None)  # None: tied to the embedding
    # Only where `config.layer_input_width` is set:
    per_layer_token_embd: StackedWeight = nnx.data(default=None)
    per_layer_model_proj: StackedWeight = nnx.data(default=None)
    per_layer_proj_norm: Norm = nnx.data(default=None)
    draft: Draft | None = nnx.data(default=None)  # only in the engine, whose `forward` keeps its cache up to date
    origin: Origin = nnx.static(default=Origin())

    @property
    def config(self) -> ModelConfig:
        return self.block.config

    @property
    def backend(self) -> Backend:
        return self.block.backend

    def __hash__(self) -> int:
        """`jax.jit(model)` asks for this. It would compile the weights into the program, so it gets the remedy."""
        raise TypeError(
            "a model cannot be hashed, or jitted as a function; pass it as an argument, as in "
            "jax.jit(lambda model, tokens, cache: model(tokens, cache))"
        )

    def init_cache(self, batch: int = 1, context: int = 512, kv_cache: str = "f16") -> Cache:
        """An empty cache for `batch` sequences of up to `context` tokens."""
        batch, context = whole_number("batch", batch), whole_number("context", context)
        if context > self.config.context:
            raise InputError(f"context={context} is beyond this model's limit of {self.config.context} tokens")
        format = cache_format(kv_cache)
        shapes = abstract_state(self.config, format, batch * format.pages_for(context), batch)
        device = default_device(self.backend)
        lengths, overflowed = jax.device_put((np.zeros(batch, np.int32), np.zeros(batch, bool)), device)
        state = allocate_pool(shapes, device)
        return Cache(state.pools[0], lengths, overflowed, context).with_state(state)

    def with_lora(self, adapter: Adapter | None) -> "Decoder":
        """This model with an adapter in place of any that it has. They share their weights."""
        if adapter is not None and not isinstance(adapter, Adapter):
            raise InputError(f"with_lora takes a LoRA, not {adapter!r:.60}; `jaxinfer.LoRA.load` reads one from files")
        return replace(self, block=self.block.replace(adapters=() if adapter is None else adapter.bank_for(self.block)))

    def __call__(
        self,
        tokens: jax.Array | None,
        cache: Cache,
        lengths: jax.Array | None = None,
        *,
        return_hidden: bool | Literal["layers"] = False,
        embeddings: jax.Array | None = None,
        hook: Hook | None = None,
        targets: jax.Array | None = None,
    ) -> tuple[Any, ...]:
        """Appends integer tokens [B, T] to the cache, and returns float32 logits [B, T, V] and the new cache.

        Row b has `lengths[b]` tokens, and its logits after them are zero. A row stops at an id outside the vocabulary,
        or where the cache has no room, which turns `cache.overflowed[b]` true: the rest is not stored, and its logits
        are NaN. `return_hidden` adds a third result, the stream after each pass and its norm, as [passes, B, T, D], or
        with "layers" the stream after each layer, [passes, layers, B, T, D].

        `embeddings` [B, T, D] take the place of `embed(tokens)`. `hook(stream, layer, loop)` gets the stream [B, T, D]
        after each layer and returns the one to go on with. With `targets` [B, T], the first result is their
        log-probabilities [B, T], and the logits are never all in memory.
        """
        if isinstance(return_hidden, str) and return_hidden != "layers":
            raise InputError(f"return_hidden={return_hidden!r:.40} must be True, False or 'layers'")
        if hook is not None and not callable(hook):
            raise InputError(f"hook must be a function of (stream, layer, loop), not {hook!r:.60}")
        inputs = _checked_inputs(self.config, tokens, cache, lengths, embeddings, targets)
        hidden = return_hidden if isinstance(return_hidden, str) else bool(return_hidden)
        # A hook is traced anew each time, since what it closes over may have changed.
        run = _compiled_call if hook is None else jax.jit(partial(_every_position, hook=hook), static_argnums=3)
        return run(self, inputs, cache, hidden)  # type: ignore[no-any-return]

    def forward(
        self, tokens: jax.Array, state: State, batch: RaggedBatch, layer_rows: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        """Ragged tokens [T] to the final, normed stream [T, D], which `logits` takes.

        The engine leaves any per-layer embedding table out of the model, and passes the `layer_rows` itself.
        """
        if layer_rows is None:
            layer_rows = self.layer_rows(tokens, batch.count)
        taps, x = self.draft.drafter.taps if self.draft else (), self.embed(tokens, batch.count)
        passes, tapped, new = self.run_tapped(x, state.replace(draft=None), batch, taps, layer_rows)
        if state.draft:
            new = new.replace(draft=self._whole_draft().store(Seen(tokens, batch, tapped, passes[-1]), state.draft))
        return passes[-1], new

    def guess(self, state: State, anchors: jax.Array, batch: RaggedBatch, steps: jax.Array) -> Guesses:
        """The draft's `Drafter.guess`."""
        assert state.draft is not None
        draft = self._whole_draft()
        return draft.drafter.guess(draft, state.draft, anchors, batch.through(None), steps)

    def _whole_draft(self) -> Draft:
        """With this model's tables where it has none. They are lent while tracing, so each is an argument once."""
        assert self.draft is not None
        tables = {"token_embd": self.token_embd, "output": self.token_embd if self.output is None else self.output}
        return self.draft.replace(outer=tables | self.draft.outer)

    def embed(self, tokens: jax.Array, count: jax.Array | None = None) -> jax.Array:
        """Integers [...] to the first layer's input, float32 [..., D]. With a `count`, only that many of tokens [T]."""
        if count is None:
            tokens = jnp.asarray(tokens)
            return self.embed(tokens.ravel(), jnp.int32(tokens.size)).reshape(*tokens.shape, -1)
        ids, table = tokens.astype(jnp.int32), self.token_embd.banks[0]
        if self.block.shares == 1:
            rows = self.backend.kernels.embed(ids, table, jnp.int32(count))
        else:
            rows = self.backend.kernels.embed(ids % table.rows, table, jnp.int32(count))
            own = ids // table.rows == sharding.own_index()
            known = (ids >= 0) & (ids < self.config.vocab_size)
            rows = jnp.where(known[:, None], sharding.add_up(jnp.where(own[:, None], rows, 0)), jnp.nan)
        return scaled(rows, self.config.embedding_scale)

    def layer_rows(self, tokens: jax.Array, count: jax.Array) -> jax.Array | None:
        """The tokens' rows of the per-layer embedding table, float32 [T, layers * width], if the model has one."""
        if not self.config.layer_input_width:
            return None
        return self.backend.kernels.embed(jnp.int32(tokens), self.per_layer_token_embd.banks[0], jnp.int32(count))

    def layer_inputs(self, x: jax.Array, layer_rows: jax.Array, count: jax.Array) -> jax.Array:
        """What each layer is told of the token, float32 [T, layers, width], from the embeddings x [T, D]."""
        shape = len(x), self.config.layers, self.config.layer_input_width
        (projected,) = linear(x, (self.per_layer_model_proj,), 0, count, self.backend)
        projected = scaled(projected, self.config.width**-0.5).reshape(shape)
        normed = self.backend.kernels.rms_norm(projected, self.per_layer_proj_norm, jnp.int32(0), count)
        return scaled(normed + scaled(layer_rows.reshape(shape), shape[2] ** 0.5), 0.5**0.5)

    def final_norm(self, stream: jax.Array) -> jax.Array:
        """The norm between the last layer and `logits`, for a stream [..., D]."""
        rows = self._rows_of(stream)
        normed = self.backend.kernels.rms_norm(rows, self.output_norm, jnp.int32(0), jnp.int32(len(rows)))
        return normed.reshape(stream.shape)

    def _rows_of(self, stream: jax.Array) -> jax.Array:
        if jnp.shape(stream)[-1:] != (self.config.width,) or not jnp.size(stream):
            raise InputError(f"the stream has shape {jnp.shape(stream)}; this model's is [..., {self.config.width}]")
        return jnp.asarray(stream, jnp.float32).reshape(-1, self.config.width)

    def end_pass(self, x: jax.Array, index: jax.Array, count: jax.Array) -> jax.Array:
        """The final norm follows every pass, unless the model keeps it for the last."""
        normed = self.backend.kernels.rms_norm(x, self.output_norm, jnp.int32(0), count)
        return normed if self.config.norm_between_loops else jnp.where(index == self.config.num_loops - 1, normed, x)

    def run_passes(
        self,
        x: jax.Array,
        state: State,
        batch: RaggedBatch,
        layer_rows: jax.Array | None = None,
        layers: int | None = None,
    ) -> tuple[jax.Array, State]:
        """Embeddings [T, D] to the stream after each pass, [passes, T, D], through all layers or the first `layers`."""
        passes, _, state = self.run_tapped(x, state, batch, (), layer_rows, layers)
        return passes, state

    def run_tapped(
        self,
        x: jax.Array,
        state: State,
        batch: RaggedBatch,
        taps: tuple[Tap, ...],
        layer_rows: jax.Array | None = None,
        layers: int | None = None,
        hook: Hook | None = None,
        differentiable: bool = False,
    ) -> tuple[jax.Array, jax.Array | None, State]:
        """`run_passes`, with the streams at any `taps` as a second result, [taps, T, D]."""
        config, count = self.config, batch.count
        found, needed = [pool.keys.shape[1] for pool in state.pools], list(config.pools.values())
        if found != needed:
            raise InputError(f"the cache has {found} slots and this model needs {needed}")
        state = state.replace(pools=tuple(map(from_earlier_call, state.pools)))
        run = Executor(config, self.backend, len(x), state, batch)
        run.hook, run.differentiable = hook, differentiable
        if layer_rows is not None:
            run.layer_inputs = self.layer_inputs(x, layer_rows, count)
        run.taps = Taps.empty(taps, config, x) if taps else None
        Carry = tuple[jax.Array, Carried]

        def run_pass(carry: Carry, loop: jax.Array) -> tuple[Carry, jax.Array]:
            inner = run.carrying(carry[1])
            inner.start_pass(loop)
            x = self.end_pass(self.block.run_pass(carry[0], inner, count, layers), loop, count)
            return (x, inner.carried), x

        loops = jnp.arange(config.num_loops, dtype=jnp.int32)
        (_, (state, filled)), passes = lax.scan(run_pass, (x, run.carried), loops)
        return passes, filled.streams if filled else None, state

    def logits(self, hidden: jax.Array, count: jax.Array | int | None = None) -> jax.Array:
        """The final, normed stream [..., D] to float32 [..., V]. With a `count`, only that many rows of [R, D]."""
        if count is None:
            rows = self._rows_of(hidden)
            return self.logits(rows, len(rows)).reshape(*hidden.shape[:-1], -1)
        hidden = scaled(hidden, 1 / self.config.logit_divisor)
        (logits,) = linear(hidden, (self.token_embd if self.output is None else self.output,), 0, count, self.backend)
        if self.config.logit_cap:
            logits = self.backend.kernels.soft_cap(logits, self.config.logit_cap, jnp.int32(count))
        return logits if self.block.shares == 1 else sharding.join_columns(logits)[:, : self.config.vocab_size]


def named_weights(model: Decoder) -> dict[str, jax.Array]:
    """Every leaf but an adapter's, by its path."""
    leaves = jax.tree.leaves_with_path(model.with_lora(None))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def checked_rows(tokens: Any, cache: Cache, lengths: Any) -> tuple[jax.Array, jax.Array]:
    """A caller's tokens as integers [B, T], and each row's length as int32 [B]. Traced lengths are clipped."""
    if not isinstance(cache, Cache):
        raise InputError(f"cache is a {type(cache).__name__}; it must come from `model.init_cache` or an earlier call")
    rows = len(cache.lengths)
    try:
        tokens = jnp.asarray(tokens)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"tokens must be integers [{rows}, T]; pad uneven rows, and pass their lengths") from None
    if tokens.ndim != 2 or len(tokens) != rows or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"tokens is {tokens.dtype} {tokens.shape}; this cache takes integers [{rows}, T >= 1]")
    steps = tokens.shape[1]
    wanted = jnp.full(rows, steps, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32)
    if wanted.shape != (rows,):
        raise InputError(f"lengths has shape {wanted.shape}; it needs one entry for each of the {rows} rows")
    if not isinstance(wanted, jax.core.Tracer) and not all(0 <= length <= steps for length in wanted.tolist()):
        raise InputError(f"lengths counts this call's tokens in each row, so it must be from 0 to {steps}")
    return tokens, wanted.clip(0, steps)


class _Inputs(NamedTuple):
    tokens: jax.Array  # integers [B, T]
    wanted: jax.Array  # int32 [B]
    embeddings: jax.Array | None = None  # float32 [B, T, D]
    targets: jax.Array | None = None  # integers [B, T]


def _checked_inputs(
    config: ModelConfig, tokens: Any, cache: Cache, lengths: Any, embeddings: Any, targets: Any
) -> _Inputs:
    if embeddings is not None:
        embeddings = jnp.asarray(embeddings, jnp.float32)
        if embeddings.ndim != 3 or embeddings.shape[2] != config.width:
            raise InputError(f"embeddings has shape {embeddings.shape}; this model takes [B, T, {config.width}]")
        if tokens is None and config.layer_input_width:
            raise InputError("this model's layers look up each token too, so pass the tokens beside the embeddings")
        tokens = jnp.zeros(embeddings.shape[:2], jnp.int32) if tokens is None else tokens
    tokens, wanted = checked_rows(tokens, cache, lengths)
    if embeddings is not None and embeddings.shape[:2] != tokens.shape:
        raise InputError(f"embeddings has shape {embeddings.shape}, and tokens {tokens.shape}; they need equal B and T")
    if targets is not None:
        targets = jnp.asarray(targets)
        if targets.shape != tokens.shape or not jnp.issubdtype(targets.dtype, jnp.integer):
            raise InputError(f"targets is {targets.dtype} {targets.shape}; it needs an id for each of {tokens.shape}")
    return _Inputs(tokens, wanted, embeddings, targets)


def _append(
    model: Decoder,
    inputs: _Inputs,
    cache: Cache,
    taps: tuple[Tap, ...] = (),
    hook: Hook | None = None,
    *,
    differentiable: bool,
) -> tuple[jax.Array, jax.Array | None, PaddedRows, Cache]:
    """The ragged stream after each pass and at the taps, its layout, and the new cache."""
    ids, steps = inputs.tokens.astype(jnp.int32), inputs.tokens.shape[1]
    # An unknown id's NaN would spread to the earlier tokens of its page, since a weight of zero does not cancel it.
    known = jnp.where((ids >= 0) & (ids < model.config.vocab_size), steps, jnp.arange(steps, dtype=jnp.int32)).min(-1)
    usable = jnp.minimum(inputs.wanted, known)
    counts = jnp.minimum(usable, cache.context - cache.lengths)
    rows = PaddedRows(cache.batch(counts), steps)
    batch, flat = rows.batch, rows.ragged(ids)
    x = model.embed(flat, batch.count) if inputs.embeddings is None else rows.ragged(inputs.embeddings)
    hook = None if hook is None else rows.ragged_hook(hook)
    passes, tapped, state = model.run_tapped(
        x, cache.state, batch, taps, model.layer_rows(flat, batch.count), hook=hook, differentiable=differentiable
    )
    overflowed = cache.overflowed | (counts < usable)
    return passes, tapped, rows, cache.with_state(state).replace(lengths=cache.lengths + counts, overflowed=overflowed)


def _every_position(model: Decoder, inputs: _Inputs, cache: Cache, hidden: bool | str, hook: Hook | None = None) -> Any:
    config = model.config
    taps = [Tap(loop, layer + 1) for loop in range(config.num_loops) for layer in range(config.layers)]
    wanted_taps = tuple(taps) if hidden == "layers" else ()
    passes, tapped, rows, cache = _append(model, inputs, cache, wanted_taps, hook, differentiable=True)
    filler = jnp.where(jnp.arange(rows.steps) < inputs.wanted[:, None], jnp.nan, 0)[..., None]
    if inputs.targets is None:
        scores = rows.padded(model.logits(passes[-1], rows.batch.count), filler)
    else:
        targets = rows.ragged(inputs.targets.astype(jnp.int32))
        head = Decoder(model.block.replace(stacks=(), adapters=()), token_embd=model.token_embd, output=model.output)
        logprobs = target_logprobs(head, passes[-1], targets, rows.batch.count)
        scores = rows.padded(logprobs[:, None], filler)[..., 0]
    streams = passes if tapped is None else tapped.reshape(config.num_loops, config.layers, *passes.shape[1:])
    return (scores, cache, rows.padded(streams, filler)) if hidden else (scores, cache)


_compiled_call = jax.jit(_every_position, static_argnums=3)  # or a call outside `jax.jit` would compile every time


@jax.jit
def last_logits(model: Decoder, tokens: jax.Array, wanted: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    """The model's call with only the logits of each row's last token, [B, V]. A row without one gives NaN.

    It is for sampling and not for gradients, so a kernel may prepare the next one's input.
    """
    passes, _, (batch, _), cache = _append(model, _Inputs(tokens, wanted), cache, differentiable=False)
    logits = model.logits(passes[-1][jnp.maximum(batch.starts[1:] - 1, 0)], len(tokens))
    whole = (wanted > 0) & (jnp.diff(batch.starts) == wanted)
    return jnp.where(whole[:, None], logits, jnp.nan), cache


register_for_export(Decoder, Block, StackedWeight, QuantArray, Norm, LowRank, Cache, State, PagePool)
with suppress(ValueError):  # every NNX module has one, so the program may have registered it already
    register_for_export(PytreeState)
