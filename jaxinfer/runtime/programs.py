"""The pure functions that the engine runs, compiled from shapes alone for a few sizes of step.

R is the rows of the batch and T the tokens in a step.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.backends.storage import pool_allocator
from jaxinfer.cache.pool import State, Unit, abstract_state
from jaxinfer.cache.ragged import RaggedBatch, WindowedBatch
from jaxinfer.models.decoder import Decoder
from jaxinfer.pallas.tiles import DECODE_TOKENS
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.compile_cache import persistent_cache, programs_folder
from jaxinfer.runtime.stored_programs import StoredPrograms
from jaxinfer.sampling import sampler as sampling
from jaxinfer.sampling.batch import SamplingBatch, SamplingPacker
from jaxinfer.sampling.sampler import Sampled
from jaxinfer.sharding import PAGE_HEADS, POOL_HEADS, WHOLE

END_TOKENS = 8
DECODE_STEPS = 16  # the most tokens that one call of `decode` draws for a row
TOKEN_LOOP = "tokens"  # its name in a compiled program
FEW_ROWS = 8  # an accelerator's cheapest decode tile
# The plan has left room. XLA would keep 5% more back, and recompute values since it counts a scattered cache twice.
GPU_OPTIONS = {"xla_gpu_memory_limit_slop_factor": 100, "xla_disable_hlo_passes": "rematerialization"}
# XLA's threads would compete for the cores with the CPU kernels' own, which spin between kernels.
CPU_KERNEL_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


@jax.jit  # so that it is traced once for all the programs that call it with the same shapes
def forward(
    model: Decoder, state: State, tokens: jax.Array, batch: RaggedBatch, layer_rows: jax.Array | None
) -> tuple[jax.Array, State]:
    """Tokens [T] to the final stream [T, D]."""
    return model.forward(tokens, state, batch, layer_rows)


def store(model: Decoder, state: State, tokens: jax.Array, batch: RaggedBatch, layer_rows: jax.Array | None) -> State:
    """What `forward` does to the state."""
    x = model.embed(tokens, batch.count)
    return model.run_passes(x, state, batch, layer_rows, model.config.storing_layers)[1]


def pick(hidden: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows [R] of the stream [T, D], and whether each is finite."""
    picked = hidden[rows]
    return picked, jnp.isfinite(picked).all(-1)


def sample(model: Decoder, hidden: jax.Array, count: jax.Array, settings: SamplingBatch) -> Sampled:
    """A token for each of the first `count` rows of the stream [R, D]."""
    live = jnp.arange(len(hidden)) < count
    state = sampling.start_state(settings)
    return sampling.sample_step(model.logits(hidden, count), settings, state, live, backend=model.backend)[0]


