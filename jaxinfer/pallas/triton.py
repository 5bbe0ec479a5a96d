"""The few calls that are particular to Pallas's Triton lowering."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

Ref = Any  # a kernel's handle on a whole array in device memory


def launch(
    name: str,
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any,
    *,
    interpret: bool,
    warps: int = 4,
    stages: int = 1,
    in_place: bool = False,
) -> Any:
    """Runs `kernel(program ids, inputs, outputs)`, where the pytrees hold refs, once for each point of the grid.

    `outputs` holds shapes, or with `in_place` the arrays to update. Programs run in any order and at the same time.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    reads, writes = len(input_leaves), len(output_leaves)

    def body(*refs: Ref) -> None:
        program = tuple(pl.program_id(axis) for axis in range(len(grid)))
        kernel(program, jax.tree.unflatten(input_tree, refs[:reads]), jax.tree.unflatten(output_tree, refs[-writes:]))

    call = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in output_leaves],
        grid=grid,
        input_output_aliases={reads + i: i for i in range(writes)} if in_place else {},
        interpret=interpret,
        name=name,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=stages),
    )
    with jax.enable_x64(False):
        return jax.tree.unflatten(output_tree, call(*input_leaves, *(output_leaves if in_place else ())))


def load(ref: Ref, index: tuple[Any, ...], mask: jax.Array) -> jax.Array:
    """`ref[index]`, for integer scalars and arrays that broadcast. It reads only where `mask` is true, else 0."""
    view = ref.at[index]
    return pltriton.load(view, mask=jnp.broadcast_to(mask, view.shape), other=jnp.zeros((), ref.dtype))


def store(ref: Ref, index: tuple[Any, ...], value: jax.Array, mask: jax.Array) -> None:
    """Writes where `mask` is true. No index may be negative or occur twice, masked or not, or the interpreter errs."""
    pltriton.store(ref.at[index], value.astype(ref.dtype), mask=jnp.broadcast_to(mask, value.shape))


def dot(a: jax.Array, b: jax.Array, *, interpret: bool) -> jax.Array:
    """a [M, K] times b [K, N], summed in float32.

    A tensor core takes 8 columns of b at a time, whatever N is. The interpreter does the same, since the order of a
    CPU's sum would depend on N.
    """
    if not interpret:
        return jnp.dot(a, b, preferred_element_type=jnp.float32)
    a, b = (x.astype(jnp.float32) for x in lax.optimization_barrier((a, b)))
    parts = lax.map(lambda columns: jnp.dot(a, columns, precision="highest"), b.reshape(len(b), -1, 8).swapaxes(0, 1))
    return lax.optimization_barrier(parts).swapaxes(0, 1).reshape(len(a), -1)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Counts along one axis of `shape`, and has length 1 along the others."""
    return lax.broadcast_in_dim(
        lax.iota(jnp.int32, shape[axis]), [n if i == axis else 1 for i, n in enumerate(shape)], (axis,)
    )


def power_of_two(size: int) -> int:
    """Triton's tensors come only in such sizes."""
    return 1 << (size - 1).bit_length()
