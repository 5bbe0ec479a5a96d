"""A model's weights, loaded straight into the memory that the plan gives each of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.storage import fill_bank
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.checkpoint import Checkpoint
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.footprint import EMBEDDING, layer_of
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.quant.array import QuantArray, abstract_array
from jaxinfer.runtime.offload.bus import Bus

FINAL_NORM, OUTPUT = "output_norm.weight", "output.weight"


class HostLayer(NamedTuple):
    """One layer in host memory. The two share their arrays unless the device's kernels need another layout."""

    for_host: Block
    for_device: Block


@dataclass(frozen=True)
class SplitModel:
    resident: Decoder  # the layers after the host's, numbered from 0, and the output; its config is the whole model's
    layers: tuple[HostLayer, ...]
    embedding: QuantArray | None  # None: it is in `resident`


class _Part:
    """A `Checkpoint` of some layers, renumbered from 0, and the `outer` tensors under new names."""

    def __init__(self, whole: Checkpoint, layers: range, outer: Mapping[str, str]) -> None:
        self._whole, self._names = whole, dict(outer)
        for name in whole.tensors:
            layer = layer_of(name)
            if layer is not None and layer in layers:
                self._names[name.replace(f"blk.{layer}.", f"blk.{layer - layers.start}.")] = name
            elif layer == 0 and not layers and name.endswith(".weight"):
                self._names[name] = FINAL_NORM  # a decoder has a block, so a small vector stands in for each role
        self.config = replace(whole.config, layers=max(1, len(layers)))
        self.tensors = {name: whole.tensors[source] for name, source in self._names.items()}

    def read(self, name: str) -> Iterator[np.ndarray]:
        return self._whole.read(self._names[name])


def resident_part(checkpoint: Checkpoint, sizes: Sizes) -> Checkpoint:
    outer = {name: name for name in checkpoint.tensors if layer_of(name) is None}
    if sizes.host_embedding:
        outer[EMBEDDING] = outer.pop(OUTPUT)  # as in a tied model, whose one table gives the logits
    return _Part(checkpoint, range(sizes.host_layers, checkpoint.config.layers), outer)


def layer_part(checkpoint: Checkpoint, layer: int) -> Checkpoint:
    """A model of which only the block is of use."""
    return _Part(checkpoint, range(layer, layer + 1), {EMBEDDING: FINAL_NORM, FINAL_NORM: FINAL_NORM})


def load_split(checkpoint: Checkpoint, sizes: Sizes, bus: Bus, progress: bool | None) -> SplitModel:
    embedding = None
    if sizes.host_embedding:
        info = checkpoint.tensors[EMBEDDING]
        shapes = abstract_array(info.format, bus.host_backend.kernels.layout, 1, *info.shape)
        embedding = fill_bank(shapes, [checkpoint.read(EMBEDDING)], bus.host_backend, bus.host)
    resident = assemble(resident_part(checkpoint, sizes), bus.backend, progress=progress, device=bus.device)
    hidden = None if progress is None else not progress
    numbers = tqdm(range(sizes.host_layers), desc="Loading host layers", leave=False, disable=hidden)
    layers = tuple(_host_layer(checkpoint, layer, bus) for layer in numbers)
    return SplitModel(replace(resident, block=replace(resident.block, config=checkpoint.config)), layers, embedding)


def _host_layer(checkpoint: Checkpoint, layer: int, bus: Bus) -> HostLayer:
    def load(backend: Backend) -> Block:
        return assemble(layer_part(checkpoint, layer), backend, progress=False, device=bus.host).block

    block = load(bus.host_backend)
    shares = bus.backend.name in ("xla", bus.host_backend.name)  # the reference reads every layout
    return HostLayer(block, replace(block, backend=bus.backend) if shares else load(bus.backend))
