"""The sampling settings that a model's authors recommend."""

from collections.abc import Callable
from typing import Any

from jaxinfer.errors import warn_once
from jaxinfer.sources.files import read_json
from jaxinfer.sources.layout import Source

# SamplingParams' name, which is also generation_config.json's: GGUF's key, and the values that make sense.
_SETTINGS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("general.sampling.temp", lambda value: 0 <= value <= 100),
    "top_k": ("general.sampling.top_k", lambda value: -1 <= value < 1 << 31 and value == int(value)),
    "top_p": ("general.sampling.top_p", lambda value: 0 < value <= 1),
    "min_p": ("general.sampling.min_p", lambda value: 0 <= value <= 1),
    "typical_p": ("general.sampling.typical_p", lambda value: 0 < value <= 1),
    "repetition_penalty": ("general.sampling.penalty_repeat", lambda value: 0 < value <= 100),
}


def sampling_defaults(source: Source) -> dict[str, Any]:
    """The values that the model states, under SamplingParams' names. A `top_k` of 0 means no limit."""
    if source.folder is None:
        stated = {name: source.metadata.get(key) for name, (key, _) in _SETTINGS.items()}
    else:
        path = source.folder / "generation_config.json"
        stated = read_json(path) if path.exists() else {}
        if stated.get("do_sample") is False:
            stated["temperature"] = 0.0
    defaults: dict[str, Any] = {}
    for name, (_, is_valid) in _SETTINGS.items():
        value = stated.get(name)
        if value is None:
            continue
        if type(value) in (int, float) and is_valid(value):
            # Six digits undo GGUF's float32, so both formats give 0.6 and not 0.6000000238.
            defaults[name] = max(int(value), 0) if name == "top_k" else float(f"{value:.6g}")
        else:
            warn_once(f"{source.name} recommends {name}={value!r:.40}, which is not valid and is ignored")
    return defaults


def sampling_metadata(source: Source) -> dict[str, Any]:
    """The same as GGUF keys."""
    return {_SETTINGS[name][0]: value for name, value in sampling_defaults(source).items()}
