"""Opening a model of any format as a checkpoint, or only describing it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, JaxinferError, warn_once
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.gguf import open_gguf
from jaxinfer.loaders.recipes import find_recipe
from jaxinfer.loaders.safetensors import open_folder
from jaxinfer.loaders.stored import StoredModel
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.quant.formats import F16, FORMATS
from jaxinfer.sources import local
from jaxinfer.sources.files import format_bytes
from jaxinfer.sources.resolve import ModelName, Source, resolve


@dataclass(frozen=True)
class Description:
    """The `config` and `tensors` that the model's checkpoint has, or will have once downloaded."""

    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    source: Source  # hand it to `open_checkpoint` to get the same revision without parsing again


def describe(model: ModelName, *, quantize: str | None = None, revision: str | None = None) -> Description:
    """Downloads no weights: a GGUF's header or a config.json is enough. It reads only a tied model's spare head."""
    recipe = find_recipe(quantize)
    source = resolve(model, revision=revision, weights=False)
    checkpoint = StreamingCheckpoint(_open_stored(source), recipe)
    return Description(checkpoint.config, checkpoint.tensors, source)


def open_checkpoint(
    model: ModelName,
    *,
    quantize: str | None = None,
    revision: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> StreamingCheckpoint:
    """Validates the model, and only then downloads its weights if they are not on disk."""
    recipe = find_recipe(quantize)
    if threads is not None and (type(threads) is not int or threads < 1):
        raise InputError(f"threads={threads!r} must be a positive whole number")
    source = resolve(model, revision=revision, weights=False)
    if not source.files:
        if source.repo:
            _open_stored(source)
        source = resolve(source, progress=progress)
    checkpoint = StreamingCheckpoint(_open_stored(source), recipe, threads)
    _warn_of_changes(checkpoint)
    return checkpoint


def _open_stored(source: Source) -> StoredModel:
    if source.folder is None:
        return open_gguf(source)
    shards = source.files
    if not shards:
        with suppress(JaxinferError):  # without its shards, config.json describes the model
            shards = local.find_shards(source.folder)
    return open_folder(source.name, source.folder, shards)


def _warn_of_changes(checkpoint: StreamingCheckpoint) -> None:
    stored = checkpoint.stored
    matrices = {name: at.tensor for name, at in stored.tensors.items() if len(at.tensor.shape) == 2}
    if checkpoint.recipe and (packed := sum(tensor.type.block_values > 1 for tensor in matrices.values())):
        warn_once(
            f"quantize={checkpoint.recipe.name!r} applies to float weights only; {packed} of the {len(matrices)} "
            f"matrices in {stored.name} are quantized already and stay as they are"
        )
    changes, growth = set(), 0
    for name, tensor in matrices.items():
        if tensor.type.name not in FORMATS:
            target = checkpoint.tensors[name].format
            changes.add(f"{tensor.type.name} as {target.name} ({'rounded' if target == F16 else 'exact'})")
            growth += target.row_bytes(math.prod(tensor.shape)) - tensor.nbytes
    if changes:
        before = sum(at.tensor.nbytes for at in stored.tensors.values())
        warn_once(
            f"{stored.name} uses types without a kernel, so it loads {', '.join(sorted(changes))}. Its weights take "
            f"{format_bytes(before + growth)} instead of {format_bytes(before)}, and decoding slows in proportion; "
            "a Q4_K_M, Q5_K_M, Q6_K, Q4_0 or Q8_0 file avoids this"
        )
