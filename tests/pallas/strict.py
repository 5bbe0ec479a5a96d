"""Runs the very jaxprs that Triton gets, in NumPy, and refuses what Pallas's interpreter lets pass.

That interpreter clamps indices, runs programs one after the other, and may keep more precision than f16 has. Here an
access outside an array is an error, and so is an element that one program writes and another reads or writes, or one
that is read from an earlier kernel's output without having been written.
"""

import functools
import itertools
import operator

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Literal

NOBODY, MANY = -1, -2


class Fault(AssertionError):
    pass


class Memory:
    """An array, and which program wrote and read each element."""

    def __init__(self, values, defined):
        self.values, self.defined = values, defined
        self.writer, self.reader = np.full((2, *values.shape), NOBODY, np.int32)

    def _elements(self, indexers, mask):
        (indexer,) = indexers
        parts = indexer.indices
        if any(isinstance(part, pl.Slice) for part in parts):
            assert all(isinstance(part, pl.Slice) or np.ndim(part) == 0 for part in parts)
            runs = iter(np.ix_(*(part.start + np.arange(part.size) for part in parts if isinstance(part, pl.Slice))))
            parts = [next(runs) if isinstance(part, pl.Slice) else part for part in parts]
        *parts, mask = np.broadcast_arrays(*parts, True if mask is None else mask)
        index = tuple(part[mask] for part in parts)
        if any(((part < 0) | (part >= size)).any() for part, size in zip(index, self.values.shape, strict=True)):
            raise Fault(f"an access outside an array of shape {self.values.shape}")
        return index, mask

    def _refuse_others(self, programs, program):
        if ((programs != NOBODY) & (programs != program)).any():
            raise Fault(f"a race on an array of shape {self.values.shape}")

    def read(self, program, indexers, mask=None):
        index, mask = self._elements(indexers, mask)
        self._refuse_others(self.writer[index], program)
        if not self.defined[index].all():
            raise Fault(f"a read of what was never written, in an array of shape {self.values.shape}")
        self.reader[index] = np.where(np.isin(self.reader[index], (NOBODY, program)), program, MANY)
        result = np.zeros(mask.shape, self.values.dtype)
        result[mask] = self.values[index]
        return result

    def write(self, program, indexers, value, mask=None):
        index, mask = self._elements(indexers, mask)
        self._refuse_others(np.stack([self.writer[index], self.reader[index]]), program)
        if len(np.unique(np.ravel_multi_index(index, self.values.shape))) < mask.sum():
            raise Fault(f"two threads write one element of an array of shape {self.values.shape}")
        self.values[index], self.writer[index], self.defined[index] = (
            np.broadcast_to(value, mask.shape)[mask],
            program,
            1,
        )
        return value


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, np.shape(x), strict=True))
    return np.broadcast_to(np.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _divide(x, y):
    return np.trunc(x / y) if np.issubdtype(x.dtype, np.integer) else x / y


def _dot(a, b, dimension_numbers, **_):
    assert dimension_numbers == (((1,), (0,)), ((), ())) and a.shape[1] >= 16
    return a.astype(np.float64) @ b.astype(np.float64)


ELEMENTWISE = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "xor")
    },
    **{name: getattr(np, name) for name in ("abs", "ceil", "floor", "exp", "exp2", "log", "log2", "square")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": _divide,
    "rem": np.fmod,
    "max": np.fmax,  # as on a card, a number beats NaN
    "min": np.fmin,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda x, by: x.astype(np.uint32) >> by.astype(np.uint32),
    "population_count": np.bitwise_count,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": lambda x: x,
}
SHAPED = {
    "bitcast_convert_type": lambda x, new_dtype: np.array(x).view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "broadcast_to": np.broadcast_to,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "cumsum": lambda x, axis, **_: np.cumsum(x, axis),
    "dot_general": _dot,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: _broadcast(np.arange(shape[dimension]), shape, (dimension,)),
    "reduce_max": lambda x, axes, **_: np.fmax.reduce(x, axes),
    "reduce_min": lambda x, axes, **_: np.fmin.reduce(x, axes),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reshape": lambda x, new_sizes, **_: x.reshape(new_sizes),
    "split": lambda x, sizes, axis: np.split(x, len(sizes), axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def _loop(run, values, params, name):
    if name == "scan":  # only ever a `fori_loop`: every operand is a constant or is carried
        for _ in range(params["length"]):
            carried = run(params["jaxpr"], values)
            values = [*values[: len(values) - len(carried)], *carried]
        return carried
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carried = values[second:]
    while run(params["cond_jaxpr"], [*values[:first], *carried])[0]:
        carried = run(params["body_jaxpr"], [*values[first:second], *carried])
    return carried


def _apply(ids, program, name, values, params):
    run = functools.partial(_evaluate, ids, program)
    match name:
        case "program_id":
            return ids[params["axis"]]
        case "jit" | "pjit" | "closed_call" | "custom_jvp_call":
            return run(params.get("jaxpr") or params["call_jaxpr"], values)
        case "cond":
            return run(params["branches"][int(values[0])], values[1:])
        case "scan" | "while":
            return _loop(run, values, params, name)
        case "get":
            return values[0].read(program, params["tree"].unflatten(values[1:]))
        case "swap":
            return values[0].write(program, params["tree"].unflatten(values[2:]), values[1])
        case "masked_load":
            memory, indexers, mask, _ = params["args_tree"].unflatten(values)
            return memory.read(program, indexers, mask)
        case "masked_swap":
            memory, indexers, value, mask = params["args_tree"].unflatten(values)
            return memory.write(program, indexers, value, mask)
    return ELEMENTWISE[name](*values) if name in ELEMENTWISE else SHAPED[name](*values, **params)


def _evaluate(ids, program, jaxpr, arguments):
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def value(atom):
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else known[atom]

    for step in jaxpr.eqns:
        results = _apply(ids, program, step.primitive.name, [value(atom) for atom in step.invars], step.params)
        for variable, result in zip(
            step.outvars, results if step.primitive.multiple_results else [results], strict=True
        ):
            known[variable] = np.asarray(result).astype(variable.aval.dtype, copy=False)
            if known[variable].size & known[variable].size - 1:
                raise Fault(f"Triton has no tensors of shape {known[variable].shape}")
    return [value(atom) for atom in jaxpr.outvars]


def strict_pallas_call(real=pl.pallas_call):
    """A stand-in for `pallas_call` outside `jit`. What a kernel leaves unwritten is NaN."""
    written = {}  # id of an output: the output, which keeps that id taken, and which of it is defined

    def pallas_call(body, shapes, *, grid, input_output_aliases, **options):
        def call(*arrays):
            kernel = real(body, shapes, grid=grid, input_output_aliases=input_output_aliases, **options)
            jaxpr = jax.make_jaxpr(kernel)(*arrays).eqns[-1].params["jaxpr"]
            masks = [written.get(id(array), (array, np.ones(array.shape, bool)))[1] for array in arrays]
            inputs = [Memory(np.array(array), mask.copy()) for array, mask in zip(arrays, masks, strict=True)]
            aliases = {output: inputs[index] for index, output in input_output_aliases.items()}
            outputs = [
                aliases.get(i) or Memory(np.full(like.shape, np.nan, like.dtype), np.zeros(like.shape, bool))
                for i, like in enumerate(shapes)
            ]
            with np.errstate(all="ignore"):
                for program, ids in enumerate(itertools.product(*map(range, grid))):
                    _evaluate(ids, program, jaxpr, [*inputs, *outputs])
            written.update({id(output.values): (output.values, output.defined) for output in outputs})
            return [output.values for output in outputs]

        return call

    return pallas_call
