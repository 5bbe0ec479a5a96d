"""Compiles one Pallas call for a card, and reads from the compiler's output how the card would launch it."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
from jax._src import config as jax_config

from jaxinfer.tools.targets import compiler
from jaxinfer.tools.targets.cards import Card
from tools.ptx import build
from tools.ptx.parser import parse
from tools.ptx.program import Launch

_compiling = threading.Lock()  # the compiler's settings belong to the whole process

# How versions of XLA describe a kernel's thunk.
_THUNKS = (
    r"{name} grid: \[(.*?)\] threads: \[(.*?)\] +shared_memory: (\d+)",
    r"kernel={name},.*?blocks: \{{(.*?)\}}, threads/block: \{{(.*?)\}}.*?shmem_bytes=(\d+)",
)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def _triton_launch(compiled: compiler.Compiled, inputs: int, outputs: int, aliases: Mapping[int, int]) -> dict:
    name = re.search(r'__gpu\$xla\.gpu\.triton.*?\bname = "(\w+)"', compiled.hlo)
    assert name, "the program has no Triton kernel"
    (ptx,) = (text for text in compiled.ptx if f".entry {name[1]}(" in text)
    thunk = next(filter(None, (re.search(pattern.format(name=name[1]), compiled.thunks) for pattern in _THUNKS)))
    arguments = list(range(inputs + outputs))
    if len(parse(ptx).parameters) < len(arguments):  # XLA passes an aliased array only once
        arguments = [index for index in arguments if index - inputs not in aliases.values()]
    grid, threads = _numbers(thunk[1]), _numbers(thunk[2])
    return {"ptx": ptx, "grid": grid, "threads": threads, "shared_bytes": int(thunk[3]), "arguments": arguments}


def _mosaic_launch(stem: Path) -> dict:
    """Only the host function says which arrays the kernel takes, and in which order."""
    log = Path(f"{stem}.mlir-passes.log").read_text()
    at = log.index("gpu.launch_func")
    host, call = log[log.rindex("func.func", 0, at) : at], log[at : log.index("\n", at)]
    places = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    grid, threads = (
        _numbers(sizes.replace("%c", "")) for sizes in re.findall(r"(?:blocks|threads) in \((.*?)\)", call)
    )
    shared = re.search(r"dynamic_shared_memory_size %c(\d+)", call)
    return {
        "ptx": Path(f"{stem}.ptx").read_text(),
        "grid": grid,
        "threads": threads,
        "shared_bytes": int(shared[1]) if shared else 0,
        "arguments": [int(places.get(loads[value], 0)) for value in re.findall(r"(%\w+) : !llvm.ptr", call)],
    }


def _compile(card: Card, traced: jax.stages.Traced, inputs: int, aliases: Mapping[int, int]) -> dict:
    with tempfile.TemporaryDirectory() as workshop, patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        compiled = compiler.compile_traced(card, traced, Path(workshop))
        if "mosaic_gpu" in compiled.hlo:
            (ptx,) = Path(workshop).glob("*.ptx")
            return _mosaic_launch(ptx.with_suffix(""))
        return _triton_launch(compiled, inputs, len(jax.tree.leaves(traced.out_info)), aliases)


def _launch_for(card: Card, call: Callable[..., Any], inputs: Sequence[Any], aliases: Mapping[int, int]) -> Launch:
    device = compiler.described_device(card)
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array in inputs]
    # Without source locations, the text changes only when the kernel does.
    with _compiling, jax.default_device(device), jax_config.traceback_in_locations_limit(0):
        traced = jax.jit(call, keep_unused=True, donate_argnums=tuple(aliases)).trace(*shapes)
        key = build.digest(card.architecture, jax.__version__, traced.lower().as_text())
        record = build.cache_folder("kernels") / f"{key}.json"
        if not record.exists():
            fields = _compile(card, traced, len(inputs), aliases)
            record.with_suffix(".ptx").write_text(fields.pop("ptx"))
            draft = record.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(fields))
            draft.replace(record)
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in json.loads(record.read_text()).items()}
    return Launch(record.with_suffix(".ptx").read_text(), **fields, origin=f"({record.with_suffix('.ptx')})")


def launch_for(card: Card, call: Callable[..., Any], inputs: Sequence[Any], aliases: Mapping[int, int]) -> Launch:
    """`call(*inputs)` must be one Pallas call. A kernel that was compiled before, by any process, comes from disk."""
    with ThreadPoolExecutor(1) as thread:  # clear of whatever the caller is tracing or lowering
        return thread.submit(_launch_for, card, call, inputs, aliases).result()
