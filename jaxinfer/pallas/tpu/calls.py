"""The few calls that are particular to Pallas's TPU lowering, and their stand-ins for its interpreter.

The kernels keep to what every TPU from v4 on has. Arithmetic is on 32-bit values, and only a product's operands are
bf16. No value is ever f16, which a TPU cannot load. The pipeline moves all blocks, since a kernel's own copies may not
have a last axis of 64, as cache pages do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.quant.tpu_layout import SUBLANES

Ref = Any  # a kernel's handle on a block in vector memory, or on a table in scalar memory

OPERAND_ROWS = 2 * SUBLANES  # a register of bf16
# A kernel gets 16 MiB of vector memory on the smallest chips. The rest is left for the values that it spills.
VMEM_BUDGET = 10 << 20
SMEM_BUDGET = 896 << 10  # of 1 MiB


@dataclass(frozen=True)
class Tuning:
    """No field changes a result."""

    cores: int = 1  # that share a kernel's grid: two on a v4 or v5p
    interpret: bool = False
    device: str | None = None  # the TPU that is present; None when interpreting, or lowering for an absent one


class Block(NamedTuple):
    """The part of an array that one point of the grid works on."""

    array: Any  # or the shape and type of a result
    shape: tuple[int, ...]
    place: Callable[..., tuple[Any, ...]]  # from the tables and the point, in units of `shape`


def launch(
    name: str,
    kernel: Callable[..., None],
    grid: tuple[Any, ...],
    tables: Any,
    inputs: Any,
    outputs: Any,
    tuning: Tuning,
    *,
    scratch: Any = (),
    in_place: bool = False,
) -> Any:
    """Runs `kernel(point, tables, inputs, outputs, scratch)` at each point of the grid, with refs in the pytrees.

    `tables` holds int32 vectors, `inputs` and `outputs` hold `Block`s, and `scratch` holds shapes. Cores share the
    grid's first axis; the others run in order, and their sizes may be traced. With `in_place`, the outputs take over
    the memory of the last inputs.
    """
    leaves, tree = jax.tree.flatten((tables, inputs, outputs, scratch), is_leaf=lambda leaf: isinstance(leaf, Block))
    vectors, table_tree = jax.tree.flatten(tables)
    results, result_tree = jax.tree.flatten(outputs, is_leaf=lambda leaf: isinstance(leaf, Block))
    blocks = [leaf for leaf in leaves if isinstance(leaf, Block)]
    operands = blocks[: -len(results)]

    def spec(block: Block) -> pl.BlockSpec:
        return pl.BlockSpec(
            block.shape, lambda *at: block.place(jax.tree.unflatten(table_tree, at[len(grid) :]), *at[: len(grid)])
        )

    def body(*refs: Ref) -> None:
        kernel(tuple(map(pl.program_id, range(len(grid)))), *jax.tree.unflatten(tree, refs))

    semantics: list[Any] = ["parallel" if tuning.cores > 1 else "arbitrary"] + ["arbitrary"] * (len(grid) - 1)
    first_alias = len(vectors) + len(operands) - len(results)
    call = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(result.array.shape, result.array.dtype) for result in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(vectors),
            grid=grid,
            in_specs=list(map(spec, operands)),
            out_specs=list(map(spec, results)),
            scratch_shapes=[pltpu.VMEM(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(scratch)],
        ),
        input_output_aliases={first_alias + i: i for i in range(len(results)) if in_place},
        interpret=tuning.interpret,  # `pltpu.force_tpu_interpret_mode` makes it the slow, strict interpreter
        name=name,
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )
    with jax.enable_x64(False):
        return jax.tree.unflatten(result_tree, call(*vectors, *(operand.array for operand in operands)))


def load_bits(ref: Ref, dtype: jax.typing.DTypeLike, tuning: Tuning) -> jax.Array:
    """An f16 block as int16, or as int32 with two rows in each word. The strict interpreter cannot recast refs."""
    return pltpu.bitcast(ref[...], dtype) if tuning.interpret else ref.bitcast(dtype)[...]


def copy_bits(source: Ref, target: Ref, tuning: Tuning) -> None:
    if not tuning.interpret:
        source, target = source.bitcast(jnp.int32), target.bitcast(jnp.int32)
    target[...] = source[...]


def _by_register(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Eight rows of x [..., R, n] at a time, as on a TPU. The order of a CPU's sums would depend on R."""
    groups = jnp.moveaxis(lax.optimization_barrier(x).reshape(*x.shape[:-2], -1, SUBLANES, x.shape[-1]), -3, 0)
    results = lax.optimization_barrier(lax.map(function, groups))
    return jnp.moveaxis(results, 0, -3).reshape(*x.shape[:-1], -1)


def dot(a: jax.Array, b: jax.Array, tuning: Tuning) -> jax.Array:
    """a [M, K] times b [K, N], or a stack of each, summed in float32. Float32 operands keep all their bits."""
    stack = tuple(range(a.ndim - 2))
    axes = ((a.ndim - 1,), (b.ndim - 2,)), (stack, stack)
    if not tuning.interpret:
        return lax.dot_general(a, b, axes, "highest" if a.dtype == jnp.float32 else "default", jnp.float32)
    a, b = (x.astype(jnp.float32) for x in lax.optimization_barrier((a, b)))
    return _by_register(lambda rows: lax.dot_general(rows, b, axes, "highest"), a)


def row_sums(x: jax.Array, tuning: Tuning) -> jax.Array:
    """[..., R, n] to [..., R, 1]."""

    def sums(rows: jax.Array) -> jax.Array:
        return rows.sum(-1, keepdims=True)

    return _by_register(sums, x) if tuning.interpret else sums(x)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
