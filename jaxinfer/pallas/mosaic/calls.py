"""The calls that are particular to Pallas's Mosaic GPU lowering.

Mosaic's own matrix product and asynchronous copies need sm_80, so these are the single instructions that sm_75 has too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jaxinfer.pallas.mosaic.warps import THREADS, Index, Ref, Warps
from jaxinfer.pallas.unpack import table_words

_MULTIPLY = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()  # older JAX
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


def _spread(shape: tuple[int, ...], dtype: Any) -> tuple[tuple[int, ...], int]:
    """The register axes of an array, and the entries in a register."""
    return (shape[:-2], 2) if dtype == jnp.float16 else (shape[:-1], 1)


def _layout(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=_spread(shape, dtype)[1])


def _registers(array: Any, like: jax.Array) -> np.ndarray:
    """A thread's share of an array, as a NumPy array of 32-bit or boolean MLIR scalars."""
    axes, entries = _spread(like.shape, like.dtype)
    first = mgpu.c(0, ir.IntegerType.get_signless(32))
    values = np.empty(array.registers.size, object)
    for i, vector in enumerate(array.registers.flat):
        values[i] = llvm.extractelement(vector, first) if entries == 1 else llvm.bitcast(first.type, vector)
    return values.reshape(axes)


def _inline(build: Callable[..., Any], *arrays: Any, ref: Ref = None, shape: Any = None, dtype: Any = jnp.int32) -> Any:
    """Emits `build(memref if any, *registers)`, which returns the registers of a result, or else writes to `ref`."""
    layouts = [_layout(x.shape, x.dtype) for x in arrays]
    result = shape and plgpu.ShapeDtypeStruct(shape, dtype, _layout(shape, dtype))
    refs = [] if ref is None else [ref]
    access = _READ_ONLY if result else plgpu.RefType()

    @plgpu.inline_mgpu(arg_types=[access] * len(refs) + layouts, return_type=result)
    def call(_: Any, *given: Any) -> Any:
        built = build(*given[: len(refs)], *map(_registers, given[len(refs) :], arrays))
        if result is None:
            return None
        vector = ir.VectorType.get((_spread(shape, dtype)[1],), mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.fromiter((llvm.bitcast(vector, value) for value in built), object)
        signed = mgpu.utils.is_signed(dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=result.layout.to_mgpu(), _is_signed=signed)

    return call(*refs, *map(plgpu.layout_cast, arrays, layouts))


def _ptx(text: str, results: str, *operands: Any) -> list[Any]:
    """`results` has a letter for each: r for int32 and f for float32."""
    types = [ir.F32Type.get() if letter == "f" else ir.IntegerType.get_signless(32) for letter in results]
    constraints = ",".join([*(f"={letter}" for letter in results), *(_CONSTRAINTS[str(x.type)] for x in operands)])
    type = types[0] if len(types) == 1 else llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
    # An instruction that a whole warp executes must stay where it is.
    value = llvm.inline_asm(type, operands, text, constraints, has_side_effects=not types or ".sync" in text)
    return [value] if len(types) == 1 else [llvm.extractvalue(type, value, [i]) for i, type in enumerate(types)]


def _address(memref: Any, ref: Ref, index: list[np.ndarray]) -> Any:
    """In 64 bits, since a pool may be larger than 4 GiB. The last of `index` counts 32-bit pieces."""
    long = ir.IntegerType.get_signless(64)
    strides = [math.prod(ref.shape[axis + 1 :]) * ref.dtype.itemsize for axis in range(len(index) - 1)]
    address = llvm.ptrtoint(long, mgpu.utils.memref_ptr(memref))
    for at, stride in zip(index, [*strides, 4], strict=True):
        address = arith.addi(address, arith.muli(arith.extsi(long, at.item()), mgpu.c(stride, long)))
    return address


def _everywhere(x: Any, steps: Any = 0) -> jax.Array:
    return jnp.broadcast_to(x, (*np.shape(steps), THREADS))


class _Warps(Warps):
    def constants(self, values: np.ndarray) -> jax.Array:
        dtype = np.dtype(np.float32 if values.dtype.kind == "f" else np.int32)

        def build() -> list[Any]:
            return [mgpu.c(value, mgpu.utils.dtype_to_ir_type(dtype)) for value in values.ravel().tolist()]

        return _inline(build, shape=(*values.shape, THREADS), dtype=dtype)

    def take(self, arrays: tuple[jax.Array, ...], index: np.ndarray) -> jax.Array:
        def build(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate([part.ravel() for part in parts])[index.ravel()]

        return _inline(build, *arrays, shape=(*index.shape, THREADS), dtype=arrays[0].dtype)

    def as_halves(self, words: jax.Array) -> jax.Array:
        return _inline(np.ravel, words, shape=(*words.shape, 2), dtype=jnp.float16)

    def as_words(self, halves: jax.Array) -> jax.Array:
        return _inline(np.ravel, halves, shape=halves.shape[:-1])

    def load(self, ref: Ref, index: Index, offset: Any, steps: Any, length: int, mask: Any = None) -> jax.Array:
        run = min(length, 4)
        targets = ", ".join(f"${i}" for i in range(run))
        instruction = f"ld.global.nc.b32 {targets}" if run == 1 else f"ld.global.nc.v{run}.b32 {{{targets}}}"
        if mask is not None:
            instruction = "".join(f"mov.b32 ${i}, 0; " for i in range(run)) + f"@${run + 1} {instruction}"

        def build(memref: Any, masks: np.ndarray, *at: np.ndarray) -> list[Any]:
            address, pieces = _address(memref, ref, list(at)), []
            for step, wanted in zip(np.ravel(steps), masks.flat, strict=True):
                operands = (address,) if mask is None else (address, wanted)
                for start in range(step, step + length, run):
                    pieces += _ptx(f"{instruction}, [${run}+{4 * start}];", "r" * run, *operands)
            return pieces

        arguments = _everywhere(True if mask is None else mask, steps), *map(_everywhere, (*index, offset))
        dtype = jnp.float32 if ref.dtype == jnp.float32 else jnp.int32
        return _inline(build, *arguments, ref=ref, shape=(*np.shape(steps), length, THREADS), dtype=dtype)

    def store(self, ref: Ref, index: Index, offset: Any, steps: Any, values: jax.Array, mask: Any = True) -> None:
        def build(memref: Any, pieces: np.ndarray, masks: np.ndarray, *at: np.ndarray) -> None:
            address = _address(memref, ref, list(at))
            for step, piece, wanted in zip(np.ravel(steps), pieces.flat, masks.flat, strict=True):
                _ptx(f"@$2 st.global.b32 [$0+{4 * step}], $1;", "", address, piece, wanted)

        _inline(build, values, _everywhere(mask, steps), *map(_everywhere, (*index, offset)), ref=ref)

    def look_up(self, table: Ref, indices: jax.Array) -> jax.Array:
        def build(memref: Any, registers: np.ndarray) -> list[Any]:
            addresses = (_address(memref, table, [np.array(index, object)]) for index in registers.flat)
            return [_ptx("ld.global.nc.b32 $0, [$1];", "r", address)[0] for address in addresses]

        return _inline(build, indices, ref=table, shape=indices.shape)

    def _each(self, text: str, x: jax.Array) -> jax.Array:
        def build(registers: np.ndarray) -> list[Any]:
            return [_ptx(text, _CONSTRAINTS[str(register.type)], register)[0] for register in registers.flat]

        return _inline(build, x, shape=x.shape, dtype=x.dtype)

    def pick_bytes(self, table: Sequence[int], choices: jax.Array) -> jax.Array:
        first, second = table_words(table)
        return self._each(f"prmt.b32 $0, {first}, {second}, $1;", choices)

    def exchange(self, x: jax.Array, distance: int) -> jax.Array:
        return self._each(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", x)

    def transpose(self, words: jax.Array) -> jax.Array:
        return self._each("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", words)

    def multiply(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        def build(sums: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[Any]:
            tiles = [[list(tile) for tile in column.reshape(-1, 4)] for column in sums]
            for k, n, m in np.ndindex(a.shape[1], len(b), len(a) // 2):
                tiles[n][m] = _ptx(_MULTIPLY, "ffff", a[2 * m, k], a[2 * m + 1, k], b[n, k], *tiles[n][m])
            return [value for column in tiles for tile in column for value in tile]

        return _inline(build, sums, a, b, shape=sums.shape, dtype=jnp.float32)


def launch(name: str, kernel: Callable[..., None], grid: tuple[int, ...], inputs: Any, outputs: Any) -> Any:
    """Runs `kernel(warps, program ids, inputs, outputs)`, where the pytrees hold refs, for each point of the grid.

    `outputs` holds shapes of 32-bit arrays. Programs run in any order and at the same time.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    axes, reads = tuple("xyz"[: len(grid)]), len(input_leaves)

    def body(*refs: Ref) -> None:
        thread = _inline(lambda: [mgpu.utils.thread_idx()], shape=(THREADS,))
        trees = jax.tree.unflatten(input_tree, refs[:reads]), jax.tree.unflatten(output_tree, refs[reads:])
        kernel(_Warps(thread), tuple(map(lax.axis_index, axes)), *trees)

    settings = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
    # The last axis of Mosaic's grid varies fastest.
    mesh: dict[str, Any] = {"grid": grid[::-1], "grid_names": axes[::-1], "kernel_name": name}
    with jax.enable_x64(False):
        call = plgpu.kernel(body, out_type=output_leaves, compiler_params=settings, **mesh)
        return jax.tree.unflatten(output_tree, call(*input_leaves))