def score(model: Decoder, hidden: jax.Array, count: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
    """The logprob of each row's target [R], and its likeliest tokens and their logprobs."""
    return sampling.token_logprobs(model.logits(hidden, count), targets, count, backend=model.backend)


class _Loop(NamedTuple):
    done: jax.Array  # steps so far
    going: jax.Array
    tokens: jax.Array  # int32 [R]
    state: State
    sampler: sampling.SamplerState
    drawn: Sampled  # every field has a leading axis of steps


def decode(
    model: Decoder,
    state: State,
    tokens: jax.Array,
    batch: RaggedBatch,
    layer_rows: jax.Array | None,
    settings: SamplingBatch,
    end_tokens: jax.Array,
    steps: jax.Array,
) -> tuple[Sampled, jax.Array, State]:
    """Samples up to `steps` tokens for each row, and returns them with their number.

    `batch` has one of `tokens` [R] for each of its leading rows. The loop ends once any row fails or draws one of its
    `end_tokens` [R, END_TOKENS], so rows never move and a waiting prompt gets the place at once. On an
    accelerator the host reads that one flag after each token, which costs far less than launching empty steps.
    `layer_rows` belong to `tokens`, so with them `steps` must be 1.
    """
    sampler = sampling.start_state(settings)
    rows = jnp.arange(len(tokens))

    def step(loop: _Loop) -> _Loop:
        now = batch.replace(past=batch.past + loop.done)
        hidden, state = forward(model, loop.state, loop.tokens, now, layer_rows)
        live = rows < now.count
        scores = model.logits(hidden, now.count)
        out, sampler = sampling.sample_step(scores, settings, loop.sampler, live, backend=model.backend)
        ended = (live & (out.failed | (out.tokens[:, None] == end_tokens).any(-1))).any()
        drawn = jax.tree.map(lambda all, new: all.at[loop.done].set(new), loop.drawn, out)
        done = loop.done + 1
        return _Loop(done, ~ended & (done < steps), out.tokens, state, sampler, drawn)

    scores = jax.ShapeDtypeStruct((len(tokens), model.config.vocab_size), jnp.float32)
    one = sampling.sample_step.eval_shape(scores, settings, sampler, rows < 0, backend=model.backend)[0]
    drawn = jax.tree.map(lambda like: jnp.zeros((DECODE_STEPS, *like.shape), like.dtype), one)
    loop = _Loop(jnp.int32(0), jnp.bool_(True), tokens, state, sampler, drawn)
    with jax.named_scope(TOKEN_LOOP):
        loop = lax.while_loop(lambda loop: loop.going, step, loop)
    return loop.drawn, loop.done, loop.state


def guess(
    model: Decoder, state: State, anchors: jax.Array, batch: RaggedBatch, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The tokens that a trained draft expects after each row's newest one, and its confidence in them."""
    return model.guess(state, anchors, batch, steps)[:2]


def copy_row(state: State, source: jax.Array, target: jax.Array) -> State:
    """Copies one sequence's recurrent state, a slot at a time so that it needs little scratch memory."""

    def copy_slot(slot: jax.Array, rows: jax.Array) -> jax.Array:
        rest = [jnp.int32(0)] * (rows.ndim - 2)
        piece = lax.dynamic_slice(rows, (source, slot, *rest), (1, 1, *rows.shape[2:]))
        return lax.dynamic_update_slice(rows, piece, (target, slot, *rest))

    slots = [np.int32(rows.shape[1]) for rows in state.planes(Unit.ROW)]
    return state.map_planes(Unit.ROW, lambda rows, count: lax.fori_loop(np.int32(0), count, copy_slot, rows), slots)


@dataclass(frozen=True, eq=False)
class Program:
    """One of the functions above, with all that is needed to compile it."""

    function: Callable[..., Any]
    arguments: Callable[..., tuple[Any, ...]]  # abstract ones, from the `Programs` and the sizes in a key
    results: Any = WHOLE  # how several devices hold them
    donates: int | None = None  # the position of the state, if it is updated in place

    @property
    def name(self) -> str:
        return self.function.__name__


Key = tuple[Program, *tuple[int, ...]]  # a program and the sizes that it is compiled for


def _file_name(key: Key) -> str:
    return "-".join([key[0].name, *map(str, key[1:])])


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _step_arguments(of: "Programs", tokens: int) -> tuple[Any, ...]:
    rows = of.rows_beside(tokens)
    table = _ints(rows, of.sizes.table_pages)
    fields = _ints(rows + 1), _ints(rows), table, _ints(rows)
    batch = WindowedBatch(*fields, table) if of.sizes.window else RaggedBatch(*fields)
    batch = batch.replace(adapters=_ints(rows) if of.sizes.named_adapters else None)
    width = of.config.layers * of.config.layer_input_width
    return (
        of.model,
        of.state,
        _ints(tokens),
        batch,
        jax.ShapeDtypeStruct((tokens, width), np.float32) if width else None,
    )


def _decode_arguments(of: "Programs", rows: int) -> tuple[Any, ...]:
    return *_step_arguments(of, rows), of.packer.abstract(rows), _ints(rows, END_TOKENS), _ints()


def _reading(unit: Unit) -> Program:
    def read(state: State, place: jax.Array) -> list[jax.Array]:
        return [plane[place] for plane in state.planes(unit)]

    read.__name__ = f"read_{unit.value}"
    return Program(read, lambda of: (of.state, _ints()), PAGE_HEADS)


def _writing(unit: Unit) -> Program:
    def write(state: State, place: jax.Array, contents: list[jax.Array]) -> State:
        return state.map_planes(
            unit, lambda plane, new: lax.dynamic_update_index_in_dim(plane, new, place, 0), contents
        )

    write.__name__ = f"write_{unit.value}"
    return Program(write, lambda of: (of.state, _ints(), of.shapes(unit)), POOL_HEADS, donates=0)


FORWARD = Program(forward, _step_arguments, (WHOLE, POOL_HEADS), donates=1)
STORE = Program(store, _step_arguments, POOL_HEADS, donates=1)
DECODE = Program(decode, _decode_arguments, (WHOLE, WHOLE, POOL_HEADS), donates=1)
GUESS = Program(guess, lambda of, rows: (*_step_arguments(of, rows)[:4], _ints()))
PICK = Program(pick, lambda of, tokens, rows: (of.hidden(tokens), _ints(rows)))
SAMPLE = Program(sample, lambda of, rows: (of.model, of.hidden(rows), _ints(), of.packer.abstract(rows)))
LOGITS = Program(Decoder.logits, lambda of, rows: (of.model, of.hidden(rows), _ints()))
SCORE = Program(score, lambda of, rows: (of.model, of.hidden(rows), _ints(), _ints(rows)))
COPY_ROW = Program(copy_row, lambda of: (of.state, _ints(), _ints()), POOL_HEADS, donates=0)
NEW_STATE = Program(pool_allocator, lambda of: ())
READ, WRITE = ({unit: make(unit) for unit in Unit} for make in (_reading, _writing))


class Programs:
    """Kernels skip padding as they run, so a CPU mostly needs one size of batch and two lengths of step."""

    def __init__(self, model: Decoder, sizes: Sizes, device: Any, platform: str | None = None) -> None:
        """`model` may be abstract. With a `platform` in place of a device, programs can be traced but not compiled."""
        self.sizes, self.device, self.config = sizes, device, model.config
        platform = platform or device.platform
        # After an output norm XLA adds to the stream, padding and all, so one sequence gets a size of its own.
        adds_in_xla = any(getattr(part, "output_norm", False) for part in model.config.parts)
        smaller = (FEW_ROWS, DECODE_TOKENS) if platform != "cpu" else (1,) if adds_in_xla else ()
        self.row_counts = [*(rows for rows in smaller if rows < sizes.logit_rows), sizes.logit_rows]
        self.lengths = sorted({*self.row_counts, sizes.chunk})
        self.skips_layers = model.config.storing_layers < model.config.layers and not (sizes.offloads or model.draft)
        self.guess_rows = sorted({1, model.draft.drafter.rows(sizes.logit_rows)}) if model.draft else []
        self._options = (
            GPU_OPTIONS if platform == "gpu" else CPU_KERNEL_OPTIONS if model.backend.name == "cpu" else None
        )
        self.packer = SamplingPacker(model.config.vocab_size, sizes.tokens_in(sizes.table_pages), device)
        self.model = self._placed(model)
        state = abstract_state(model.config, sizes.format, sizes.device_pages, sizes.tails, sizes.window_pages)
        if draft := model.draft:
            own = draft.drafter.abstract_state(draft.block.config, sizes.format, sizes.device_pages, sizes.tails)
            state = state.replace(draft=own)
        self.state = self._placed(state)
        self._compiled: dict[Key, Callable[..., Any]] = {}

    def new_state(self) -> State:
        return self[NEW_STATE,]()  # type: ignore[no-any-return]

    def padded_rows(self, rows: int) -> int:
        return next(count for count in self.row_counts if count >= rows)

    def padded_length(self, tokens: int) -> int:
        return next(length for length in self.lengths if length >= tokens)

    def rows_beside(self, length: int) -> int:
        """How many sequences a step of this length has room for."""
        return min(length, self.row_counts[-1])

    def generation_keys(self) -> list[Key]:
        """All that generating text can need."""
        keys: list[Key] = [(program, rows) for program in (DECODE, SAMPLE) for rows in self.row_counts]
        keys += [(FORWARD, length) for length in self.lengths]
        keys += [(GUESS, rows) for rows in self.guess_rows]
        if self.skips_layers:
            keys += [(STORE, self.lengths[-1]), *((PICK, rows, self.lengths[-1]) for rows in self.row_counts)]
        if self.sizes.recurrent:
            keys.append((COPY_ROW,))
        return keys + [(PICK, length, rows) for length in self.lengths for rows in self.row_counts]

    def trace(self, program: Program, *sizes: int) -> Any:
        """A program on abstract arguments, ready for `.lower()`."""
        return self._jitted(program).trace(*program.arguments(self, *sizes))

    def hidden(self, tokens: int) -> jax.ShapeDtypeStruct:
        return self._placed(jax.ShapeDtypeStruct((tokens, self.config.width), np.float32))

    def shapes(self, unit: Unit = Unit.PAGE) -> list[jax.ShapeDtypeStruct]:
        """One page's or row's part of each plane."""
        return [jax.ShapeDtypeStruct(plane.shape[1:], plane.dtype) for plane in self.state.planes(unit)]

    def compile(self, keys: list[Key]) -> None:
        """Tracing holds the GIL and compiling does not, so each program compiles while the next is traced."""
        with jax.enable_x64(False):  # the programs are the same whether or not the caller has turned it on
            stored, jobs = self._stored(), {}
            with nullcontext() if stored else persistent_cache(), ThreadPoolExecutor(4) as workers:
                for key in (key for key in keys if key not in self._compiled):
                    if stored and (found := stored.load(_file_name(key), key[0].arguments(self, *key[1:]))):
                        self._compiled[key] = found
                    else:
                        jobs[key] = workers.submit(self.trace(*key).lower().compile, self._options)
        for key, job in jobs.items():
            self._compiled[key] = job.result()
            if stored:
                stored.save(_file_name(key), job.result())

    def _stored(self) -> StoredPrograms | None:
        is_plain_cpu = self.model.backend.name == "cpu" and isinstance(self.device, jax.Device)
        folder = programs_folder() if is_plain_cpu else None
        return StoredPrograms(folder, (self.model, self.sizes), self.device) if folder else None

    def __getitem__(self, key: Key) -> Callable[..., Any]:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    def _jitted(self, program: Program) -> Any:
        if program is NEW_STATE:
            return pool_allocator(self.state, self.device)
        return jax.jit(program.function, donate_argnums=program.donates)

    def _placed(self, tree: Any, sharding: Any = None) -> Any:
        sharding = sharding or self.device
        if sharding is not None and not isinstance(sharding, jax.sharding.Sharding):
            sharding = jax.sharding.make_single_device_sharding(sharding)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)
