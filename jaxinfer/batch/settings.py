"""What a job asks of every row."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat.messages import plain

DEFAULT_MAX_TOKENS = 1024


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

    def __post_init__(self) -> None:
        for name in ("template", "system"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r:.60}")
        if not isinstance(self.template_args, dict):
            raise InputError(f"template_args must be a dict, not {self.template_args!r:.60}")
        if not isinstance(self.keep, list) or not all(isinstance(name, str) for name in self.keep):
            raise InputError(f"keep must be a list of field names, not {self.keep!r:.60}")
        if self.raw and (self.system is not None or self.template_args):
            raise InputError("raw skips the chat template, so system and template_args cannot apply")

    @classmethod
    def given(cls, params: Any, template: Any, system: Any, raw: Any, template_args: Any, keep: Any) -> "Settings":
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"params must be a SamplingParams, not {params!r:.60}")
        if isinstance(template_args, Mapping):
            dated = {name: v.isoformat() if hasattr(v, "isoformat") else v for name, v in template_args.items()}
            template_args = plain(dated)
        keep = [keep] if isinstance(keep, str) else list(keep) if isinstance(keep, tuple) else keep
        settings = cls((params or SamplingParams()).to_dict(), template, system, bool(raw), template_args or {}, keep)
        return cls(**json.loads(json.dumps(asdict(settings))))

    @property
    def params(self) -> SamplingParams:
        return SamplingParams.from_dict({"seed": 0, "max_tokens": DEFAULT_MAX_TOKENS, **self.sampling})

    def complete(self) -> "Settings":
        """With the job's defaults written out, so that a later change to them does not reach a stored job."""
        return replace(self, sampling=json.loads(json.dumps(self.params.to_dict())))

    def amended(self, new: "Settings") -> "Settings":
        """For a redo: whatever `new` leaves unset stays as it is."""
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
