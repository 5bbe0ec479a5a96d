"""The link between a device and its host."""

from collections import deque
from typing import TypeVar

import jax

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.errors import UnsupportedError, warn_once

Tree = TypeVar("Tree")


class Bus:
    """Everything that Python moves between the two goes through here, and is counted."""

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


def wait_for_room(in_flight: deque[jax.Array]) -> None:
    """The plan has room for two streamed pieces: one that is being used and one that is arriving."""
    while len(in_flight) > 1:
        in_flight.popleft().block_until_ready()
