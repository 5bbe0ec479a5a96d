"""`--target`: builds the kernels and the engine's steps for hardware that is not here. Nothing is run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import InputError
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.loaders.open import describe
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.programs import DECODE, FORWARD, Programs
from jaxinfer.tools.doctor import cases, machine, workloads
from jaxinfer.tools.doctor.cases import STEPS, kernel_names
from jaxinfer.tools.doctor.checkup import new_row
from jaxinfer.tools.doctor.tiny_model import TinyCheckpoint
from jaxinfer.tools.targets.cards import CARDS, Card, find_card

_ROWS = 8

Trace = Callable[[], jax.stages.Traced]


class Target(NamedTuple):
    title: str
    proof: str  # "compiled" or "lowered"
    backend: Backend
    device: jax.Device | None  # a description of one, where the compiler needs it
    build: Callable[[Trace], jax.stages.Traced]  # raises if the program is refused


def _find_card(name: str) -> Card:
    """By architecture, the first card that has it; or by the card's own name."""
    by_architecture = {f"sm{card.sm}": card for card in reversed(CARDS.values())}
    try:
        return by_architecture.get(name.replace("_", "").removesuffix("a")) or find_card(name)
    except InputError:
        architectures = (f"sm_{sm}" for sm in sorted({card.sm for card in CARDS.values()}))
        choices = ", ".join([*architectures, *CARDS, "tpu", "tpu-v4 and the like"])
        raise InputError(f"--target {name} is not known; choose one of {choices}") from None


def _card_target(name: str, backend: str | None) -> Target:
    from jaxinfer.tools.targets import compiler

    card = _find_card(name)
    if backend not in (None, "gpu", "mosaic"):
        raise InputError(f"--backend {backend} does not run on the {card.name}; choose gpu or mosaic")

    def build(trace: Trace) -> jax.stages.Traced:
        compiler.compile_traced(card, traced := trace())
        return traced

    chosen = compiler.card_backend(card, backend or "gpu")
    return Target(f"the {card.name} (sm_{card.sm})", "compiled", chosen, compiler.described_device(card), build)


def _tpu_target(name: str, backend: str | None) -> Target:
    from jaxinfer.tools.targets import tpu

    if backend not in (None, "tpu"):
        raise InputError(f"--backend {backend} does not run on a TPU; leave the flag out")
    chip = name.removeprefix("tpu").lstrip("-_ ") or "v5e"

    def build(trace: Trace) -> jax.stages.Traced:
        traces = []  # `lower` must do the tracing, with the chip described
        lowered = tpu.lower(name, lambda: traces.append(trace()) or traces[0], set(), chip)  # type: ignore[func-returns-value]
        if lowered.faults:
            raise ValueError("; ".join(lowered.faults))
        return traces[0]

    return Target(f"a TPU {chip}", "lowered", tpu.chip_backend(chip), None, build)


@contextmanager
def _cpu_only() -> Iterator[None]:
    """Keeps JAX from starting a GPU or TPU runtime, which a machine without the device cannot do."""
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", before)


def _trace_op(op: cases.Op, tokens: int, target: Target) -> jax.stages.Traced:
    work = op.work(target.backend, tokens, 0)
    sharding = target.device and jax.sharding.make_single_device_sharding(target.device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), work.arguments)
    return jax.jit(work.function, donate_argnums=0).trace(*shapes)


def _engine_steps(model: Any, target: Target) -> dict[str, Trace]:
    """The programs that `LLM` would run for anything with a `config` and `tensors`, with a q4 cache."""
    format = CACHE_FORMATS["q4"]
    pages = format.pages_for(min(workloads.DEPTH, model.config.context))
    sizes = Sizes(format, _ROWS, workloads.PREFILL_TOKENS, _ROWS, pages, pages)
    abstract = abstract_model(model.config, model.tensors, target.backend)
    programs = Programs(abstract, sizes, target.device, target.backend.platform)
    keys = {"decode": (DECODE, _ROWS), "prefill": (FORWARD, sizes.chunk)}
    return {f"{cases.MODEL}, {step}": partial(programs.trace, *key) for step, key in keys.items()}


def check_target(
    name: str,
    model: str | None = None,
    *,
    only: Sequence[str] = (),
    backend: str | None = None,
    progress: bool | None = None,
    **describing: Any,
) -> dict[str, Any]:
    """Builds each matmul and attention kernel, and the steps of the tiny model; with a `model`, its steps instead."""
    ops, with_model = cases.select(only or (["matmul", "attention", cases.MODEL] if model is None else [cases.MODEL]))
    name, backend = name.strip().lower(), backend and backend.strip().lower()
    with _cpu_only():
        target = (_tpu_target if name.startswith("tpu") else _card_target)(name, None if backend == "auto" else backend)
        if not (ops := cases.offered(ops, target.backend)) and not with_model:
            raise InputError(f"the {target.backend.name} back end has no kernel for the types that --only names")
        traces = {f"{op.name}, {step}": partial(_trace_op, op, STEPS[step], target) for op in ops for step in STEPS}
        if with_model:
            traces |= _engine_steps(TinyCheckpoint() if model is None else describe(model, **describing), target)  # type: ignore[arg-type]
        rows = []
        for program, trace in tqdm(traces.items(), leave=False, disable=None if progress is None else not progress):
            with new_row(program, kernels=[]) as row:
                row["kernels"] = list(dict.fromkeys(kernel_names(target.build(trace).jaxpr.jaxpr)))
            rows.append(row)
    return {
        "ok": all(row["ok"] for row in rows),
        "target": target.title,
        "proof": target.proof,
        "backend": target.backend.name,
        "versions": machine.versions(),
        "rows": rows,
    }
