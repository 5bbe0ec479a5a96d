"""Takes checked values out of a request's JSON."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.sampling_params import describe_unknown_field
from jaxinfer.sources.files import parse_json

Json = dict[str, Any]
_MAX_FIELDS = 256
_MISSPELT = 0.88  # likeness to a known name
_KINDS = {bool: "true or false", dict: "an object", list: "a list", str: "text"}


def read_body(data: bytes) -> Json:
    try:
        return parse_json(data.decode("utf-8-sig"), "the request body", InputError)
    except UnicodeDecodeError as error:
        raise InputError(f"the request body is not UTF-8 (byte {error.start})") from None


def stated(body: Json) -> Json:
    """A null is the same as an absent field."""
    if len(body) > _MAX_FIELDS:
        raise InputError(f"the request has {len(body)} fields; the limit is {_MAX_FIELDS}")
    return {name: value for name, value in body.items() if value is not None}


def typed(values: Json, name: str, kind: type, default: Any) -> Any:
    if values.get(name) is None:
        return default
    if not isinstance(values[name], kind):
        raise InputError(f"{name} must be {_KINDS[kind]}, not {values[name]!r:.60}")
    return values[name]


def required(values: Json, name: str, kind: type, where: str) -> Any:
    if not isinstance(values.get(name), kind):
        raise InputError(f"{where} needs {name} as {_KINDS[kind]}, not {values.get(name)!r:.60}")
    return values[name]


def objects(items: Any, where: str) -> Iterator[tuple[Json, str]]:
    """Each object of a list, with its name for error messages."""
    if not isinstance(items, list):
        raise InputError(f"{where} must be a list of objects, not {items!r:.60}")
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise InputError(f"{where}[{index}] must be an object, not {item!r:.60}")
        yield item, f"{where}[{index}]"


def unknown_fields(names: Iterable[str], known: Collection[str]) -> list[str]:
    """Those that can be ignored, for the caller to report. A misspelt one raises."""
    unknown = sorted(name for name in names if name not in known)
    for name in unknown:
        if difflib.get_close_matches(name[:60].lower(), known, n=1, cutoff=_MISSPELT):
            raise InputError(describe_unknown_field(name, known))
    return [name[:60] for name in unknown]
