"""The few calls that are particular to Pallas's Triton lowering."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxinfer.pallas.unpack import picked_bytes, table_words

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
) -> Any:
    """Runs `kernel(program ids, inputs, outputs)`, where the pytrees hold refs, once for each point of the grid.

    `outputs` holds the shapes of new arrays, and arrays to update in place. Programs run in any order and at once.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    reads, writes = len(input_leaves), len(output_leaves)
    updated = {place: leaf for place, leaf in enumerate(output_leaves) if not isinstance(leaf, jax.ShapeDtypeStruct)}

    def body(*refs: Ref) -> None:
        program = tuple(pl.program_id(axis) for axis in range(len(grid)))
        kernel(program, jax.tree.unflatten(input_tree, refs[:reads]), jax.tree.unflatten(output_tree, refs[-writes:]))

    call = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in output_leaves],
        grid=grid,
        input_output_aliases=dict(enumerate(updated, reads)),
        interpret=interpret,
        name=name,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=stages),
    )
    with jax.enable_x64(False):
        return jax.tree.unflatten(output_tree, call(*input_leaves, *updated.values()))


def load(ref: Ref, index: tuple[Any, ...], mask: jax.Array) -> jax.Array:
    """`ref[index]`, for integer scalars and arrays that broadcast. It reads only where `mask` is true, else 0."""
    view = ref.at[index]
    return pltriton.load(view, mask=jnp.broadcast_to(mask, view.shape), other=jnp.zeros((), ref.dtype))


def store(ref: Ref, index: tuple[Any, ...], value: jax.Array, mask: jax.Array) -> None:
    """Writes where `mask` is true. No index may be negative or occur twice, masked or not, or the interpreter errs."""
    pltriton.store(ref.at[index], value.astype(ref.dtype), mask=jnp.broadcast_to(mask, value.shape))


def barrier(*, interpret: bool) -> None:
    """Waits for the loads and stores of all of this program's threads."""
    if not interpret:
        pltriton.debug_barrier()


def is_last_to_arrive(counters: Ref, index: jax.Array, programs: int, *, interpret: bool) -> jax.Array:
    """True in the last of the `programs` that share a counter, from 0 on. That one may `reload` their stores."""
    barrier(interpret=interpret)  # one thread counts, so every thread's stores must come first
    return pltriton.atomic_add(counters, (index,), jnp.int32(1)) == programs - 1


def reload(ref: Ref, index: tuple[Any, ...], mask: jax.Array) -> jax.Array:
    """`load`, past this core's own cache, of what another program of the same launch has written."""
    view = ref.at[index]
    mask, zero = jnp.broadcast_to(mask, view.shape), jnp.zeros((), ref.dtype)
    return pltriton.load(view, mask=mask, other=zero, volatile=True)


def dot(a: jax.Array, b: jax.Array, *, interpret: bool, half_sums: bool = False) -> jax.Array:
    """a [M, K] times b [K, N], as float32. With `half_sums` the running sum is f16, rounded after every 16 products.

    A tensor core takes 8 columns of b at a time, whatever N is. The interpreter does the same, since the order of a
    CPU's sum would depend on N.
    """
    if not interpret and a.dtype == jnp.float32:  # one TF32 product would keep only 11 bits of each operand
        return jnp.dot(a, b, precision=lax.DotAlgorithmPreset.TF32_TF32_F32_X3)
    if not interpret:
        return jnp.dot(a, b, preferred_element_type=jnp.float16 if half_sums else jnp.float32).astype(jnp.float32)
    a, b = (x.astype(jnp.float32) for x in lax.optimization_barrier((a, b)))

    def eight_columns(columns: jax.Array) -> jax.Array:
        if not half_sums:
            return jnp.dot(a, columns, precision="highest")
        terms = jnp.einsum("mik,ikn->imn", a.reshape(len(a), -1, 16), columns.reshape(-1, 16, 8), precision="highest")
        return reduce(lambda total, term: _rounded_to_f16(total + term), terms, jnp.zeros_like(terms[0]))

    parts = lax.map(eight_columns, b.reshape(len(b), -1, 8).swapaxes(0, 1))
    return lax.optimization_barrier(parts).swapaxes(0, 1).reshape(len(a), -1)


def _rounded_to_f16(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x.astype(jnp.float16)).astype(jnp.float32)


def _instruction(text: str, constraints: str, *operands: jax.Array, pack: int = 1) -> jax.Array:
    operands = tuple(jnp.broadcast_arrays(*operands))
    like = [jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)]
    return pltriton.elementwise_inline_asm(
        text, args=operands, constraints=constraints, pack=pack, result_shape_dtypes=like
    )[0]


