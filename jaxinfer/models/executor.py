"""What a part works with: its `Weights` in one layer, and the `Executor` that holds the state during a step."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxinfer import sharding
from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.gradients import OWN_STATE
from jaxinfer.backends.reference.rowwise import rounded_product
from jaxinfer.cache.pool import PagePool, State
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import ModelConfig
from jaxinfer.cpu import host_experts
from jaxinfer.formulas import Adapted, LowRank, Routing
from jaxinfer.layer_spec import Geometry, PageGeometry, RowGeometry
from jaxinfer.models.taps import Taps
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import partial_attention, scheduled
from jaxinfer.quant.array import Norm, StackedWeight

Stack = dict[str, Any]  # by role, a `StackedWeight`, `Norm` or array over the layers whose part has these tensors
KeysAndValues = tuple[jax.Array, jax.Array]  # of a step's tokens, float32 [T, Hkv, head]
Angles = tuple[jax.Array, jax.Array]  # RoPE's cos and sin, float32 [T, head / 2]
Carried = tuple[State, Taps | None]  # what an `Executor` changes as the layers run
Hook = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # the stream, the layer and the pass, to the new stream


class Weights(struct.PyTreeNode):
    """A stack and an index into it: slicing a layer out would copy it before each kernel."""

    roles: Stack
    index: jax.Array
    count: jax.Array  # the step's tokens that are not padding
    backend: Backend = struct.field(pytree_node=False)
    shares: int = struct.field(pytree_node=False)
    adapters: dict[str, LowRank] = struct.field(default_factory=dict)  # by role
    chosen: jax.Array | None = None  # int32 [T]: each token's adapter
    differentiable: bool = struct.field(pytree_node=False, default=False)

    def linear(
        self, x: Any, *roles: str, norm: str | None = None, feeds: str | None = None, **options: Any
    ) -> tuple[Any, ...]:
        """`ops.linear.linear`, with weights named by role."""
        if self.adapters.keys() & roles:
            assert self.chosen is not None
            options["adapted"] = Adapted(tuple(self.adapters.get(role) for role in roles), self.chosen)
        options |= {"norm": self.roles[norm] if norm else None, "feeds": self.fed(feeds) if feeds else None}
        return linear(x, tuple(self.roles[role] for role in roles), self.index, self.count, self.backend, **options)

    def fed(self, role: str) -> StackedWeight | None:
        """The role's weight, if a kernel may prepare its input. An adapter and a gradient need that as float32."""
        return None if self.differentiable or role in self.adapters else self.roles[role]

    def norm(self, x: jax.Array, role: str) -> jax.Array:
        return self.backend.kernels.rms_norm(x, self.roles[role], self.index, self.count)

    def plain_norm(self, x: jax.Array, eps: float) -> jax.Array:
        """An RMS norm without a weight."""
        ones = Norm(jnp.ones((1, x.shape[-1]), jnp.float32), eps)
        return self.backend.kernels.rms_norm(x, ones, jnp.int32(0), self.count)

    def add_to_stream(
        self, stream: jax.Array, x: Any, role: str, norm: str | None = None, scale: float = 1.0
    ) -> jax.Array:
        """`stream + scale * norm(x times the role's matrix)`. Devices split the matrix's columns."""
        if norm is None and scale == 1 and self.shares == 1:
            return self.linear(x, role, residual=stream)[0]
        (output,) = self.linear(x, role)
        output = self.added_up(output)
        return stream + scaled(self.norm(output, norm) if norm else output, scale)

    def added_up(self, part: jax.Array) -> jax.Array:
        """The sum over the devices, if several share the model."""
        return sharding.add_up(part) if self.shares > 1 else part


def scaled(x: jax.Array, scale: float) -> jax.Array:
    """The same bits whatever XLA fuses it with."""
    return x if scale == 1 else rounded_product(x, jnp.float32(scale))


