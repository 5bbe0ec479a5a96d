"""Keeps programs for the CPU kernels on disk whole, so that a warm start traces and lowers nothing.

JAX's cache finds a program by its lowered text, which takes most of a second to make. Here it is found by all that
decides that text. An accelerator's programs stay with JAX's cache, since tracing them checks kernels and warns.
"""

import hashlib
import io
import os
import pickle
import sys
import zlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from jaxlib.xla_client import get_topology_for_devices

from jaxinfer.cpu import bindings
from jaxinfer.errors import warn_once
from jaxinfer.runtime.compile_cache import warn_of_unwritable
from jaxinfer.sources.saving import replacing


def _source_digest() -> bytes:
    """A version number would not notice an edited checkout."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_SOURCE_DIGEST = _source_digest()  # now, since the files may change while the imported code goes on running


def _processor(device: jax.Device) -> int:
    """It covers the instructions that XLA may use, as in the keys of JAX's own cache."""
    return get_topology_for_devices([device]).fingerprint()


class _ValuePickler(pickle.Pickler):
    """Gives equal values the same bytes, whichever of them are one object or have cached a property."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) or not is_dataclass(value):
            return NotImplemented
        return type(value), tuple(getattr(value, field.name) for field in fields(value))


def _digest(recipe: Any, device: jax.Device) -> str:
    leaves, structure = jax.tree.flatten(recipe)
    shapes = [(leaf.shape, leaf.dtype.name) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf for leaf in leaves]
    versions = sys.version, jax.__version__, jaxlib.__version__, flax.__version__, _SOURCE_DIGEST
    settings = repr(sorted(jax.config.values.items())), os.environ.get("XLA_FLAGS")
    _ValuePickler(data := io.BytesIO()).dump((structure, shapes, versions, settings, device.id, _processor(device)))
    return hashlib.sha256(data.getvalue()).hexdigest()


class StoredPrograms:
    """The programs of one `recipe`, a pytree of whatever they are made from. They are machine code, and trusted."""

    def __init__(self, folder: Path, recipe: Any, device: jax.Device) -> None:
        self._folder, self._digest, self._device = folder, _digest(recipe, device), device

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}-{self._digest}.program"

    def load(self, name: str, arguments: tuple[Any, ...]) -> Compiled | None:
        try:
            executable, results = pickle.loads(zlib.decompress(self._path(name).read_bytes()))
        except (OSError, zlib.error):  # it is missing, or zlib's checksum shows damage
            return None
        bindings.register()
        structure = jax.tree.structure((arguments, {}))
        try:
            return deserialize_and_load(executable, structure, results, self._device.client, [self._device])
        except jax.errors.JaxRuntimeError as error:
            warn_once(f"XLA refuses a program in {self._folder}, so it is compiled again: {error!s:.200}")
            return None

    def save(self, name: str, program: Compiled) -> None:
        executable, _, results = serialize(program)
        try:
            with replacing(self._path(name)) as partial:
                partial.write_bytes(zlib.compress(pickle.dumps((executable, results)), 1))
        except OSError:
            warn_of_unwritable(self._folder)
