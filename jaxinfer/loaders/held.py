"""The formats in which a back end holds a checkpoint's tensors, and the warning where they are not the file's."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.widening import find_widening, held_format
from jaxinfer.config import ModelConfig
from jaxinfer.errors import warn_once
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.quant.formats import Format
from jaxinfer.sources.files import format_bytes


def held_tensors(tensors: Mapping[str, TensorInfo], backend: Backend) -> dict[str, TensorInfo]:
    available = backend.kernels.formats
    return {
        name: replace(info, format=held_format(info.format, info.shape[1], available)) if len(info.shape) == 2 else info
        for name, info in tensors.items()
    }


def warn_of_widening(config: ModelConfig, tensors: Mapping[str, TensorInfo], backend: Backend) -> None:
    available = backend.kernels.formats
    changes = {
        f"{info.format.name} as {way}"
        for info in tensors.values()
        if len(info.shape) == 2 and (way := find_widening(info.format, info.shape[1], available))
    }
    if not changes:
        return
    before, after = _size(tensors), _size(held_tensors(tensors, backend))
    message = (
        f"The {backend.name} back end lacks kernels for some of this model's types, so it loads "
        f"{', '.join(sorted(changes))}. The weights take {format_bytes(after)} instead of {format_bytes(before)}"
    )
    if after > before:
        message += ", and decoding slows in proportion"
        sizes = _recipe_sizes(config, tensors, available)
        if smaller := [recipe for recipe in sizes if sizes[recipe] < after]:
            nearest = min(smaller, key=lambda recipe: abs(sizes[recipe] - before))
            message += f". The float model with quantize={nearest!r} takes {format_bytes(sizes[nearest])}"
    warn_once(message)


def _size(tensors: Mapping[str, TensorInfo]) -> int:
    return sum(info.nbytes for info in tensors.values())


def _recipe_sizes(
    config: ModelConfig, tensors: Mapping[str, TensorInfo], available: Collection[Format]
) -> dict[str, int]:
    """Of the recipes that need no widening. A file's name would be no such promise: a Q4_0 file may hold Q4_1."""
    mixes = {name: recipe.applied(config, tensors) for name, recipe in RECIPES.items()}
    return {
        name: _size(mix)
        for name, mix in mixes.items()
        if all(info.format in available for info in mix.values() if len(info.shape) == 2)
    }
