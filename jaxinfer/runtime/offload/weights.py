"""A model's weights, loaded straight onto the side that the plan names."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from jaxinfer.config import ModelConfig
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.checkpoint import Checkpoint
from jaxinfer.lora.served import NO_ADAPTERS, ServedAdapters
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.footprint import EMBEDDING, is_expert, layer_of
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.offload.bus import Bus
from jaxinfer.runtime.offload.experts import HostExperts


class HostLayer(NamedTuple):
    """A layer's parts in host memory. The two share their arrays unless the device's kernels need another layout."""

    for_host: Block
    for_device: Block


@dataclass(frozen=True)
class SplitModel:
    resident: Decoder  # all that is on the device
    layers: dict[int, HostLayer]
    embedding: Decoder | None  # it holds only the table. None: the table is in `resident`
    experts: HostExperts | None = None

    def suits_compiled_step(self, tokens: int) -> bool:
        """Whether one program can reach any experts in RAM for a step of this many tokens."""
        return self.experts is None or self.experts.suits_compiled_step(tokens)


def host_tensors(names: Collection[str], sizes: Sizes) -> set[str]:
    """The tensors that the plan keeps on the host. Any choice runs, so long as each part's tensors stay together."""
    layers = {name for name in names if layer_of(name) in range(sizes.host_layers)}
    return layers | {EMBEDDING} if sizes.host_embedding else layers


def without_experts(
    config: ModelConfig, names: Collection[str], layers: int, shelf: int
) -> tuple[ModelConfig, set[str]]:
    """The config and the tensors' names of a model whose first `layers` have their experts on a shelf."""
    specs = config.layer_specs
    shelved = (spec.changed(ffn={"shelf": shelf}) for spec in specs[:layers])
    kept = {name for name in names if not (is_expert(name) and layer_of(name) in range(layers))}
    return replace(config, layer_specs=(*shelved, *specs[layers:])), kept


def load_split(
    checkpoint: Checkpoint,
    hosted: set[str],
    bus: Bus,
    progress: bool | None,
    host_experts: int = 0,
    adapters: ServedAdapters = NO_ADAPTERS,
) -> SplitModel:
    """The first `host_experts` layers have their experts in RAM, wherever their other tensors are.

    A layer's adapters go with its weights.
    """
    experts = HostExperts(checkpoint.config.layer_specs[0].ffn, bus) if host_experts else None
    shelf = experts.shelf.number if experts else 0
    config, names = without_experts(checkpoint.config, checkpoint.tensors, host_experts, shelf)
    hosted, load = hosted & names, partial(assemble, checkpoint, config=config)
    on_host = partial(load, progress=False, device=bus.host)

    def host_layer(layer: int) -> HostLayer:
        names = {name for name in hosted if layer_of(name) == layer}
        block = adapters.attached(on_host(bus.host_backend, only=names).block, bus.host)
        if bus.backend.name in ("xla", bus.host_backend.name):  # the reference reads every layout
            return HostLayer(block, block.replace(backend=bus.backend))
        return HostLayer(block, adapters.attached(on_host(bus.backend, only=names).block, bus.host))

    embedding = on_host(bus.host_backend, only={EMBEDDING}) if EMBEDDING in hosted else None
    resident = load(bus.backend, progress=progress, device=bus.device, only=names - hosted)
    resident = replace(resident, block=adapters.attached(resident.block, bus.device))
    if experts:  # after the device's weights, which pass through RAM on their way
        experts.load(checkpoint, host_experts, progress)
    numbers = sorted({layer for layer in map(layer_of, hosted) if layer is not None})
    bar = tqdm(numbers, desc="Loading host layers", leave=False, disable=None if progress is None else not progress)
    return SplitModel(resident, {layer: host_layer(layer) for layer in bar}, embedding, experts)
