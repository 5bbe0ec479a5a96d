"""From the options to the jobs, the most valuable first."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from build_random_model import tensor_bytes, tensor_table

from gpu_check.bundle import family_fixtures
from gpu_check.shapes import ALL_SHAPES
from gpu_check.supervisor import SCRIPTS, Job
from gpu_check.tasks.variants import Variant
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.cpu import library

GOLDEN = SCRIPTS.parent / "tests" / "data" / "golden"
VARIANTS = "native", "consumer", "mosaic"
ROWS = "prefill-512", "prefill-9216", "decode-1", "depth-10000", "depth-32768", "decode-16"
SHORT_ROWS = "prefill-512", "decode-1", "decode-16"  # for the CPU, and for kernels that are cut for other cards
TINY_ROWS = "prefill-40", "depth-70", "decode-2"
_CONTEXT_GIB = 0.75  # what a process takes of the card outside JAX's pool
_PEER_GIB = 14  # llama.cpp's f16 cache and, without flash attention, its scores


class JobList:
    def __init__(self, options: Namespace, total_gib: float, free_gib: float) -> None:
        self.options, self.total_gib, self.free_gib = options, total_gib, free_gib
        self.interpreted = options.backend.startswith("interpret")
        self.shapes = ["tiny"] if self.interpreted else options.shape
        self.library = options.work / "libjaxinfer.so"
        self.has_library = library.missing_reason() is None  # as it has where jaxinfer is installed
        self.builds: dict[str, Job] = {}

    def jobs(self) -> list[Job]:
        wanted = self.options.sections
        jobs = [job for variant in self.options.variants for job in self._for_variant(variant)]
        if "cpu" in wanted:
            jobs += self._on_cpu()
        if "build" in wanted:
            self._peer()
        if "memory" in wanted:
            model, needs, _ = next(self._models())
            variant, free_gib = self.options.variants[0], self.free_gib
            job = self._job("memory", "memory:whole_card", variant, None, needs, model=model, free_gib=free_gib)
            jobs.append(replace(job, card_gib=math.inf))
        return [*self.builds.values(), *jobs]

    def _for_variant(self, variant: str) -> Iterator[Job]:
        """Jobs that compile a whole engine take the longest, so they start early."""
        options, wanted, shape = self.options, self.options.sections, self.shapes[0]
        is_first = variant == options.variants[0]
        if "kernels" in wanted:
            for part, formats in enumerate(_in_groups(options.formats, 3), 1):
                yield self._job(f"matmul-{part}", "kernels:matmuls", variant, 1, formats=formats)
            for part, caches in enumerate(_in_groups(options.caches, 2), 1):
                yield self._job(f"attention-{part}", "kernels:attentions", variant, 1, shape=shape, caches=caches)
            if variant != "mosaic":  # which leaves these ops to XLA
                for part, formats in enumerate(_in_groups(options.formats, 3), 1):
                    yield self._job(f"experts-{part}", "kernels:experts", variant, 1, formats=formats)
                yield self._job("float-ops", "kernels:float_ops", variant, 1)
        if "answer" in wanted and options.real_model:
            yield self._job("answer", "engine:answer", variant, 2, model=str(options.real_model))
        yield from self._engines(variant, is_first)
        if "golden" in wanted:
            fixtures = [str(path.with_suffix(".gguf")) for path in sorted(GOLDEN.glob("*.npz"))]
            for part, paths in enumerate(_in_groups(fixtures, 3), 1):
                yield self._job(f"golden-{part}", "kernels:golden", variant, 1, paths=paths)
        if "families" in wanted:
            for path in family_fixtures(SCRIPTS.parent):
                yield self._job(path.stem, "kernels:family", variant, 1, path=path)
        if "plan" in wanted and variant == ("consumer" if "consumer" in options.variants else options.variants[0]):
            model, needs, _ = next(self._models())
            job = self._job("plan", "memory:small_card", variant, None, (*needs, *self._cpu_library()), model=model)
            yield replace(job, card_gib=8 + _CONTEXT_GIB)
        if "spill" in wanted and is_first:
            model, needs = self._random_model("tiny" if self.interpreted else "small")
            yield self._job("spill", "memory:spill", variant, 1.5, (*needs, *self._cpu_library()), model=model)
        if "experts" in wanted and is_first:
            model, needs = self._random_model("tiny-experts" if self.interpreted else "experts")
            yield self._job("experts", "experts:placement", variant, 6, (*needs, *self._cpu_library()), model=model)
        if "heads" in wanted:
            for dim in (256,) if variant == "mosaic" else (256, 512):
                yield self._job(f"heads-{dim}", "kernels:heads", variant, 1, dim=dim, caches=options.caches)
        if "matmul" in wanted and is_first:
            yield self._job("time-matmul", "timings:matmul", variant, 5, shape=shape, formats=options.formats)
        if "attention" in wanted and is_first:
            yield self._job("time-attention", "timings:attention", variant, 7, shape=shape, caches=options.caches)
        if "tiles" in wanted and variant == "native":
            yield self._job("tiles", "timings:tiles", variant, 4, shape=shape)

    def _engines(self, variant: str, is_first: bool) -> Iterator[Job]:
        """One loaded model serves three sections."""
        options = self.options
        offered = ["invariance", "speed", "llama.cpp"] if is_first else ["invariance", "speed"]
        if not (sections := [name for name in offered if name in options.sections]):
            return
        for model, needs, weights_gib in self._models():
            settings = {"model": model, "sections": sections, "kv_cache": options.kv_cache}
            settings["rows"] = self._rows(ROWS if is_first else SHORT_ROWS)
            settings["peer"] = self._peer() if "llama.cpp" in sections else None
            pool_gib = 1.1 * weights_gib + 2 + CACHE_FORMATS[options.kv_cache].key_bits / 2
            job = self._job(f"engine-{Path(model).stem}", "engine:exercise", variant, pool_gib, needs, **settings)
            if settings["peer"]:
                job = replace(job, card_gib=min(job.card_gib + weights_gib + _PEER_GIB, self.free_gib))
            yield job

    def _on_cpu(self) -> Iterator[Job]:
        environment = {**self._environment("cpu"), "JAX_PLATFORMS": "cpu"}
        for model, needs, _ in self._models():
            arguments = {"model": model, "rows": self._rows(SHORT_ROWS), "peer": self._peer()}
            name, needs = f"cpu-{Path(model).stem}", (*needs, *self._cpu_library())
            yield Job(name, "gpu_check.tasks.engine:on_cpu", arguments, environment, needs=needs)

    def _rows(self, usual: tuple[str, ...]) -> list[str]:
        return self.options.rows or list(TINY_ROWS if self.interpreted else usual)

    def _job(
        self, name: str, task: str, variant: str, pool_gib: float | None, needs: tuple[str, ...] = (), **arguments: Any
    ) -> Job:
        """JAX gets `pool_gib` of the card. With None, jaxinfer sizes the pool as it does for a user."""
        environment, card_gib = self._environment(variant), 0.0
        if self.interpreted:
            environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}  # the second plays the host
        elif pool_gib is not None:
            card_gib = min(pool_gib + _CONTEXT_GIB, self.free_gib)
            environment["XLA_CLIENT_MEM_FRACTION"] = f"{(card_gib - _CONTEXT_GIB) / self.total_gib:.5f}"
        arguments["variant"] = Variant(variant, self.interpreted)
        return Job(f"{variant}-{name}", f"gpu_check.tasks.{task}", arguments, environment, card_gib, needs)

    def _environment(self, variant: str) -> dict[str, str]:
        work = self.options.work
        environment = {
            # JAX's cache does not know of DISABLE_MMA_V3, so each variant has its own.
            "JAX_COMPILATION_CACHE_DIR": str(work / "programs" / variant),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
            "JAX_TRACEBACK_FILTERING": "off",
        }
        if not self.has_library:
            environment["JAXINFER_CPU_LIBRARY"] = str(self.library)
        if variant == "consumer":  # a data-centre card then multiplies with the consumer cards' instructions
            environment["DISABLE_MMA_V3"] = "1"
        return environment

    def _models(self) -> Iterator[tuple[str, tuple[str, ...], float]]:
        """Each model's path, the jobs that make it, and the GiB of its weights."""
        if model := self.options.model:
            from jaxinfer.loaders.open import describe

            tensors = describe(model).tensors.values()
            yield str(model), (), sum(info.format.row_bytes(math.prod(info.shape)) for info in tensors) / 2**30
            return
        for shape in self.shapes:
            size = sum(tensor_bytes(*entry) for entry in tensor_table(ALL_SHAPES[shape]).values())
            yield *self._random_model(shape), size / 2**30

    def _random_model(self, shape: str) -> tuple[str, tuple[str, ...]]:
        path = str(self.options.work / f"{shape}.gguf")
        return path, self._build(f"model-{shape}", "tasks.builds:random_model", shape=shape, path=path)

    def _cpu_library(self) -> tuple[str, ...]:
        if self.has_library:
            return ()
        return self._build("cpu-kernels", "tasks.builds:cpu_library", path=str(self.library))

    def _peer(self) -> str:
        """The path that llama.cpp's driver will have."""
        options, folder = self.options, self.options.work / "llama.cpp"
        arguments = {
            "folder": str(folder),
            "source": options.llama_source and str(options.llama_source),
            "saved": [str(path) for path in options.llama_build],
            "save_in": str(options.output.parent) if "build" in options.sections else None,
            "cuda": not self.interpreted,
        }
        self._build("llama.cpp", "llama.build:provide", **arguments)
        return str(folder / "bin" / "driver")

    def _build(self, name: str, task: str, **arguments: Any) -> tuple[str, ...]:
        self.builds[name] = Job(name, f"gpu_check.{task}", arguments, {"JAX_PLATFORMS": "cpu"}, is_build=True)
        return (name,)


def _in_groups(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