class Rotation(NamedTuple):
    """RoPE with its scaling applied."""

    frequencies: tuple[float, ...]  # radians per position for dimensions i and i + head_dim/2
    magnitude: float = 1.0  # multiplies cos and sin (YaRN)
    still_pairs: int = 0  # the head's further pairs, which do not turn

    def angles(self, batch: RaggedBatch, tokens: int) -> Angles:
        """In float32, since half precision would lose the slow frequencies."""
        turns = batch.positions(tokens).astype(jnp.float32)[:, None] * np.array(self.frequencies, np.float32)
        cos, sin = jnp.cos(turns) * self.magnitude, jnp.sin(turns) * self.magnitude
        still = (0, 0), (0, self.still_pairs)
        return (jnp.pad(cos, still, constant_values=1), jnp.pad(sin, still)) if self.still_pairs else (cos, sin)

    def paired(self, heads: jax.Array) -> jax.Array:
        """Partial RoPE pairs dimensions within a head's front, and the kernels across its halves. This moves them
        there; queries and keys move alike, so their products stay the same."""
        if not self.still_pairs:
            return heads
        turning = len(self.frequencies)
        first, second, *still = jnp.split(heads, [turning, 2 * turning, 2 * turning + self.still_pairs], -1)
        return jnp.concatenate([first, still[0], second, still[1]], -1)


class Attending(NamedTuple):
    """The settings of one part's attention."""

    geometry: PageGeometry
    group: int  # query heads to each key head
    rope: Rotation | None
    scale: float | None


class Loan(NamedTuple):
    """What a layer leaves for those that share its cache. They attend as it did, and so store the same again."""

    new: KeysAndValues
    slot: jax.Array
    tails: dict[str, jax.Array]  # the batch's f16 tails as it found them: a step that fills a page overwrites them


def read_tails(pool: PagePool, tails: jax.Array, slot: jax.Array) -> tuple[dict[str, jax.Array], PagePool]:
    found = {name: getattr(pool, name)[tails, slot] for name in ("tail_keys", "tail_values") if pool.format.quantized}
    return lax.optimization_barrier((found, pool))  # read first, or XLA would copy the pool's tails


def write_tails(pool: PagePool, tails: jax.Array, slot: jax.Array, found: dict[str, jax.Array]) -> PagePool:
    return pool.replace(**{name: getattr(pool, name).at[tails, slot].set(rows) for name, rows in found.items()})


