"""Everything that decides a job's output, as its state stores it."""

import types
import typing
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from jaxinfer.batch.settings import Settings

MAX_ROWS = 1 << 40


@dataclass(frozen=True)
class ModelIdentity:
    weights: str  # the fingerprint of the files, wherever they are
    quantize: str | None
    tokenizer: str  # a digest of the vocabulary and the chat template


@dataclass(frozen=True)
class PinnedPlan:
    """The parts of a memory plan that can change a result."""

    backend: str
    kv_cache: str
    kv_placement: str
    device_layers: int
    context: int
    context_was_given: bool
    device_context: int
    memory: int
    kernels: str  # the version and the instruction set, which cannot be asked for again
    devices: int = 1  # that the model is split over; older states lack it


@dataclass(frozen=True)
class Redo:
    """A rerun of some rows that has not finished yet."""

    statuses: list[str]
    settings: Settings
    plan: PinnedPlan


@dataclass(frozen=True)
class Job:
    model: ModelIdentity
    repo: str | None
    revision: str | None
    input: str  # a digest of the rows
    rows: int
    shard: int
    shards: int
    settings: Settings
    plan: PinnedPlan
    date: str | None  # for a chat template that reads the clock
    rounds: int = 0  # redos begun
    redo: Redo | None = None

    @property
    def positions(self) -> range:
        return shard_positions(self.rows, self.shard, self.shards)

    @classmethod
    def from_json(cls, values: Any) -> "Job":
        """Raises TypeError or ValueError for anything that `dataclasses.asdict` did not make of a Job."""
        job = _typed(cls, values)
        if not (0 <= job.shard < job.shards and 0 < job.rows < MAX_ROWS and 0 <= job.rounds < MAX_ROWS):
            raise ValueError
        return job


def shard_positions(rows: int, shard: int, shards: int) -> range:
    """Neighbours stay together, since they are the rows most likely to share a prefix."""
    return range(rows * shard // shards, rows * (shard + 1) // shards)


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):  # always with None
        return None if value is None else _typed(typing.get_args(kind)[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        stored = [field for field in fields(kind) if field.name != "devices" or field.name in value]
        return kind(**{field.name: _typed(field.type, value[field.name]) for field in stored})
    if type(value) is not (typing.get_origin(kind) or kind):
        raise TypeError
    return value
