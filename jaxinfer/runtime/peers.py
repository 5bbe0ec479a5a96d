"""A few numbers from each of the processes that share a split model."""

import hashlib

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxinfer.runtime.devices import Group
from jaxinfer.sharding import SHARES, WHOLE, make_mesh


class Peers:
    """Every call waits until all the processes have made it."""

    def __init__(self, group: Group) -> None:
        mesh = make_mesh(group)
        self._rows = NamedSharding(mesh, SHARES)
        self._gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, WHOLE))

    def exchange(self, *numbers: float) -> np.ndarray:
        """Everybody's numbers, float64 [devices, numbers]."""
        words = np.array([numbers], np.float64).view(np.uint32)  # JAX would round anything wider
        rows = jax.make_array_from_callback((self._rows.num_devices, words.size), self._rows, lambda _: words)
        return np.array(self._gather(rows).block_until_ready()).view(np.float64)


def digest(value: object) -> int:
    """A hash of the `repr` that is the same in every process, and that a float64 holds exactly."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())
