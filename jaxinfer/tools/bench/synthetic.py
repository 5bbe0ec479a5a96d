"""Random pages in place of a prefill, so that a benchmark reaches a depth in moments."""

from collections.abc import Mapping
from typing import cast

import jax
import numpy as np

from jaxinfer.cache.pool import Unit
from jaxinfer.engine.core import Engine
from jaxinfer.engine.parallel import Replicas
from jaxinfer.engine.requests import Request
from jaxinfer.errors import JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.results import Result
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequences import Sequence


class _SkippingScheduler(Scheduler):
    """Starts each sequence at its depth. Random pages must not be shared, so it has no prefix cache."""

    def __init__(self, engine: Engine, depths: Mapping[Sequence, int]) -> None:
        usual = engine.new_scheduler()
        super().__init__(usual.store, engine.rows, usual.chunk)
        self.store.sharing, self.runner, self.depths = False, engine.runner, depths

    def _admit(self, deferred: list[Sequence]) -> Sequence | None:
        if (sequence := super()._admit(deferred)) and (depth := self.depths[sequence]):
            self.store.skip(sequence, depth)
            fill_randomly(self.runner, sequence.pages[: self.store.format.pages_for(depth)])
            window = [page for seen in sequence.window.values() for page in seen.pages]
            fill_randomly(self.runner, window, Unit.WINDOW_PAGE)
        return sequence


def run_from_depth(llm: LLM, depths: Mapping[Request, int]) -> list[Result]:
    """Runs requests whose first `depth` tokens are not computed. `llm` must be idle, and loses its prefix cache."""
    by_sequence = {sequence: depth for request, depth in depths.items() for sequence in request.sequences}
    copies = llm.engine.engines if isinstance(llm.engine, Replicas) else [cast(Engine, llm.engine)]
    engines = copies if any(depths.values()) else []
    try:
        for engine in engines:
            engine.scheduler = _SkippingScheduler(engine, by_sequence)
        list(llm.engine.run(depths))
    finally:
        for engine in engines:
            engine.scheduler = engine.new_scheduler()
    if errors := [request.error for request in depths if request.error]:
        raise JaxinferError(f"a timed request failed: {errors[0]}")
    return [request.result for request in depths if request.result]


def fill_randomly(runner: Runner, pages: list[int], unit: Unit = Unit.PAGE) -> None:
    """Writes finite values to these pages."""
    random, format = np.random.default_rng(0), runner.sizes.format

    def halves(like: jax.ShapeDtypeStruct, scale: float) -> np.ndarray:
        count = like.size * like.dtype.itemsize // 2
        values = np.resize((scale * random.standard_normal(min(count, 65_521))).astype(np.float16), count)
        return values.view(like.dtype).reshape(like.shape)

    # Packed codes are the bits of finite halves, so they also serve as a sink page's exact tokens.
    names = [name for pool in runner.state.pools_of(unit).values() for name in pool.page_planes()]
    contents = [
        abs(halves(like, 2.0 ** (1 - format.key_bits))) if name.endswith("ranges") else halves(like, 1)
        for name, like in zip(names, runner.programs.shapes(unit), strict=True)
    ]
    for page in pages:
        runner.write(unit, page, contents)
