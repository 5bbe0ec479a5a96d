"""A model's weights, loaded straight into the memory that the plan gives each of them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.checkpoint import Checkpoint
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.footprint import EMBEDDING, layer_of
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.offload.bus import Bus


class HostLayer(NamedTuple):
    """A layer's parts in host memory. The two share their arrays unless the device's kernels need another layout."""

    for_host: Block
    for_device: Block


@dataclass(frozen=True)
class SplitModel:
    resident: Decoder  # all that is on the device
    layers: dict[int, HostLayer]
    embedding: Decoder | None  # it holds only the table. None: the table is in `resident`


def host_tensors(names: Collection[str], sizes: Sizes) -> set[str]:
    """The tensors that the plan keeps on the host. Any choice runs, so long as each part's tensors stay together."""
    layers = {name for name in names if layer_of(name) in range(sizes.host_layers)}
    return layers | {EMBEDDING} if sizes.host_embedding else layers


def load_split(checkpoint: Checkpoint, hosted: set[str], bus: Bus, progress: bool | None) -> SplitModel:
    on_host = partial(assemble, checkpoint, progress=False, device=bus.host)

    def host_layer(layer: int) -> HostLayer:
        names = {name for name in hosted if layer_of(name) == layer}
        block = on_host(bus.host_backend, only=names).block
        if bus.backend.name in ("xla", bus.host_backend.name):  # the reference reads every layout
            return HostLayer(block, block.replace(backend=bus.backend))
        return HostLayer(block, on_host(bus.backend, only=names).block)

    embedding = on_host(bus.host_backend, only={EMBEDDING}) if EMBEDDING in hosted else None
    others = checkpoint.tensors.keys() - hosted
    resident = assemble(checkpoint, bus.backend, progress=progress, device=bus.device, only=others)
    numbers = sorted({layer for layer in map(layer_of, hosted) if layer is not None})
    bar = tqdm(numbers, desc="Loading host layers", leave=False, disable=None if progress is None else not progress)
    return SplitModel(resident, {layer: host_layer(layer) for layer in bar}, embedding)
