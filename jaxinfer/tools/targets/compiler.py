"""XLA's real GPU compiler, run against a card's description. Nothing that it makes here can be executed."""

import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from jax.experimental import topologies

from jaxinfer.backends import gpu
from jaxinfer.backends.dispatch import Backend
from jaxinfer.errors import UnsupportedError
from jaxinfer.runtime.programs import GPU_OPTIONS
from jaxinfer.tools.targets.cards import Card

_INSTALL = (
    f"run `pip install --no-deps --target DIR jax-cuda13-plugin=={jax.__version__} jax-cuda13-pjrt=={jax.__version__} "
    "nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`, and set PYTHONPATH=DIR for this command"
)
# By default XLA would quietly replace a CUB sort that it has no data for, and so hide that no CUDA graph can hold it.
_SORT_AS_ON_A_CARD = {"xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_NO_FALLBACK"}
_MOSAIC_TARGET: dict[str, str] = {}
_MOSAIC_DUMPS: dict[str, Path] = {}  # by the hash of the kernel


@dataclass(frozen=True)
class Compiled:
    card: Card
    memory: Any  # XLA's `memory_analysis()`
    hlo: str  # after optimization and scheduling
    thunks: str  # what the runtime would launch, with CUDA graphs formed
    ptx: tuple[str, ...]  # of the kernels that no earlier program had
    binaries: Mapping[str, bytes] = field(default_factory=dict)  # machine code, by kernel
    mosaic_dumps: Mapping[str, Path] = field(default_factory=dict)  # of Mosaic GPU's, which XLA does not compile

    @property
    def device_bytes(self) -> int:
        """Arguments, results and scratch, with donated buffers counted once."""
        memory = self.memory
        arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return arrays + memory.temp_size_in_bytes


def card_backend(card: Card, name: str = "gpu") -> Backend:
    """The back end that `LLM` would have on this card, when asked for "gpu" or "mosaic"."""
    return Backend(name, tuning=gpu.tuning_for(card.sm, card.cores, gpu.lowering_for(name)))


def find_tool(name: str) -> str | None:
    """A CUDA program. Like XLA, this prefers the one from PyPI, so that both agree on the PTX version."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        for path in sorted(Path(root).glob(f"*/bin/{name}")):
            return str(path)
    return shutil.which(name)


def missing_reason() -> str | None:
    """Why this environment cannot compile for a card."""
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return f"JAX's CUDA plugin is not installed; {_INSTALL}"
    missing = [name for name in ("ptxas", "cuobjdump", "nvdisasm") if find_tool(name) is None]
    return f"{' and '.join(missing)} cannot be found; {_INSTALL}" if missing else None


@cache
def described_device(card: Card) -> jax.Device:
    if reason := missing_reason():
        raise UnsupportedError(f"cannot compile for the {card.name}: {reason}")
    try:
        topology = topologies.get_topology_desc("card", "cuda", target_config=card.target_config(), topology="1x1x1")
    except NotImplementedError:  # the plugin looked for a card as JAX started, and gave up
        raise UnsupportedError(f"cannot compile for the {card.name}: without a GPU, set JAX_PLATFORMS=cpu") from None
    return topology.devices[0]


def _protobuf_fields(message: bytes) -> list[tuple[int, bytes]]:
    """The strings and submessages, by number, of a message whose schema is not at hand."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [(each.field_number, each.data) for each in fields if isinstance(each.data, bytes)]


def _cached_binaries(path: Path) -> dict[str, bytes]:
    """XLA's kernel cache maps each kernel's name to an entry that holds its ELF file."""
    pairs = [dict(_protobuf_fields(pair)) for _, pair in _protobuf_fields(path.read_bytes() if path.exists() else b"")]
    return {
        pair[1].decode(): value
        for pair in pairs
        for _, value in _protobuf_fields(pair.get(2, b""))
        if value.startswith(b"\x7fELF")
    }


def _mosaic_dumps(hlo: str, folder: Path) -> dict[str, Path]:
    """Where each Mosaic GPU kernel's files are, less their suffixes.

    A process compiles equal kernels only once, and numbers its files in the order in which the kernels are launched.
    """
    stems = {path.with_suffix("") for path in folder.glob("*.ptxas")} - set(_MOSAIC_DUMPS.values())
    found = {}
    for name, digest in re.findall(r'op_name="[^"]*/(\w+)/\w+".*?kernel_hash = "(.*?)", ', hlo):
        numbered = {int(stem.name.rpartition("_")[2]): stem for stem in stems if stem.name.rpartition("_")[0] == name}
        if digest not in _MOSAIC_DUMPS and numbered:
            _MOSAIC_DUMPS[digest] = numbered[min(numbered)]
            stems.remove(_MOSAIC_DUMPS[digest])
        if digest in _MOSAIC_DUMPS:
            found[_MOSAIC_DUMPS[digest].name] = _MOSAIC_DUMPS[digest]
    return found


def _claim_mosaic(card: Card) -> None:
    first = _MOSAIC_TARGET.setdefault("architecture", card.architecture)
    if first != card.architecture:
        raise UnsupportedError(
            f"Mosaic GPU keeps its first target, {first}; compile for {card.architecture} in a new process"
        )


def compile_traced(card: Card, traced: jax.stages.Traced, workshop: Path | None = None) -> Compiled:
    """Compiles a trace whose arguments are on `described_device(card)`.

    Programs that name the same folder as their `workshop` compile common kernels only once. Mosaic GPU's machine code
    is kept only there.
    """
    with tempfile.TemporaryDirectory() as folder, jax.default_device(described_device(card)), ExitStack() as settings:
        if workshop:
            settings.enter_context(patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=str(workshop)))
        lowered, kernel_cache = traced.lower(), Path(workshop or folder, card.architecture)
        if "mosaic_gpu" in lowered.as_text():
            _claim_mosaic(card)
        # A program from the persistent cache would dump nothing.
        settings.callback(jax.config.update, "jax_enable_compilation_cache", jax.config.jax_enable_compilation_cache)
        jax.config.update("jax_enable_compilation_cache", False)
        dumps = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx", "xla_gpu_kernel_cache_file": str(kernel_cache)}
        try:
            compiled = lowered.compile(dumps | _SORT_AS_ON_A_CARD | GPU_OPTIONS)
        except jax.errors.JaxRuntimeError as error:
            if "deviceless CUB" not in str(error):
                raise
            raise UnsupportedError(
                f"on the {card.name} this program sorts with CUB, which no CUDA graph can hold and which compiles only "
                "on the card; replace its sort or top_k, as jaxinfer.sampling.filters does"
            ) from None

        def dumped(pattern: str) -> list[str]:
            return [path.read_text() for path in sorted(Path(folder).iterdir()) if re.search(pattern, path.name)]

        hlo = compiled.as_text() or ""
        thunks = "".join(dumped(r"thunk_sequence_after_thunk_passes\.txt$") or dumped(r"thunk_sequence\.txt$"))
        code = tuple(dumped(r"\.ptx$")), _cached_binaries(kernel_cache), _mosaic_dumps(hlo, kernel_cache.parent)
        return Compiled(card, compiled.memory_analysis(), hlo, thunks, *code)
