"""The mesh that a model is split over, and the exchanges between its devices.

A device holds some of the heads, of the feed-forward neurons and of the vocabulary. It runs an ordinary decoder on that
share under `shard_map`, and the residual stream is the same on all of them.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

AXIS = "model"
WHOLE = PartitionSpec()  # every device has all of it
SHARES = PartitionSpec(AXIS)  # weights: the devices' own arrays, end to end along the first axis
POOL_HEADS, PAGE_HEADS = PartitionSpec(None, None, AXIS), PartitionSpec(None, AXIS)
SHORT_STEP = 32  # up to this many tokens, an exchange costs its latency rather than its bytes


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def own_index() -> jax.Array:
    return lax.axis_index(AXIS)


def add_up(part: jax.Array) -> jax.Array:
    """Sums [T, D] over the devices, in their order. `psum`'s order depends on the size and on a token's row."""
    devices = lax.axis_size(AXIS)
    if devices == 2 or len(part) <= SHORT_STEP or len(part) % devices:
        return _in_order(lax.all_gather(part, AXIS))
    # Each device adds up some of the tokens, which moves no more bytes than `psum` would.
    own = _in_order(lax.all_to_all(part.reshape(devices, -1, part.shape[1]), AXIS, 0, 0))
    return lax.all_gather(own, AXIS, tiled=True)


def join_columns(part: jax.Array) -> jax.Array:
    """Every device's [R, n], side by side."""
    return lax.all_gather(part, AXIS, axis=1, tiled=True)


def _in_order(parts: jax.Array) -> jax.Array:
    return sum((parts[index] for index in range(1, len(parts))), parts[0])
