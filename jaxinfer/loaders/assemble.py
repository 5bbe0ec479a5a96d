"""From a checkpoint to a model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.backends.storage import default_device, fill_bank
from jaxinfer.backends.widening import widen
from jaxinfer.config import ModelConfig
from jaxinfer.errors import whole_number
from jaxinfer.layer_spec import Part
from jaxinfer.loaders.checkpoint import Checkpoint, TensorInfo
from jaxinfer.loaders.held import held_tensors, warn_of_widening
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.models.block import Block, Place
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.spec import MAX_LOOPS
from jaxinfer.process import refuse_if_forked
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight, abstract_array


def _build(
    config: ModelConfig,
    tensors: Mapping[str, TensorInfo],
    backend: Backend,
    shares: int,
    bank: Callable[[QuantArray, Sequence[str]], QuantArray],
    vectors: Callable[[Sequence[str]], Any],
) -> Decoder:
    """`bank` fills an abstract bank with the named matrices, and `vectors` stacks the named vectors.

    The model holds the parts whose tensors are among `tensors`.
    """
    tensors = held_tensors(tensors, backend)

    def role(stems: list[str]) -> Any:
        names = [f"{stem}.weight" for stem in stems]
        shape = tensors[names[0]].shape
        if len(shape) == 1:
            return Norm(vectors(names), config.norm_eps) if stems[0].endswith("_norm") else vectors(names)
        banks, indices = [], []
        for format in dict.fromkeys(tensors[name].format for name in names):
            members = [name for name in names if tensors[name].format == format]
            banks.append(bank(abstract_array(format, backend.kernels.layout, len(members), *shape), members))
            indices.append(tuple(members.index(name) if name in members else -1 for name in names))
        biases = [f"{stem}.bias" for stem in stems]
        return StackedWeight(tuple(banks), tuple(indices), vectors(biases) if biases[0] in tensors else None)

    # Parts that declare the same tensors share a stack, whatever their other settings.
    layers_of: dict[tuple[Any, ...], list[int]] = {}

    def place(layer: int, part: Part) -> Place | None:
        declared = part.tensors(config.width)
        if not any(f"blk.{layer}.{name}" in tensors for name in declared):
            return None
        kind = tuple(declared.items())
        layers_of.setdefault(kind, []).append(layer)
        return list(layers_of).index(kind), len(layers_of[kind]) - 1

    places = tuple(tuple(place(layer, part) for part in spec) for layer, spec in enumerate(config.layer_specs))
    stacks = tuple(
        {name: role([f"blk.{layer}.{name}" for layer in layers]) for name in _stems(dict(kind))}
        for kind, layers in layers_of.items()
    )
    outer = {stem: role([stem]) for stem in _stems(tensors) if not stem.startswith("blk.")}
    return Decoder(block=Block(stacks, places, config, backend, shares), **outer)


def _stems(names: Collection[str]) -> list[str]:
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def abstract_model(
    config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend, shares: int = 1
) -> Decoder:
    """The model with shapes for leaves, to plan memory and to compile before any weight is read."""

    def vectors(names: Sequence[str]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(names), *tensors[names[0]].shape), np.float32)

    return _build(config, tensors, backend, shares, lambda bank, _: bank, vectors)


def assemble(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    num_loops: int | None = None,
    progress: bool | None = None,
    device: jax.Device | None = None,
    shares: int = 1,
    only: Collection[str] | None = None,
) -> Decoder:
    """Reads every tensor straight into its place, one bank at a time. `progress=None` shows a bar on a terminal.

    With `shares` above 1, the checkpoint is one of that many `Share`s. `only` names the tensors to load, if not all.
    """
    config = checkpoint.config
    tensors = {name: info for name, info in checkpoint.tensors.items() if only is None or name in only}
    if num_loops is not None:
        config = replace(config, num_loops=whole_number("num_loops", num_loops, 1, MAX_LOOPS))
    target = device or default_device(backend)
    total = sum(info.nbytes for info in tensors.values())
    hidden = None if progress is None else not progress
    with tqdm(total=total, desc="Loading", unit="B", unit_scale=True, leave=False, disable=hidden) as bar:

        def chunks(name: str) -> Iterator[np.ndarray]:
            for chunk in checkpoint.read(name):
                yield chunk
                bar.update(chunk.nbytes)

        def held_chunks(name: str) -> Iterator[np.ndarray]:
            return (widen(chunk, tensors[name].format, backend.kernels.formats) for chunk in chunks(name))

        def bank(shapes: QuantArray, names: Sequence[str]) -> QuantArray:
            return fill_bank(shapes, map(held_chunks, names), backend, target)

        def vectors(names: Sequence[str]) -> jax.Array:
            rows = [chunk.view(np.float32).copy() for name in names for chunk in chunks(name)]
            return jax.device_put(np.concatenate(rows), target)

        return _build(config, tensors, backend, shares, bank, vectors)


def load_model(
    model: str | PathLike[str],
    *,
    quantize: str | None = None,
    backend: str = "auto",
    num_loops: int | None = None,
    revision: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Decoder:
    """Loads a GGUF file, a Hugging Face folder or a hub id as a pytree. `num_loops` overrides the number of passes."""
    refuse_if_forked()
    chosen = choose_backend(backend, threads)
    checkpoint = open_checkpoint(model, quantize=quantize, revision=revision, threads=threads, progress=progress)
    warn_of_widening(checkpoint.config, checkpoint.tensors, chosen)
    return assemble(checkpoint, chosen, num_loops=num_loops, progress=progress)
