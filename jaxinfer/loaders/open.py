"""Opening a model of any format as a checkpoint, or only describing it."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, warn_once
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.gguf import open_gguf
from jaxinfer.loaders.recipes import find_recipe
from jaxinfer.loaders.safetensors import open_folder, shards_on_disk
from jaxinfer.loaders.stored import StoredModel
from jaxinfer.loaders.streaming import StreamingCheckpoint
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
    _warn_of_packed_matrices(checkpoint)
    return checkpoint


def _open_stored(source: Source) -> StoredModel:
    if source.folder is None:
        return open_gguf(source)
    return open_folder(source.name, source.folder, shards_on_disk(source))


def _warn_of_packed_matrices(checkpoint: StreamingCheckpoint) -> None:
    stored = checkpoint.stored
    matrices = {name: at.tensor for name, at in stored.tensors.items() if len(at.tensor.shape) == 2}
    if checkpoint.recipe and (packed := sum(tensor.type.quantized for tensor in matrices.values())):
        warn_once(
            f"quantize={checkpoint.recipe.name!r} applies to float weights only; {packed} of the {len(matrices)} "
            f"matrices in {stored.name} are quantized already and stay as they are"
        )
