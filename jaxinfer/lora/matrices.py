"""The matrices of a model that an adapter can change, under each format's names and in its order of rows."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError
from jaxinfer.loaders.gguf import deinterleave_heads
from jaxinfer.lora.factors import Base, Factors, not_implemented
from jaxinfer.models.parts.experts import EXPERT_ROLES
from jaxinfer.models.registry import family_of_architecture
from jaxinfer.models.rope_scaling import Rope
from jaxinfer.models.spec import ModelSpec, role_of

OTHER_MODEL = "it was made for another model"


class Matrix(NamedTuple):
    layer: int
    role: str
    shape: tuple[int, ...]  # outputs and inputs
    hf_module: str  # within the layer
    gguf_module: str
    interleaved_head: int | None  # the head size, if a GGUF reorders its rows within each head


class Order(NamedTuple):
    """For each of a model's outputs and inputs, its place in a file. None: they are the same."""

    outputs: np.ndarray | None = None
    inputs: np.ndarray | None = None

    def to_model(self, a: Any, b: Any) -> tuple[Any, Any]:
        return a if self.inputs is None else a[..., self.inputs], b if self.outputs is None else b[..., self.outputs, :]

    def to_file(self, a: Any, b: Any) -> tuple[Any, Any]:
        return Order(*(None if places is None else np.argsort(places) for places in self)).to_model(a, b)


@lru_cache(8)
def _spec(config: ModelConfig) -> ModelSpec:
    return ModelSpec(family_of_architecture(config.architecture, "the model"), config, Rope(1.0), tied=True)


@lru_cache(8)
def matrices_of(config: ModelConfig) -> tuple[Matrix, ...]:
    spec, found = _spec(config), []
    for name, tensor in spec.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2 and role_of(name) not in EXPERT_ROLES:
            hf_module = tensor.hf_name.split(".", 3)[3].removesuffix(".weight")
            gguf_module = spec.gguf_name(name).split(".", 2)[2].removesuffix(".weight")
            layer = int(name.split(".")[1])
            found.append(
                Matrix(layer, role_of(name), tensor.shape, hf_module, gguf_module, spec.interleaved_head(name))
            )
    return tuple(found)


def order_of(config: ModelConfig, matrix: Matrix, is_gguf: bool) -> Order:
    if not is_gguf:
        return _rewritten_order(config, matrix.role, matrix.shape)
    head = matrix.interleaved_head
    return Order(deinterleave_heads(np.arange(matrix.shape[0]), head)) if head else Order()


@lru_cache(64)
def _rewritten_order(config: ModelConfig, role: str, shape: tuple[int, ...]) -> Order:
    """A family's rewrite of a matrix only moves rows or columns, so their numbers show where they go."""
    if (rewrite := _spec(config).family.rewrite(config, role)) is None:
        return Order()
    rows, columns = (np.broadcast_to(numbers, shape) for numbers in np.indices(shape, np.int32, sparse=True))
    return Order(rewrite(rows)[:, 0].copy(), rewrite(columns)[0].copy())


def matched(
    config: ModelConfig, factors: Mapping[str, Factors], base: Base, where: str
) -> Iterator[tuple[Factors, dict[int, Matrix]]]:
    """Each group of factors with the model's matrices, by index into the group. It refuses what does not fit."""
    if base.architecture not in (None, config.architecture):
        raise ModelError(
            f"{where} is for the architecture {base.architecture!r:.60}, and this model's is {config.architecture!r}; "
            f"{OTHER_MODEL}"
        )
    known = {(each.layer, each.gguf_module if base.is_gguf else each.hf_module): each for each in matrices_of(config)}
    for group in factors.values():
        own = {}
        for index, layer in enumerate(group.layers):
            name = f"{'blk' if base.is_gguf else 'model.layers'}.{layer}.{group.module}"
            if matrix := known.get((layer, group.module)):
                own[index] = matrix
                if (shape := (group.b.shape[1], group.a.shape[2])) != matrix.shape:
                    raise ModelError(
                        f"{where} adapts {name} as {shape}, and this model's matrix is {matrix.shape}; {OTHER_MODEL}"
                    )
            elif "experts" in group.module.split(".") or group.module.endswith("_exps"):
                raise not_implemented(where, name)
            elif not _spec(config).is_unused(f"{name}.weight"):
                raise ModelError(f"{where} adapts {name:.200}, which this model does not have; {OTHER_MODEL}")
        yield group, own
    modules = {group.module for group in factors.values()}
    deepest = max(max(group.layers) for group in factors.values())
    if base.has_no_more_layers and any(layer > deepest and module in modules for layer, module in known):
        raise ModelError(f"{where} ends at layer {deepest}, and this model has {config.layers} layers; {OTHER_MODEL}")
