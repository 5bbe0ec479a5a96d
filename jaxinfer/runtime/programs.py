"""The few shapes that the engine runs, and their programs, compiled from shapes alone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.models.decoder import Decoder
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.ops.storage import allocate_pool
from jaxinfer.quant.kv import PagePool, abstract_pool
from jaxinfer.runtime import step
from jaxinfer.runtime.compile_cache import persistent_cache
from jaxinfer.runtime.memory_plan import Sizes
from jaxinfer.runtime.sampling_batch import SamplingPacker

NARROW, WIDE = 8, 32  # the rows of an accelerator's cheapest decode tile, and the most that its decode kernels take
MAX_STEPS = 16  # tokens that one call of the decode program draws

Key = tuple[Any, ...]  # a function's name in `step`, then its sizes

JIT_OPTIONS: dict[str, dict[str, Any]] = {
    "forward": {"donate_argnums": 1},
    "decode": {"donate_argnums": 1, "static_argnames": "max_steps"},
    "write_page": {"donate_argnums": 0},
    **{name: {} for name in ("pick", "sample", "logits", "score", "read_page")},
}
_JITTED = {name: jax.jit(getattr(step, name), **options) for name, options in JIT_OPTIONS.items()}


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


class Programs:
    """Kernels skip padding as they run, so a CPU needs one width of batch and two lengths of step."""

    def __init__(self, model: Decoder, sizes: Sizes, device: Any, platform: str | None = None) -> None:
        """`model` may be abstract. With a `platform` in place of a device, programs can be traced but not compiled."""
        self.sizes, self.device, self.config = sizes, device, model.config
        self.on_cpu = (platform or device.platform) == "cpu"
        narrower = () if self.on_cpu else (NARROW, WIDE)
        self.widths = [*(width for width in narrower if width < sizes.logit_rows), sizes.logit_rows]
        self.lengths = sorted({*self.widths, sizes.chunk})
        self.max_steps = MAX_STEPS
        self.packer = SamplingPacker(model.config.vocab_size, sizes.tokens_in(sizes.table_pages), device)
        self.model = self._placed(model)
        self.pool = self._placed(abstract_pool(model.config, sizes.format, sizes.device_pages, sizes.rows))
        self._compiled: dict[Key, Callable[..., Any]] = {}

    def new_pool(self) -> PagePool:
        return allocate_pool(self.pool, self.device)

    def width(self, rows: int) -> int:
        return next(width for width in self.widths if width >= rows)

    def length(self, tokens: int) -> int:
        return next(length for length in self.lengths if length >= tokens)

    def rows_beside(self, length: int) -> int:
        """How many sequences a step of this length has room for."""
        return min(length, self.widths[-1])

    def generation_keys(self) -> list[Key]:
        """All that generating text can need."""
        keys: list[Key] = [(name, width) for name in ("decode", "sample") for width in self.widths]
        keys += [("forward", length) for length in self.lengths]
        return keys + [("pick", length, width) for length in self.lengths for width in self.widths]

    def trace(self, name: str, *sizes: int) -> Any:
        """A program on abstract arguments, ready for `.lower()`."""
        size = sizes[0] if sizes else 0
        model, pool, rows = self.model, self.pool, self.rows_beside(size)
        hidden = self._placed(jax.ShapeDtypeStruct((size, self.config.width), np.float32))
        batch = RaggedBatch(_ints(rows + 1), _ints(rows), _ints(rows, self.sizes.table_pages), _ints(rows))
        trace = self._jitted(name).trace
        match name:
            case "forward":
                return trace(model, pool, _ints(size), batch)
            case "pick":
                return trace(hidden, _ints(sizes[1]))
            case "sample":
                return trace(model, hidden, _ints(), self.packer.abstract(size))
            case "decode":
                trace = partial(trace, max_steps=self.max_steps)
                settings = self.packer.abstract(size)
                return trace(model, pool, _ints(size), batch, settings, _ints(size, step.END_TOKENS), _ints())
            case "logits":
                return trace(model, hidden, _ints())
            case "score":
                return trace(model, hidden, _ints(), _ints(size))
            case "read_page":
                return trace(pool, _ints())
        return trace(pool, _ints(), self.page_shapes())

    def page_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(plane.shape[1:], plane.dtype) for plane in step.page_planes(self.pool).values()]

    def compile(self, keys: list[Key]) -> None:
        """Tracing holds the GIL and compiling does not, so each program compiles while the next is traced."""
        # The programs are the same whether or not the caller has turned on jax_enable_x64.
        with jax.enable_x64(False), persistent_cache(), ThreadPoolExecutor(4) as workers:
            jobs = {key: workers.submit(self.trace(*key).lower().compile) for key in keys if key not in self._compiled}
            self._compiled |= {key: job.result() for key, job in jobs.items()}

    def __getitem__(self, key: Key) -> Callable[..., Any]:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    def _jitted(self, name: str) -> Any:
        return _JITTED[name]

    def _placed(self, tree: Any, sharding: Any = None) -> Any:
        sharding = sharding or self.device
        if sharding is not None and not isinstance(sharding, jax.sharding.Sharding):
            sharding = jax.sharding.make_single_device_sharding(sharding)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)
