"""From a checkpoint to a model."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.models.block import Block, Place
from jaxinfer.models.decoder import Decoder, Origin, named_weights
from jaxinfer.models.drafts.draft import Draft, Drafter
from jaxinfer.models.executor import Stack
from jaxinfer.models.spec import MAX_LOOPS
from jaxinfer.process import refuse_if_forked
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight, abstract_array
from jaxinfer.sources.fingerprint import FileWatch, fingerprint


class _Shapes:
    """Makes a model's weights with shapes for leaves."""

    def __init__(self, tensors: Mapping[str, TensorInfo], backend: Backend) -> None:
        self.tensors, self.backend = held_tensors(tensors, backend), backend

    def bank(self, shapes: QuantArray, names: Sequence[str]) -> QuantArray:
        return shapes

    def vectors(self, names: Sequence[str]) -> Any:
        return jax.ShapeDtypeStruct((len(names), *self.tensors[names[0]].shape), np.float32)

    def matrices(self, stems: list[str]) -> StackedWeight:
        tensors, names = self.tensors, [f"{stem}.weight" for stem in stems]
        banks, indices = [], []
        for format in dict.fromkeys(tensors[name].format for name in names):
            members = [name for name in names if tensors[name].format == format]
            shapes = abstract_array(format, self.backend.kernels.layout, len(members), *tensors[names[0]].shape)
            banks.append(self.bank(shapes, members))
            indices.append(tuple(members.index(name) if name in members else -1 for name in names))
        biases = [f"{stem}.bias" for stem in stems]
        return StackedWeight(tuple(banks), tuple(indices), self.vectors(biases) if biases[0] in tensors else None)


class _Reader(_Shapes):
    """Makes them from a checkpoint's tensors, and reports the bytes that it reads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        names: Iterable[str],
        backend: Backend,
        device: jax.Device,
        advance: Callable[[int], object] = lambda count: None,
    ) -> None:
        super().__init__({name: checkpoint.tensors[name] for name in names}, backend)
        self.checkpoint, self.device, self.advance = checkpoint, device, advance

    def _chunks(self, name: str) -> Iterator[np.ndarray]:
        for chunk in self.checkpoint.read(name):
            yield chunk
            self.advance(chunk.nbytes)

    def _held_chunks(self, name: str) -> Iterator[np.ndarray]:
        format = self.checkpoint.tensors[name].format
        return (widen(chunk, format, self.backend.kernels.formats) for chunk in self._chunks(name))

    def bank(self, shapes: QuantArray, names: Sequence[str]) -> QuantArray:
        return fill_bank(shapes, map(self._held_chunks, names), self.backend, self.device)

    def vectors(self, names: Sequence[str]) -> Any:
        rows = [chunk.view(np.float32).copy() for name in names for chunk in self._chunks(name)]
        return jax.device_put(np.concatenate(rows), self.device)


def _build(config: ModelConfig, maker: _Shapes, shares: int) -> Decoder:
    block, outer = _weights(config, maker, shares)
    return Decoder(block=block, **outer)


def _weights(config: ModelConfig, maker: _Shapes, shares: int) -> tuple[Block, Stack]:
    """The layers' parts whose tensors the maker has, and the weights outside the layers."""
    tensors = maker.tensors

    def role(stems: list[str]) -> Any:
        if len(tensors[f"{stems[0]}.weight"].shape) == 2:
            return maker.matrices(stems)
        vectors = maker.vectors([f"{stem}.weight" for stem in stems])
        return Norm(vectors, config.norm_eps) if stems[0].endswith("_norm") else vectors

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
    return Block(stacks, places, config, maker.backend, shares), outer


def _stems(names: Collection[str]) -> list[str]:
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def abstract_model(
    config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend, shares: int = 1
) -> Decoder:
    """The model with shapes for leaves, to plan memory and to compile before any weight is read."""
    return _build(config, _Shapes(tensors, backend), shares)


def assemble(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    num_loops: int | None = None,
    progress: bool | None = None,
    device: jax.Device | None = None,
    shares: int = 1,
    only: Collection[str] | None = None,
    config: ModelConfig | None = None,
) -> Decoder:
    """Reads every tensor straight into its place, one bank at a time. `progress=None` shows a bar on a terminal.

    With `shares` above 1, the checkpoint is one of that many `Share`s. `only` names the tensors to load, if not all,
    and `config` stands in for the checkpoint's.
    """
    config = config or checkpoint.config
    names = [name for name in checkpoint.tensors if only is None or name in only]
    if num_loops is not None:
        config = replace(config, num_loops=whole_number("num_loops", num_loops, 1, MAX_LOOPS))
    target = device or default_device(backend)
    total = sum(checkpoint.tensors[name].nbytes for name in names)
    hidden = None if progress is None else not progress
    with tqdm(total=total, desc="Loading", unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        return _build(config, _Reader(checkpoint, names, backend, target, bar.update), shares)


def abstract_draft(checkpoint: Checkpoint, drafter: Drafter, backend: Backend) -> Draft:
    return Draft(*_weights(checkpoint.config, _Shapes(checkpoint.tensors, backend), 1), drafter)


def assemble_draft(checkpoint: Checkpoint, drafter: Drafter, backend: Backend, device: jax.Device) -> Draft:
    return Draft(*_weights(checkpoint.config, _Reader(checkpoint, checkpoint.tensors, backend, device), 1), drafter)


def load_weight(checkpoint: Checkpoint, stem: str, backend: Backend, device: jax.Device) -> StackedWeight:
    """One matrix, such as `blk.0.ffn_up`, with any bias."""
    names = {f"{stem}.weight", f"{stem}.bias"} & checkpoint.tensors.keys()
    return _Reader(checkpoint, names, backend, device).matrices([stem])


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
    description = describe(model, quantize=quantize, revision=revision)
    source, files = description.source, FileWatch(description.source)
    checkpoint = open_checkpoint(source, quantize=quantize, threads=threads, progress=progress)
    warn_of_widening(checkpoint.config, checkpoint.tensors, chosen)
    decoder = assemble(checkpoint, chosen, num_loops=num_loops, progress=progress)
    origin = Origin(
        fingerprint=fingerprint(source),
        quantize=quantize,
        hugging_face_name=None if source.folder is None else source.repo or source.name,
        description=description,
        weights={name: weakref.ref(weight) for name, weight in named_weights(decoder).items()},
    )
    files.check()
    return replace(decoder, origin=origin)
