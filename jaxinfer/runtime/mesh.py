"""A model split over several devices: its weights, and the engine's programs under `shard_map`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.storage import pool_zeros
from jaxinfer.cache.pool import State
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.shares import Share, Split
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.decoder import Decoder
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.devices import Group, own_devices
from jaxinfer.runtime.programs import READ, Program, Programs
from jaxinfer.sharding import PAGE_HEADS, POOL_HEADS, SHARES, WHOLE, make_mesh

# How the devices hold a program's arguments, by type; a list is a page. All of them sample, and draw the same tokens.
_SPLIT = {Decoder: SHARES, State: POOL_HEADS, list: PAGE_HEADS}


def load_shares(
    checkpoint: StreamingCheckpoint, split: Split, backend: Backend, group: Group, progress: bool | None
) -> Decoder:
    """Reads the shares of this process's devices, each straight onto its own."""
    sharding = NamedSharding(make_mesh(group), SHARES)
    shares = [
        assemble(
            Share(checkpoint, split, group.index(device)), backend, progress=progress, device=device, shares=len(group)
        )
        for device in own_devices(group)
    ]

    def joined(*parts: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(_end_to_end(parts[0], len(group)), sharding, parts)

    return jax.tree.map(joined, *shares)


def _end_to_end(share: jax.Array, devices: int) -> tuple[int, ...]:
    return (devices * share.shape[0], *share.shape[1:])


class MeshPrograms(Programs):
    """The host sees whole results and whole pages, as it does with one device."""

    def __init__(self, share: Decoder, sizes: Sizes, group: Group, platform: str | None = None) -> None:
        """`share` is one device's abstract model. With a `platform`, the programs are to be lowered for that one."""
        self.mesh, self.platform = make_mesh(group), platform or group[0].platform
        super().__init__(share, sizes, NamedSharding(self.mesh, WHOLE), self.platform)
        shares = NamedSharding(self.mesh, SHARES)
        self.model = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(_end_to_end(leaf, len(group)), leaf.dtype, sharding=shares), share
        )
        self.state = self._placed(self.state, NamedSharding(self.mesh, POOL_HEADS))

    def new_state(self) -> State:
        share = jax.tree.map(
            lambda plane: jax.ShapeDtypeStruct(plane.sharding.shard_shape(plane.shape), plane.dtype), self.state
        )
        zeros = partial(pool_zeros, share, self.platform)
        return jax.jit(jax.shard_map(zeros, mesh=self.mesh, in_specs=(), out_specs=POOL_HEADS, check_vma=False))()

    def _jitted(self, program: Program) -> Any:
        return _over_mesh(self.mesh, program)


@cache
def _over_mesh(mesh: Mesh, program: Program) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        specs = tuple(_SPLIT.get(type(argument), WHOLE) for argument in arguments)
        split = jax.shard_map(program.function, mesh=mesh, in_specs=specs, out_specs=program.results, check_vma=False)
        return split(*arguments)

    run.__name__ = program.name
    returned = jax.tree.map(partial(NamedSharding, mesh), WHOLE if program in READ.values() else program.results)
    return jax.jit(run, out_shardings=returned, donate_argnums=program.donates)
