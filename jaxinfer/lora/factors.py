"""An adapter's arrays, and what is known of the model that they were made for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.backends.widening import is_decodable, to_float32
from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.stored import Located
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.versions import check_jax_and_flax

check_jax_and_flax()
from flax import struct  # noqa: E402

MAX_RANK = 1024
PLAIN_LAYERS = "model.layers"


class Factors(struct.PyTreeNode):
    """One module's two matrices in some layers. They add `alpha / rank * b @ a @ x` to its output."""

    a: Any  # float32 [layers, rank, inputs]
    b: Any  # float32 [layers, outputs, rank]
    module: str = struct.field(pytree_node=False)  # its name within a layer
    layers: tuple[int, ...] = struct.field(pytree_node=False)
    alpha: float = struct.field(pytree_node=False)

    @property
    def rank(self) -> int:
        return self.a.shape[1]


@dataclass(frozen=True)
class Base:
    """The model, as far as an adapter's files describe it."""

    architecture: str | None = None
    is_gguf: bool = False  # modules have GGUF's names and order of rows, and not Hugging Face's
    has_no_more_layers: bool = False  # each module is adapted in every layer that has it
    # These two are only for saving. They compare all the same, or `jax.jit` would return another adapter's.
    name: str | None = None
    layers_path: str = PLAIN_LAYERS


class Pair(NamedTuple):
    """One module's two matrices in one layer."""

    module: str
    layer: int
    a: np.ndarray
    b: np.ndarray
    alpha: float


def stacked(pairs: Iterable[Pair]) -> dict[str, Factors]:
    """By module. Where its layers differ in shape or alpha, each group's name ends in its first layer."""
    modules: defaultdict[str, defaultdict[Any, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for pair in sorted(pairs, key=lambda pair: pair[:2]):
        modules[pair.module][pair.a.shape, pair.b.shape, pair.alpha].append(pair)
    factors = {}
    for module, groups in modules.items():
        for group in groups.values():
            _, layers, a, b, alphas = zip(*group, strict=True)
            name = module if len(groups) == 1 else f"{module}@{layers[0]}"
            factors[name] = Factors(np.stack(a), np.stack(b), module, layers, alphas[0])
    return factors


def unstacked(factors: Mapping[str, Factors]) -> Iterator[Pair]:
    for group in factors.values():
        a, b = np.asarray(group.a, np.float32), np.asarray(group.b, np.float32)
        yield from (Pair(group.module, *each, group.alpha) for each in zip(group.layers, a, b, strict=True))


def read_pair(path: Path, name: str, tensors: Mapping[str, StoredTensor]) -> tuple[np.ndarray, np.ndarray]:
    """Float32 a and b, from a module's tensors under the keys "a" and "b"."""
    if len(tensors) < 2:
        raise ModelError(f"{path} is damaged: it has only one of the two matrices for {name:.200}")
    a, b = tensors["a"], tensors["b"]
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise not_implemented(path, name)
    if a.shape[0] != b.shape[1] or not a.nbytes or not b.nbytes:
        raise ModelError(f"{path} is damaged: the matrices for {name:.200} have the shapes {a.shape} and {b.shape}")
    if a.shape[0] > MAX_RANK:
        raise UnsupportedError(f"{path} has the rank {a.shape[0]:,} for {name:.200}; the limit is {MAX_RANK:,}")

    def values(tensor: StoredTensor) -> np.ndarray:
        if tensor.type.ggml_type < 0 or not is_decodable(tensor.type):
            raise UnsupportedError(f"{path} holds {name:.200} as {tensor.type.name}; save it as F32 or F16")
        (rows,) = Located(path, tensor).read_rows(tensor.shape[0])
        with np.errstate(all="ignore"):
            matrix = to_float32(rows, tensor.type)
        if not np.isfinite(matrix).all():
            raise ModelError(f"{path} has NaN or infinity in {name:.200}; its training probably diverged")
        return matrix

    return values(a), values(b)


def not_implemented(where: object, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} changes {name:.200}, which jaxinfer does not implement: an adapter may have LoRA on the matrices "
        "inside the layers, except for routed experts, and nothing else. Merge it into its model instead"
    )
