"""The product with a packed weight as a linear map that JAX can transpose, expanding a few rows at a time.

It is a primitive so that a gradient keeps nothing of it: no expanded weight, and no copy of a bank.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxinfer.backends.reference.matmul import in_own_bank
from jaxinfer.errors import UnsupportedError
from jaxinfer.quant.array import QuantArray, StackedWeight

EXPANDED_VALUES = 1 << 21  # of a weight at once, unless one tile has more
FROZEN = "a model's packed matrices have no gradient; train a `jaxinfer.LoRA` in their place"


def product(x: jax.Array, weight: StackedWeight, layer: jax.Array, block: Any = 0, rows: int = 0) -> jax.Array:
    """Float32 x [T, K] times one layer's matrix, transposed; or times one `block` of its `rows`, such as an expert."""
    planes, structure = jax.tree.flatten(weight.replace(bias=None))
    settings = {"structure": structure, "rows": rows or weight.rows, "transposed": False}
    return _product.bind(x, jnp.int32(layer), jnp.int32(block), *planes, **settings)


def _in_bank(
    rows: int, transposed: bool, bank: QuantArray, index_in_bank: jax.Array, x: jax.Array, block: jax.Array
) -> jax.Array:
    step = min(rows, max(1, EXPANDED_VALUES // (bank.columns * bank.tile_rows)) * bank.tile_rows)
    is_aligned = rows == bank.rows or rows % bank.tile_rows == 0

    def add_rows(first: Any, count: int, result: jax.Array) -> jax.Array:
        tile, offset = jnp.divmod(block * rows + first, bank.tile_rows)
        tiles = tile + jnp.arange(-(-count // bank.tile_rows) + (not is_aligned), dtype=jnp.int32)
        values = bank.dequantize_tiles(index_in_bank, jnp.minimum(tiles, bank.tiles - 1))
        values = values[:count] if is_aligned else lax.dynamic_slice_in_dim(values, offset, count)
        if transposed:
            return result + lax.dynamic_slice_in_dim(x, first, count, 1) @ values
        return lax.dynamic_update_slice_in_dim(result, x @ values.T, first, 1)

    result = jnp.zeros((len(x), bank.columns if transposed else rows), jnp.float32)
    result = lax.fori_loop(0, rows // step, lambda number, result: add_rows(number * step, step, result), result)
    return add_rows(rows - rows % step, rows % step, result) if rows % step else result


def _multiply(x: Any, layer: Any, block: Any, *planes: Any, structure: Any, rows: int, transposed: bool) -> jax.Array:
    with jax.enable_x64(False):
        return in_own_bank(partial(_in_bank, rows, transposed), jax.tree.unflatten(structure, planes), layer, x, block)


def _result(x: Any, layer: Any, block: Any, *planes: Any, structure: Any, rows: int, transposed: bool) -> Any:
    columns = jax.tree.unflatten(structure, planes).columns
    return x.update(shape=(x.shape[0], columns if transposed else rows), weak_type=False)


def _jvp(primals: Any, tangents: Any, **settings: Any) -> Any:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        raise UnsupportedError(FROZEN)
    return _product.bind(*primals, **settings), _product.bind(tangents[0], *primals[1:], **settings)


def _transpose(cotangent: Any, x: Any, *rest: Any, transposed: bool, **settings: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    return [_product.bind(cotangent, *rest, transposed=not transposed, **settings), *[None] * len(rest)]


def _batched(arguments: Any, axes: Any, **settings: Any) -> tuple[jax.Array, int]:
    mapped = {place: jnp.moveaxis(arguments[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}
    if list(mapped) == [0]:  # the items are further tokens, so the weight is expanded once
        x = mapped[0]
        return _product.bind(x.reshape(-1, x.shape[2]), *arguments[1:], **settings).reshape(*x.shape[:2], -1), 0
    return lax.map(lambda own: _product.bind(*(dict(enumerate(arguments)) | own).values(), **settings), mapped), 0


_product = Primitive("packed_product")
_product.def_impl(jax.jit(_multiply, static_argnames=("structure", "rows", "transposed")))
_product.def_abstract_eval(_result)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batched