class Executor:
    """Serves the parts of a step of `tokens` tokens, and keeps the `state`. Offloading overrides where each runs."""

    read_tails, write_tails = staticmethod(read_tails), staticmethod(write_tails)
    hook: Hook | None = None
    differentiable = False  # a gradient may be taken

    def __init__(self, config: ModelConfig, backend: Backend, tokens: int, state: State, batch: RaggedBatch) -> None:
        self.config, self.backend, self.tokens, self.state, self.batch = config, backend, tokens, state, batch
        self.angles: dict[Rotation | None, Angles | None] = {None: None}
        self._scheduled: dict[tuple[PageGeometry, int], RaggedBatch] = {}
        self._first_slots: dict[Geometry, Any] = {}
        self._loans: dict[PageGeometry, Loan] = {}
        self.layer_inputs: jax.Array | None = None  # float32 [T, layers, width], from `Decoder.layer_inputs`
        self.taps: Taps | None = None
        self._loop: Any = 0
        for part in config.parts:
            part.prepare(self)

    def prepare_attention(self, how: Attending) -> None:
        """Works out the angles and the kernel's schedule."""
        geometry, group, rope, _ = how
        if rope is not None and rope not in self.angles:
            self.angles[rope] = rope.angles(self.batch, self.tokens)
        if (geometry, group) not in self._scheduled:
            pool = self.state.pools[self.pool_number(geometry)]
            batch = self.batch.through(geometry.window)
            self._scheduled[geometry, group] = scheduled(batch, self.tokens, group, pool, geometry.window, self.backend)

    def token_adapters(self) -> jax.Array:
        """Each token's number among the model's adapters, int32 [T]."""
        if self.batch.adapters is None:
            return jnp.zeros(self.tokens, jnp.int32)
        return jnp.asarray(self.batch.adapters)[self.batch.sequences(self.tokens)]

    @property
    def carried(self) -> Carried:
        return self.state, self.taps

    def carrying(self, carried: Carried) -> Self:
        """A copy for the body of a traced loop, which is given what changes as an argument."""
        inner = copy.copy(self)
        inner.state, inner.taps = carried
        return inner

    def start_pass(self, loop: Any) -> None:
        """Each pass has slots of its own, after those of the passes before it."""
        self._first_slots = {geometry: loop * slots for geometry, slots in self.config.slots_per_pass.items()}
        self._loop = loop

    def tap(self, layers: Any, x: jax.Array) -> None:
        """Shows any `taps` the stream after that many layers of this pass."""
        if self.taps is not None:
            self.taps = self.taps.offered(self._loop, layers, x)

    def end_layer(self, layer: Any, x: jax.Array) -> jax.Array:
        """The stream after a layer, as any `hook` leaves it."""
        if self.hook is not None:
            x = self.hook(x, jnp.int32(layer), self._loop)
        self.tap(layer + 1, x)
        return x

    def rematerialized(self, layer: Callable[[jax.Array, Self], jax.Array], x: jax.Array) -> jax.Array:
        """`layer(x, self)`, of which a gradient keeps only the stream and the layer's own state."""
        lent: list[PageGeometry] = []

        def pure(x: jax.Array, state: State) -> tuple[jax.Array, State, list[Loan]]:
            inner = self.carrying((state, None))
            inner._loans = dict(self._loans)
            x = layer(x, inner)
            lent[:] = [geometry for geometry, loan in inner._loans.items() if loan is not self._loans.get(geometry)]
            return x, inner.state, [inner._loans[geometry] for geometry in lent]

        policy = jax.checkpoint_policies.save_only_these_names(OWN_STATE)
        x, self.state, loans = jax.checkpoint(pure, policy=policy)(x, self.state)
        self._loans.update(zip(lent, loans, strict=True))
        return x

    def compute(self, stage: Callable[..., Any], weights: Weights, *inputs: Any) -> Any:
        """Runs a method of a part that needs its weights and no state."""
        return stage(weights, *inputs)

    def at_positions(self, change: Callable[[jax.Array, RaggedBatch], jax.Array], x: jax.Array) -> jax.Array:
        """Runs a function that needs the batch's layout, and neither weights nor state."""
        return change(x, self.batch)

    @jax.named_scope("attend")
    def attend(
        self, how: Attending, q: jax.Array, new: KeysAndValues, slot: jax.Array, feeds: StackedWeight | None
    ) -> tuple[Any, jax.Array]:
        """Turns q and k, stores k and v, and attends.

        Returns float32 [T, H, head] or the operand for the weight it feeds, and the log of the softmax's sum [T, H].
        """
        geometry, group, rope, scale = how
        number, batch = self.pool_number(geometry), self._scheduled[geometry, group]
        pool, terms = self.state.pools[number], (self._first_slots[geometry], slot)
        options: dict[str, Any] = {"angles": self.angles[rope], "scale": scale, "feeds": feeds}
        out, log_total, pool = partial_attention(q, new, pool, batch, terms, geometry.window, self.backend, **options)
        self.state = self.state.with_pool(number, pool)
        return out, log_total

    def mix_on_host(self, shelf: int, layer: jax.Array, x: jax.Array, routing: Routing) -> jax.Array:
        """The output of a layer's experts that are in RAM."""
        return host_experts.mix(shelf, layer, x, routing, self.batch.count)

    def lend(self, geometry: PageGeometry, new: KeysAndValues, slot: jax.Array) -> None:
        """Call it before `attend`."""
        number = self.pool_number(geometry)
        tails, pool = self.read_tails(self.state.pools[number], self.batch.tails, self._first_slots[geometry] + slot)
        self.state, self._loans[geometry] = self.state.with_pool(number, pool), Loan(new, slot, tails)

    def borrow(self, geometry: PageGeometry) -> tuple[KeysAndValues, jax.Array]:
        """The keys, values and slot to `attend` with, from the last layer that lent them."""
        number, (new, slot, tails) = self.pool_number(geometry), self._loans[geometry]
        pool = self.write_tails(self.state.pools[number], self.batch.tails, self._first_slots[geometry] + slot, tails)
        self.state = self.state.with_pool(number, pool)
        return new, slot

    def recur(
        self, stage: Callable[..., Any], weights: Weights, geometry: RowGeometry, slot: jax.Array, *inputs: Any
    ) -> Any:
        """Runs a part's method `stage(weights, rows, slot, batch, *inputs)`, which returns its result and the rows."""
        number = list(self.config.rows).index(geometry)
        terms = self._first_slots[geometry], slot
        result, rows = stage(weights, self.state.rows[number], terms, self.batch, *inputs)
        self.state = self.state.with_rows(number, rows)
        return result

    def pool_number(self, geometry: PageGeometry) -> int:
        return list(self.config.pools).index(geometry)
