"""Saving a model, quantized if wanted, as a GGUF that llama.cpp also runs."""

import os
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxinfer.errors import InputError, warn_once
from jaxinfer.loaders.drafts import states_head
from jaxinfer.loaders.gguf_writer import write_gguf
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.recipes import find_recipe, was_quantized
from jaxinfer.loaders.retrieval import retrieval_metadata
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.rope_scaling import Yarn
from jaxinfer.models.spec import ModelSpec
from jaxinfer.sources.resolve import Source
from jaxinfer.sources.sampling_defaults import sampling_metadata
from jaxinfer.text.tokenizer.gguf_vocabulary import gguf_metadata

_FLOAT_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool | None = None,
) -> Path:
    """Writes `output`, which loads to the same bits as `model` does with `quantize`. Returns its path."""
    path = Path(os.path.expanduser(output))
    _check_output(path, overwrite)
    description = describe(model, revision=revision)
    source = description.source
    if path.exists() and any(path.samefile(file) for file in source.files):
        raise InputError(f"{path} is the model being converted; choose another output")
    if find_recipe(quantize) and was_quantized(description.config, description.tensors):
        raise InputError(
            f"{source.name} is quantized already, and quantizing twice adds both errors; "
            "convert the model's safetensors or its F16 GGUF instead"
        )
    metadata = _carried_metadata(source, description.config.vocab_size)
    metadata |= retrieval_metadata(source, description.config)
    checkpoint = open_checkpoint(source, quantize=quantize, threads=threads, progress=progress)
    _warn_about_llama_cpp(checkpoint.stored.spec)
    if states_head(source):
        warn_once(f"{path} leaves out any draft head of {source.name}; to use that one, name the source in speculate=")
    total = sum(info.nbytes for info in checkpoint.tensors.values())
    hidden = None if progress is None else not progress
    with tqdm(total=total, desc="Converting", unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        write_gguf(checkpoint, metadata | _file_type(checkpoint), path, bar.update)
    return path


def _check_output(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".gguf" or os.path.isdir(path):
        raise InputError(f"the output must be a file whose name ends in .gguf, not {path}")
    if not os.path.isdir(path.parent):
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if os.path.exists(path) and not overwrite:
        raise InputError(f"{path} exists; choose another name, or replace it with overwrite=True (--overwrite)")


def _carried_metadata(source: Source, vocab_size: int) -> dict[str, Any]:
    """The name, tokenizer, chat template and sampling defaults."""
    if source.folder is None:
        carried = {key: value for key, value in source.metadata.items() if key.startswith(("general.", "tokenizer."))}
        return {
            key: value for key, value in carried.items() if key not in ("general.architecture", "general.alignment")
        }
    name = source.repo or source.folder.resolve().name
    return {"general.name": name} | sampling_metadata(source) | gguf_metadata(source, vocab_size)


def _file_type(checkpoint: StreamingCheckpoint) -> dict[str, int]:
    """A source that is quantized already keeps its own label."""
    usual = next(info.format.name for name, info in checkpoint.tensors.items() if name.startswith("blk.0.ffn_up"))
    label = checkpoint.recipe.file_type if checkpoint.recipe else _FLOAT_FILE_TYPES.get(usual)
    return {} if label is None else {"general.file_type": label}


def _warn_about_llama_cpp(spec: ModelSpec) -> None:
    config, yarn = spec.config, spec.rope.yarn
    if not spec.family.runs_in_llama_cpp:
        warn_once(f"llama.cpp has no {config.architecture} architecture, so only jaxinfer runs this file")
    if config.sliding_window and not spec.family.layers_differ:
        warn_once(f"llama.cpp ignores the sliding window, so its results differ past {config.sliding_window} tokens")
    if yarn and yarn != Yarn(yarn.original_context):
        warn_once("llama.cpp ignores this model's own YaRN betas and rounding, so its results differ from jaxinfer's")
