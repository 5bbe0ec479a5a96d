"""The link between a device and its host, and a model's weights loaded straight onto the side that the plan names."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
from tqdm import tqdm

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.errors import UnsupportedError, warn_once
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.checkpoint import Checkpoint
from jaxinfer.models.block import Block
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.footprint import EMBEDDING, layer_of
from jaxinfer.planner.memory_plan import Sizes

Tree = TypeVar("Tree")


class Bus:
    """Everything that an offloading plan moves between the two goes through here, and is counted."""

    def __init__(self, device: jax.Device, backend: Backend) -> None:
        try:
            self.host = jax.local_devices(backend="cpu")[-1]
        except RuntimeError as error:
            raise UnsupportedError(
                "this plan uses host memory, and JAX was started without its CPU platform; add 'cpu' to "
                "JAX_PLATFORMS, or set kv_placement='device' and a shorter context"
            ) from error
        self.device, self.backend = device, backend
        self.host_backend = _host_backend(backend)
        self.bytes_moved = 0

    def to_device(self, tree: Tree) -> Tree:
        return jax.device_put(self._counted(tree), self.device)

    def to_host(self, tree: Tree) -> Tree:
        return jax.device_put(self._counted(tree), self.host)

    def bring(self, array: jax.Array, place: jax.Device) -> jax.Array:
        """Moves an array to the device or the host, unless it is there."""
        return array if array.devices() == {place} else jax.device_put(self._counted(array), place)

    def _counted(self, tree: Tree) -> Tree:
        self.bytes_moved += sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        return tree


def _host_backend(backend: Backend) -> Backend:
    if backend.platform == "cpu" and not backend.interpreted:
        return backend
    try:
        return choose_backend("cpu")
    except UnsupportedError as error:
        warn_once(f"The host's share of the work uses the XLA reference, which is many times slower: {error}")
        return Backend("xla")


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
