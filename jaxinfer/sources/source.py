"""A model whose files have been found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.sources.gguf_header import Header


@dataclass(frozen=True)
class Source:
    """Either a GGUF (`headers` is set) or a Hugging Face folder (`folder` is set)."""

    name: str  # as the user gave it
    folder: Path | None = None  # holds config.json and the tokenizer's files
    headers: tuple[Header, ...] = ()  # one per part of a GGUF
    files: tuple[Path, ...] = ()  # GGUF parts or safetensors shards; may be empty if weights were not asked for
    remote_files: tuple[str, ...] = ()  # the parts' names in `repo`, while only their headers have been fetched
    repo: str | None = None
    revision: str | None = None  # the hub commit that the files come from

    @property
    def is_gguf(self) -> bool:
        return bool(self.headers)

    @property
    def metadata(self) -> dict[str, Any]:
        """A GGUF's keys; empty for a folder."""
        return self.headers[0].metadata if self.headers else {}
