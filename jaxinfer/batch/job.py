"""Everything that decides a job's output, as its state stores it."""

import json
import types
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

from jaxinfer.engine.reading.labels import checked_labels
from jaxinfer.errors import InputError, whole_number
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat.messages import plain

# Of the state, and of the rules that a job keeps to its end. Version 2 takes dates and NumPy's values from a list,
# writes `parsed`, and has adapters and the jobs that do not generate.
VERSION = 2
DEFAULT_MAX_TOKENS = 1024
MAX_ROWS = 1 << 40
# Each kind of job, and the settings that not all kinds take. But for "generate", the setting of its name chooses it.
_KIND_SETTINGS = {
    "generate": {"sampling", "system", "raw", "template_args"},
    "labels": {"system", "raw", "template_args"},
    "embed": {"pooling", "dimensions", "instruction"},
    "rerank": {"instruction"},
}


@dataclass(frozen=True)
class Settings:
    """JSON values only, as the state stores them."""

    sampling: dict[str, Any]
    template: str | None = None
    system: str | None = None
    raw: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    keep: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)  # a redo's sampling values, which beat the rows' own
    labels: list[str] | None = None
    embed: bool = False
    pooling: str | None = None
    dimensions: int | None = None
    rerank: str | None = None  # the query, which may name fields as `template` does
    instruction: str | None = None
    adapters: list[str] = field(default_factory=list)  # the names that a row's `lora` may choose among

    def __post_init__(self) -> None:
        for name in ("template", "system", "pooling", "rerank", "instruction"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r:.60}")
        if not isinstance(self.template_args, dict):
            raise InputError(f"template_args must be a dict, not {self.template_args!r:.60}")
        if not isinstance(self.keep, list) or not all(isinstance(name, str) for name in self.keep):
            raise InputError(f"keep must be a list of field names, not {self.keep!r:.60}")
        if self.raw and (self.system is not None or self.template_args):
            raise InputError("raw skips the chat template, so system and template_args cannot apply")
        self._check_kind()

    def _check_kind(self) -> None:
        chosen = self._chosen_kinds
        if len(chosen) > 1:
            raise InputError(f"a job does one thing; give {chosen[0]} or {chosen[1]}, and run another for the other")
        if self.rerank is not None and not self.rerank.strip():
            raise InputError("rerank takes the query, or the field that holds it, as in '{question}'")
        for name in sorted(set().union(*_KIND_SETTINGS.values()) - _KIND_SETTINGS[self.kind]):
            value = getattr(self, name)
            value = [key for key in value if key != "lora"] if name == "sampling" else value  # any kind takes that
            if value or value == "":
                which = next(iter(value)) if name == "sampling" else name
                needed = " or ".join(kind for kind, names in _KIND_SETTINGS.items() if name in names)
                why = f"does not apply to a job with {self.kind}" if chosen else f"needs {needed}"
                raise InputError(f"{which} {why}; leave it out")

    @property
    def _chosen_kinds(self) -> list[str]:
        return [name for name in _KIND_SETTINGS if getattr(self, name, None) not in (None, False)]

    @property
    def kind(self) -> str:
        return next(iter(self._chosen_kinds), "generate")

    @classmethod
    def given(
        cls, params: Any, template_args: Any, keep: Any, labels: Any, dimensions: Any, **others: Any
    ) -> "Settings":
        """From `run_batch`'s arguments."""
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"params must be a SamplingParams, not {params!r:.60}")
        if isinstance(template_args, Mapping):
            dated = {name: v.isoformat() if hasattr(v, "isoformat") else v for name, v in template_args.items()}
            template_args = plain(dated)
        keep = [keep] if isinstance(keep, str) else list(keep) if isinstance(keep, tuple) else keep
        settings = cls(
            sampling=(params or SamplingParams()).to_dict(),
            template_args=template_args or {},
            keep=keep,
            labels=None if labels is None else checked_labels(labels),
            dimensions=None if dimensions is None else whole_number("dimensions", dimensions),
            **others,
        )
        return cls(**json.loads(json.dumps(asdict(settings))))

    @property
    def params(self) -> SamplingParams:
        return SamplingParams.from_dict({"seed": 0, "max_tokens": DEFAULT_MAX_TOKENS, **self.sampling})

    def complete(self) -> "Settings":
        """With the job's defaults written out, so that a later change to them does not reach a stored job."""
        if self.kind != "generate":
            return self
        return replace(self, sampling=json.loads(json.dumps(self.params.to_dict())))

    def amended(self, new: "Settings") -> "Settings":
        """For a redo: whatever `new` leaves unset stays as it is."""
        for name in ("labels", "embed", "pooling", "dimensions"):
            if getattr(new, name) not in (None, False, getattr(self, name)):
                raise InputError(
                    f"a redo cannot change {name}, since its rows would not match the others; leave it out"
                )
        stated = {name: value for name, value in vars(new).items() if value or value == ""}
        changed = {name: value for name, value in new.sampling.items() if value != self.sampling.get(name)}
        merged: dict[str, Any] = {
            "sampling": self.sampling | new.sampling,
            "template_args": self.template_args | new.template_args,
            "overrides": changed,
        }
        return replace(self, **stated | merged)

    def differences(self, new: "Settings") -> list[str]:
        before, after = ({**vars(settings), "sampling": None, **settings.sampling} for settings in (self, new))
        return describe_changes(before, after)


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, [], {}) else f"{value!r:.60}"

    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [f"{name} was {shown(before.get(name))} and is now {shown(after.get(name))}" for name in names]


@dataclass(frozen=True)
class ModelIdentity:
    weights: str  # the fingerprint of the files, wherever they are
    quantize: str | None
    tokenizer: str  # a digest of the vocabulary and the chat template
    lora: dict[str, str] = field(default_factory=dict)  # adapters' digests by name; the one for every row has none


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
    version: int = 1  # version 1 does not store it
    pooling: str | None = None  # how it embeds, which the model's name and files outside its fingerprint may decide

    @property
    def positions(self) -> range:
        return shard_positions(self.rows, self.shard, self.shards)

    @classmethod
    def from_json(cls, values: Any) -> "Job":
        """Raises TypeError or ValueError for anything that `dataclasses.asdict` did not make of a Job."""
        job = _typed(cls, values)
        if not (0 <= job.shard < job.shards and 0 < job.rows < MAX_ROWS and 0 <= job.rounds < MAX_ROWS):
            raise ValueError
        if not 1 <= job.version <= VERSION:
            raise ValueError
        return job


def shard_positions(rows: int, shard: int, shards: int) -> range:
    """Neighbours stay together, since they are the rows most likely to share a prefix."""
    return range(rows * shard // shards, rows * (shard + 1) // shards)


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):  # always with None
        return None if value is None else _typed(typing.get_args(kind)[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        stored = [field for field in fields(kind) if field.name in value]  # older states lack the later ones
        return kind(**{field.name: _typed(field.type, value[field.name]) for field in stored})
    if type(value) is not (typing.get_origin(kind) or kind):
        raise TypeError
    return value
