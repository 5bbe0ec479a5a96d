"""The plan that `LLM` picks on an idle card, and the programs that it then runs there."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxinfer.cache.pool import PagePool, abstract_pool, freed_pools
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import ExpertWeights, Routing
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.models.parts.attention import Attention
from jaxinfer.models.parts.experts import EXPERT_ROLES, Experts
from jaxinfer.models.spec import LAYER_TABLE
from jaxinfer.planner.budget import GIB, MAX_BYTES, parse_bytes
from jaxinfer.planner.footprint import STREAM_PAGES, experts_per_piece, layer_of
from jaxinfer.planner.memory_plan import Plan, Sizes
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.quant.array import StackedWeight, abstract_array
from jaxinfer.runtime.offload import forward as offload_forward
from jaxinfer.runtime.offload.experts import add_piece
from jaxinfer.runtime.offload.weights import host_tensors, without_experts
from jaxinfer.runtime.programs import FORWARD, Programs
from jaxinfer.tools.targets.cards import Card
from jaxinfer.tools.targets.compiler import card_backend, described_device


def card_plan(card: Card, description: Any, options: Options, backend: str = "gpu") -> Plan:
    """For anything with a `config` and `tensors`, on a host with RAM to spare."""
    machine = Machine(False, parse_bytes(options.memory or card.memory_gib * GIB), MAX_BYTES)
    return make_plan(description.config, description.tensors, card_backend(card, backend), options, machine)


def plan_programs(card: Card, description: Any, plan: Plan, backend: str = "gpu") -> Programs:
    """Those of the weights that stay on the card. Pass `.trace(*key)` of the result to `compiler.compile_traced`."""
    hosted = host_tensors(description.tensors, plan.sizes) | {LAYER_TABLE}
    config, kept = without_experts(description.config, description.tensors, plan.sizes.host_experts, shelf=0)
    tensors = {name: info for name, info in description.tensors.items() if name in kept - hosted}
    resident = abstract_model(config, tensors, card_backend(card, backend))
    return Programs(resident, plan.sizes, described_device(card))


def tree_bytes(tree: Any) -> int:
    return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def attention_program(
    card: Card, heads: int, geometry: PageGeometry, slots: int, sizes: Sizes, tokens: int, backend: str = "gpu"
) -> Any:
    """The trace of one layer's attention alone, for a step of `tokens`."""
    kernels, rows = card_backend(card, backend).kernels, min(tokens, sizes.logit_rows)
    sharding = jax.sharding.make_single_device_sharding(described_device(card))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, pool: PagePool, batch: RaggedBatch, slot: jax.Array) -> Any:
        return kernels.attention(q, (k, v), pool, batch, slot, geometry.window, geometry.head_dim**-0.5)

    def ints(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    q, k = (jax.ShapeDtypeStruct((tokens, n, geometry.head_dim), np.float32) for n in (heads, geometry.kv_heads))
    batch = RaggedBatch(ints(rows + 1), ints(rows), ints(rows, sizes.table_pages), ints(rows))
    shapes = q, k, k, abstract_pool(geometry, slots, sizes.format, sizes.device_pages, sizes.rows), batch, ints()
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
    return jax.jit(attend, donate_argnames="pool").trace(*placed)


def offload_programs(programs: Programs, description: Any, tokens: int) -> Iterator[tuple[str, Any, int]]:
    """The device's part of a step that uses the host: names, traces, and the bytes held beside the arguments.

    The first layer of each kind that stores keys stands for the others.
    """
    specs, sizes = programs.config.layer_specs, programs.sizes
    if not sizes.host_layers:
        model, state, _, *step = FORWARD.arguments(programs, tokens)
        yield "run_resident", offload_forward.run_resident.trace(model, programs.hidden(tokens), state, *step), 0
    kinds = [spec for spec in dict.fromkeys(specs) if isinstance(spec.mixer, Attention) and spec.mixer.state()]
    for layer in map(specs.index, kinds if sizes.host_layers or sizes.host_pages else ()):
        for name, trace, held in _layer_programs(programs, description, tokens, layer):
            yield f"{name}, layer {layer}" if layer else name, trace, held


def streaming_programs(programs: Programs, description: Any) -> Iterator[tuple[str, Any]]:
    """What a long prefill does with each piece of the experts in RAM: a name and a trace for each mix of formats."""
    sizes, part = programs.sizes, programs.config.layer_specs[0].ffn
    x, sharding = programs.hidden(sizes.chunk), programs.state.pools[0].keys.sharding
    names = ([f"blk.{layer}.{role}.weight" for role in EXPERT_ROLES] for layer in range(sizes.host_experts))
    for infos in dict.fromkeys(tuple(description.tensors[name] for name in layer) for layer in names):
        pieces = part.experts // experts_per_piece(part.experts, sum(info.nbytes for info in infos))
        banks = (abstract_array(info.format, "cpu", 1, info.shape[0] // pieces, info.shape[1]) for info in infos)
        piece = ExpertWeights(*(StackedWeight((bank,), ((0,),)) for bank in banks))
        choices: list[Any] = [jax.ShapeDtypeStruct((sizes.chunk, part.used), kind) for kind in (np.int32, np.float32)]
        shapes = Routing(*choices), piece, *[jax.ShapeDtypeStruct((), np.int32)] * 2
        placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
        label = " and ".join(dict.fromkeys(info.format.name for info in infos))
        yield label, add_piece.trace(x, x, *placed, part.gate, programs.model.backend)


def _layer_programs(programs: Programs, description: Any, tokens: int, layer: int) -> Iterator[tuple[str, Any, int]]:
    config, sizes, model, state = programs.config, programs.sizes, programs.model, programs.state
    sharding = state.pools[0].keys.sharding

    def array(*shape: int, dtype: type = np.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def placed(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: array(*leaf.shape, dtype=leaf.dtype), tree)

    rows, number = programs.rows_beside(tokens), array(dtype=np.int32)
    shapes = (rows + 1,), (rows,), (rows, sizes.table_pages), (rows,)
    batch = RaggedBatch(*(array(*shape, dtype=np.int32) for shape in shapes))
    x = array(tokens, config.width)
    block, streamed = model.block, 0
    if layer < sizes.host_layers:
        hosted = {name: info for name, info in description.tensors.items() if layer_of(name) == layer}
        block = placed(abstract_model(config, hosted, model.backend).block)
        streamed = tree_bytes(block)
    mixer, ffn, *_ = placed(list(block.bind(layer, number).values()))
    attention, stage = mixer.part, offload_forward.run_stage.trace
    angles, options = (array(tokens, attention.head_dim // 2),) * 2, (attention.attending, model.backend)
    q, k = (array(tokens, heads, attention.head_dim) for heads in (attention.heads, attention.kv_heads))
    held, partial = tree_bytes((x, q, k, k)) + streamed, (q, array(tokens, attention.heads))
    yield "project", stage(type(attention).project, attention, mixer.weights, x), streamed
    pool = state.pools[list(config.pools).index(attention.geometry)]
    attend = offload_forward.attend.trace(q, (k, k), attention.rope and angles, pool, batch, number, *options)
    yield "attend", attend, tree_bytes(x) + streamed
    output = stage(type(attention).add_output, attention, mixer.weights, x, q, *[q] * attention.gated)
    yield "output", output, held - tree_bytes(x)
    first_stage = type(ffn.part).route if isinstance(ffn.part, Experts) else type(ffn.part).add_output
    held_then = tree_bytes(x) + streamed + tree_bytes(mixer.weights.roles) * bool(streamed)
    yield "feed_forward", stage(first_stage, ffn.part, ffn.weights, x), held_then
    if sizes.host_pages and attention.geometry not in freed_pools(config):
        pages = placed(abstract_pool(attention.geometry, 1, sizes.format, min(STREAM_PAGES, sizes.host_pages), 1))
        older = offload_forward.attend_to_older.trace(q, pages, batch, number, *options)
        yield "attend_to_older", older, held + tree_bytes(pages) + streamed
        yield "merge", offload_forward.merge.trace(partial, partial), held + 2 * tree_bytes(pages) + streamed