def mask_and_merge(words: jax.Array, mask: int, others: jax.Array | int, *, interpret: bool) -> jax.Array:
    """`words & mask | others` in one instruction; the compiler makes two of it."""
    if interpret:
        return words & mask | others
    if isinstance(others, int):
        return _instruction(f"lop3.b32 $0, $1, {mask}, {others}, 0xea;", "=r,r", words)
    return _instruction(f"lop3.b32 $0, $1, {mask}, $2, 0xea;", "=r,r,r", words, others)


def subtract_from_halves(words: jax.Array, number: float, *, interpret: bool) -> jax.Array:
    """Subtracts from both f16 numbers in each int32."""
    if interpret:
        return lax.bitcast_convert_type(lax.bitcast_convert_type(words, jnp.float16) - np.float16(number), jnp.int32)
    both = int(np.float16(number).view(np.uint16)) * 0x10001
    return _instruction(f"{{ .reg .b32 c; mov.b32 c, {both}; sub.f16x2 $0, $1, c; }}", "=r,r", words)


def pick_bytes(table: Sequence[int], choices: jax.Array, *, interpret: bool) -> jax.Array:
    if interpret:
        return picked_bytes(table, choices)
    first, second = table_words(table)
    return _instruction(f"prmt.b32 $0, {first}, {second}, $1;", "=r,r", choices)


def multiply_add(a: jax.Array, b: jax.Array, c: jax.Array | None, *, interpret: bool) -> jax.Array:
    """`a * b + c` in f16, rounded once and two at a time. Triton's own arithmetic takes one number at a time."""
    if interpret:
        a, b, c = lax.optimization_barrier((a, b, c))
        product = a.astype(jnp.float32) * b.astype(jnp.float32)
        return (product if c is None else product + c.astype(jnp.float32)).astype(jnp.float16)
    if c is None:
        return _instruction("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", a, b, pack=2)
    return _instruction("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", a, b, c, pack=2)


def add_scaled(total: jax.Array, x: jax.Array, power_of_two: jax.Array, *, interpret: bool) -> jax.Array:
    """`total + x * power_of_two` in float32, as one instruction. The product is exact, so fusing changes no bit."""
    if interpret:
        return total + x * power_of_two
    return _instruction("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", x, power_of_two, total)


def rounded_product(a: jax.Array, b: jax.Array, *, interpret: bool) -> jax.Array:
    """A float32 product that no compiler fuses into the following sum, as it would in some kernels and not others."""
    if interpret:
        return jnp.where(jnp.isnan(a * b), jnp.nan, a * b)
    return _instruction("mul.rn.f32 $0, $1, $2;", "=f,f,f", a, b)


def add_product(total: jax.Array, a: jax.Array, b: jax.Array, *, interpret: bool) -> jax.Array:
    """`total + a * b` in float32, which a card always rounds once and the interpreter always twice."""
    if interpret:
        return total + rounded_product(a, b, interpret=True)
    return _instruction("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", a, b, total)


def ordered_sum(x: jax.Array, axis: int, *, interpret: bool) -> jax.Array:
    """Keeps the axis. The interpreter adds by halves, since XLA's order would depend on the program around it."""
    if not interpret:
        return x.sum(axis, keepdims=True)
    while x.shape[axis] > 1:
        x = jnp.add(*jnp.split(x, 2, axis))
    return x


def for_each(first: jax.Array, end: jax.Array, stride: int, body: Callable[[jax.Array], None]) -> None:
    """A loop that Triton does not prefetch for, which would cost shared memory."""

    def turn(index: jax.Array) -> jax.Array:
        body(index)
        return index + stride

    lax.while_loop(lambda index: index < end, turn, first)


def add_up(shape: tuple[int, int], stride: int, end: int, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The float32 sum of `term(0)`, `term(stride)` and so on, in a loop like `for_each`."""
    start = jnp.int32(0), jnp.zeros(shape, jnp.float32)
    return lax.while_loop(lambda x: x[0] < end, lambda x: (x[0] + stride, x[1] + term(x[0])), start)[1]


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Counts along one axis of `shape`, and has length 1 along the others."""
    return lax.broadcast_in_dim(
        lax.iota(jnp.int32, shape[axis]), [n if i == axis else 1 for i, n in enumerate(shape)], (axis,)
    )


def power_of_two(size: int) -> int:
    """Triton's tensors come only in such sizes."""
    return 1 << (size - 1).bit_length()
