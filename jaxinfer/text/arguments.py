"""A tool call's arguments: strict JSON, and the types that the tool's schema asks for."""

import json
from typing import Any

MAX_DEPTH = 64
_MAX_SCHEMA_NODES = 256  # visited per parameter; references may form a cycle
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def read_json(text: str, at: int, *, whole: bool = False) -> tuple[Any, int]:
    """The JSON value at `at` and its end. Raises ValueError unless it can be written back as valid UTF-8 JSON."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if whole and end < len(text):
        raise ValueError("more text follows the value")
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [child for group in groups for child in group]):
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            return value, end
    raise ValueError("nested too deeply")


def typed_arguments(arguments: dict[str, Any], schema: Any, *, raw: bool) -> dict[str, Any]:
    """Turns strings into the types that `schema` allows. `raw` strings come from XML, where no value has quotes."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    properties = properties if isinstance(properties, dict) else {}
    return {
        key: _typed(value, _allowed_types(properties.get(key), schema), raw) if isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _typed(text: str, allowed: set[str], raw: bool) -> Any:
    if allowed == {"string"} or (not raw and (not allowed or "string" in allowed)):
        return text
    bare = text.strip()
    try:
        value, _ = read_json(
            bare if not allowed or "string" in allowed else _PYTHON_WORDS.get(bare, bare), 0, whole=True
        )
    except ValueError:
        return text
    kind = _TYPE_NAMES.get(type(value), "null")
    if kind == "number" and "number" not in allowed and "integer" in allowed and value.is_integer():
        return int(value)
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    nodes = [schema]
    for _ in range(_MAX_SCHEMA_NODES):
        if not nodes:
            break
        if not isinstance(node := nodes.pop(), dict):
            continue
        stated = node.get("type")
        types.update(kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str))
        values = [*_list(node.get("enum")), *([node["const"]] if "const" in node else [])]
        types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
        if node.get("nullable") is True:
            types.add("null")
        nodes += [part for key in ("anyOf", "oneOf", "allOf") for part in _list(node.get(key))]
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            nodes.append(target)
    return types


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
