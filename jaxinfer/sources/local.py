"""Finding a model on disk."""

from collections.abc import Sequence
from pathlib import Path

from jaxinfer.errors import ModelError
from jaxinfer.sources import layout
from jaxinfer.sources.gguf_header import read_header
from jaxinfer.sources.layout import Source


def from_file(name: str, path: Path, weights: bool) -> Source:
    """Any part of a GGUF, or a file that stands for its folder."""
    if path.suffix == ".safetensors" or path.name in layout.SMALL_FILES:
        return from_transformers_folder(name, path.parent, weights)
    names = layout.all_parts(path.name)
    files = _require(path.parent, names)
    headers = tuple(read_header(file) for file in files)
    layout.check_parts(headers, [str(file) for file in files])
    return Source(name, headers=headers, files=files)


def from_folder(name: str, folder: Path, quantization: str | None, weights: bool) -> Source:
    files = list_files(folder)
    if not layout.matching_ggufs(files, quantization) and (quantization or not layout.small_files(files)):
        # A downloaded repository keeps each large quantization in a subfolder.
        files += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    if quantization or layout.holds_gguf(files):
        return from_file(name, folder / layout.choose_gguf(files, quantization, str(folder)), weights)
    return from_transformers_folder(name, folder, weights)


def list_files(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}") from None


def find_shards(folder: Path) -> tuple[Path, ...]:
    return _require(folder, layout.shard_names(folder, list_files(folder), str(folder)))


def from_transformers_folder(name: str, folder: Path, weights: bool) -> Source:
    if not weights and any((folder / file).exists() for file in layout.SMALL_FILES):
        return Source(name, folder=folder)
    shards = find_shards(folder)
    if not (folder / layout.CONFIG).exists():
        raise ModelError(f"{folder} has no {layout.CONFIG}; download the model's whole folder")
    return Source(name, folder=folder, files=shards)


def _require(folder: Path, names: Sequence[str]) -> tuple[Path, ...]:
    if missing := [name for name in names if not (folder / name).exists()]:
        listed = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
        raise ModelError(f"a shard is missing from {folder}: {listed}; download all {len(names)} parts of the model")
    return tuple(folder / name for name in names)
