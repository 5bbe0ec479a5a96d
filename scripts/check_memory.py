"""Holds the memory plan against what the compiler, or the operating system, says. Prints JSON.

`compiled` compiles every program of a plan for a card that need not be here. The plan, less the driver's reserve, must
be 1.00 to 1.05 times XLA's figure. `resident` fills the pool on this CPU. The plan must be within 10% of the peak.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import psutil

from jaxinfer import LLM, JaxinferError, SamplingParams
from jaxinfer.bench.process import cpu_name, peak_memory_gib
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.loaders.open import describe
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.quant.kv import abstract_pool
from jaxinfer.runtime import offload_forward
from jaxinfer.runtime.budget import MAX_BYTES, parse_bytes
from jaxinfer.runtime.footprint import STREAM_PAGES
from jaxinfer.runtime.offload_weights import layer_part, resident_part
from jaxinfer.runtime.planner import Machine, Options, make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.synthetic import fill_randomly
from jaxinfer.targets.cards import Card, find_card
from jaxinfer.targets.compiler import compile_traced, described_device
from jaxinfer.targets.step import card_backend


def tree_bytes(tree: Any) -> int:
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def engine_programs(programs: Programs) -> Iterator[tuple[str, Any, int]]:
    """Each program's name, its trace, and the bytes that the runner holds beside its arguments."""
    sizes, widest = programs.sizes, programs.widths[-1]
    stream = 4 * sizes.chunk * programs.config.width
    keys = [("sample", widest), ("score", widest), ("logits", widest)]
    if not sizes.always_uses_host:
        keys += [("forward", sizes.chunk), ("decode", widest)]
    for name, size in keys:
        yield name, programs.trace(name, size), 0 if name in ("forward", "decode") else stream


def offload_programs(programs: Programs, description: Any) -> Iterator[tuple[str, Any, int]]:
    """The same for the device's part of a prefill step that uses the host."""
    config, sizes, model, pool = programs.config, programs.sizes, programs.model, programs.pool
    sharding = pool.keys.sharding

    def array(*shape: int, dtype: type = np.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def placed(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: array(*leaf.shape, dtype=leaf.dtype), tree)

    rows, tokens, number = programs.rows_beside(sizes.chunk), sizes.chunk, array(dtype=np.int32)
    shapes = (rows + 1,), (rows,), (rows, sizes.table_pages), (rows,)
    batch = RaggedBatch(*(array(*shape, dtype=np.int32) for shape in shapes))
    x, angles = array(tokens, config.width), (array(tokens, config.head_dim // 2),) * 2
    q, k = (array(tokens, heads, config.head_dim) for heads in (config.heads, config.kv_heads))
    if not sizes.host_layers:
        yield "run_resident", offload_forward.run_resident.trace(model, x, pool, batch), 0
    if not sizes.host_layers and not sizes.host_pages:
        return
    block, streamed = model.block, 0
    if sizes.host_layers:
        part = layer_part(description, 0)
        block = placed(abstract_model(part.config, part.tensors, model.backend).block)
        streamed = tree_bytes(block)
    held, partial = tree_bytes((x, q, k, k)) + streamed, (q, array(tokens, config.heads))
    yield "project", offload_forward.project.trace(block, x, angles, number, number), streamed
    yield "attend", offload_forward.attend.trace(model.block, q, k, k, pool, batch, number), tree_bytes(x) + streamed
    yield "finish", offload_forward.finish.trace(block, x, q, number, number), held - tree_bytes(x)
    if sizes.host_pages:
        one_slot = replace(config, layers=1, num_loops=1)
        pages = placed(abstract_pool(one_slot, sizes.format, min(STREAM_PAGES, sizes.host_pages), 1))
        older = offload_forward.attend_to_older.trace(q, pages, batch, number, config.sliding_window, model.backend)
        yield "attend_to_older", older, held + tree_bytes(pages) + streamed
        yield "merge", offload_forward.merge.trace(partial, partial), held + 2 * tree_bytes(pages) + streamed


def check_compiled(model: str, quantize: str | None, options: Options, card: Card) -> dict[str, Any]:
    description: Any = describe(model, quantize=quantize)
    backend, device = card_backend(card), described_device(card)
    machine = Machine(False, parse_bytes(options.memory or f"{card.memory_gib}GiB"), MAX_BYTES)
    plan = make_plan(description.config, description.tensors, backend, options, machine)
    part = resident_part(description, plan._sizes)
    resident = abstract_model(part.config, part.tensors, backend)
    resident = replace(resident, block=replace(resident.block, config=description.config))
    programs = Programs(resident, plan._sizes, device)
    lasting = jax.tree.leaves((programs.model, programs.pool))
    traces = [*engine_programs(programs), *(offload_programs(programs, description) if plan._sizes.offloads else ())]
    peaks = {}
    for name, traced, held in traces:
        memory = compile_traced(card, traced).memory
        # A program's arguments are the model and the pool, which all programs share, and some of its own.
        own = jax.tree.leaves(traced.args_info)
        for shared in lasting:
            twin = next((leaf for leaf in own if (leaf.shape, leaf.dtype) == (shared.shape, shared.dtype)), None)
            own = [leaf for leaf in own if leaf is not twin]
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks[name] = tree_bytes(own) + results + memory.temp_size_in_bytes + held
    planned, measured = plan.device_bytes - plan.device["reserve"], tree_bytes(lasting) + max(peaks.values())
    return {
        "card": card.name,
        "plan": plan.as_dict(),
        "bytes_beside_weights_and_cache": peaks,
        "compiled_bytes": measured,
        "ratio": planned / measured,
        "ok": 1 <= planned / measured <= 1.05,
    }


def check_resident(model: str, quantize: str | None, options: Options) -> dict[str, Any]:
    jax.devices()
    before = psutil.Process().memory_info().rss
    with LLM(model, quantize=quantize, backend="cpu", prefix_cache=False, **vars(options)) as llm:
        plan, runner, sizes = llm.plan, llm.engine.runner, llm.plan._sizes
        fill_randomly(runner, list(range(sizes.pages)), sizes.tokens_in(sizes.pages))
        # A full step of prompts, in a full batch.
        prompts = [[row + 1] * min(-(-sizes.chunk // sizes.rows), plan.max_context - 2) for row in range(sizes.rows)]
        llm.generate(prompts, SamplingParams(max_tokens=2, ignore_eos=True))
        peak = int(peak_memory_gib() * 2**30)
    planned = plan.device_bytes + plan.host_bytes
    return {
        "cpu": cpu_name(),
        "plan": plan.as_dict(),
        "bytes_before_loading": before,
        "peak_bytes": peak,
        "bytes_after_close": psutil.Process().memory_info().rss,
        "ratio": planned / (peak - before),
        "ratio_to_whole_process": planned / peak,
        "ok": abs(planned / (peak - before) - 1) <= 0.1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["compiled", "resident"])
    parser.add_argument("model")
    parser.add_argument("--card", default="rtx5060")
    parser.add_argument("--quantize")
    for name, default in vars(Options()).items():
        kind = int if name in ("context", "device_layers", "max_batch") else str
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=default)
    args = parser.parse_args()
    options = Options(**{name: getattr(args, name) for name in vars(Options())})
    jax.config.update("jax_platforms", "cpu")
    try:
        if args.check == "compiled":
            report = check_compiled(args.model, args.quantize, options, find_card(args.card))
        else:
            report = check_resident(args.model, args.quantize, options)
    except JaxinferError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2))
    sys.exit(not report["ok"])


if __name__ == "__main__":
    main()
