"""The few shapes that the engine runs, and their programs, compiled from shapes alone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxinfer.backends.storage import allocate_pool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.cache.state import State, abstract_state
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime import step
from jaxinfer.runtime.compile_cache import persistent_cache
from jaxinfer.sampling.batch import SamplingPacker
from jaxinfer.sharding import PAGE_HEADS, POOL_HEADS, WHOLE

FEW_ROWS, MANY_ROWS = 8, 32  # an accelerator's cheapest decode tile, and the most that its decode kernels take
# XLA would keep 5% of the card's room back, and recompute values to stay below it. The plan has left the room already.
GPU_OPTIONS = {"xla_gpu_memory_limit_slop_factor": 100}


@dataclass(frozen=True, eq=False)
class Program:
    """A function of `step`, with all that is needed to compile it."""

    function: Callable[..., Any]
    arguments: Callable[..., tuple[Any, ...]]  # abstract ones, from the `Programs` and the sizes in a key
    results: Any = WHOLE  # how several devices hold them
    donates: int | None = None  # the position of the state, if it is updated in place

    @property
    def name(self) -> str:
        return self.function.__name__


Key = tuple[Program, *tuple[int, ...]]  # a program and the sizes that it is compiled for


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _step_arguments(of: "Programs", tokens: int) -> tuple[Any, ...]:
    rows = of.rows_beside(tokens)
    batch = RaggedBatch(_ints(rows + 1), _ints(rows), _ints(rows, of.sizes.table_pages), _ints(rows))
    return of.model, of.state, _ints(tokens), batch


def _decode_arguments(of: "Programs", rows: int) -> tuple[Any, ...]:
    return *_step_arguments(of, rows), of.packer.abstract(rows), _ints(rows, step.END_TOKENS), _ints()


FORWARD = Program(step.forward, _step_arguments, (WHOLE, POOL_HEADS), donates=1)
DECODE = Program(step.decode, _decode_arguments, (WHOLE, WHOLE, POOL_HEADS), donates=1)
PICK = Program(step.pick, lambda of, tokens, rows: (of.hidden(tokens), _ints(rows)))
SAMPLE = Program(step.sample, lambda of, rows: (of.model, of.hidden(rows), _ints(), of.packer.abstract(rows)))
LOGITS = Program(step.logits, lambda of, rows: (of.model, of.hidden(rows), _ints()))
SCORE = Program(step.score, lambda of, rows: (of.model, of.hidden(rows), _ints(), _ints(rows)))
READ_PAGE = Program(step.read_page, lambda of: (of.state, _ints()), PAGE_HEADS)
WRITE_PAGE = Program(step.write_page, lambda of: (of.state, _ints(), of.page_shapes()), POOL_HEADS, donates=0)


class Programs:
    """Kernels skip padding as they run, so a CPU needs one size of batch and two lengths of step."""

    def __init__(self, model: Decoder, sizes: Sizes, device: Any, platform: str | None = None) -> None:
        """`model` may be abstract. With a `platform` in place of a device, programs can be traced but not compiled."""
        self.sizes, self.device, self.config = sizes, device, model.config
        smaller = () if (platform or device.platform) == "cpu" else (FEW_ROWS, MANY_ROWS)
        self.row_counts = [*(rows for rows in smaller if rows < sizes.logit_rows), sizes.logit_rows]
        self.lengths = sorted({*self.row_counts, sizes.chunk})
        self._options = GPU_OPTIONS if (platform or device.platform) == "gpu" else None
        self.packer = SamplingPacker(model.config.vocab_size, sizes.tokens_in(sizes.table_pages), device)
        self.model = self._placed(model)
        self.state = self._placed(abstract_state(model.config, sizes.format, sizes.device_pages, sizes.rows))
        self._compiled: dict[Key, Callable[..., Any]] = {}

    def new_state(self) -> State:
        return allocate_pool(self.state, self.device)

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
        return keys + [(PICK, length, rows) for length in self.lengths for rows in self.row_counts]

    def trace(self, program: Program, *sizes: int) -> Any:
        """A program on abstract arguments, ready for `.lower()`."""
        return self._jitted(program).trace(*program.arguments(self, *sizes))

    def hidden(self, tokens: int) -> jax.ShapeDtypeStruct:
        return self._placed(jax.ShapeDtypeStruct((tokens, self.config.width), np.float32))

    def page_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(plane.shape[1:], plane.dtype) for plane in self.state.page_planes()]

    def compile(self, keys: list[Key]) -> None:
        """Tracing holds the GIL and compiling does not, so each program compiles while the next is traced."""
        # The programs are the same whether or not the caller has turned on jax_enable_x64.
        with jax.enable_x64(False), persistent_cache(), ThreadPoolExecutor(4) as workers:
            missing = (key for key in keys if key not in self._compiled)
            jobs = {key: workers.submit(self.trace(*key).lower().compile, self._options) for key in missing}
            self._compiled |= {key: job.result() for key, job in jobs.items()}

    def __getitem__(self, key: Key) -> Callable[..., Any]:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    def _jitted(self, program: Program) -> Any:
        return jax.jit(program.function, donate_argnums=program.donates)

    def _placed(self, tree: Any, sharding: Any = None) -> Any:
        sharding = sharding or self.device
        if sharding is not None and not isinstance(sharding, jax.sharding.Sharding):
            sharding = jax.sharding.make_single_device_sharding(sharding)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)
