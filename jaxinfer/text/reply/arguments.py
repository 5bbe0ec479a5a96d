"""A tool call's arguments: strict JSON, and the types that the tool's schema asks for."""

import json
from typing import Any

from jaxinfer.text.schema import TYPE_NAMES, Node, flatten, parts

MAX_DEPTH = 64
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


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
    root = flatten(schema if isinstance(schema, dict) else {}).root
    return {
        name: _typed(value, _allowed_types(root, name), raw) if isinstance(value, str) else value
        for name, value in arguments.items()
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
    kind = TYPE_NAMES[type(value)]
    if kind == "number" and "number" not in allowed and "integer" in allowed and value.is_integer():
        return int(value)
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _allowed_types(root: Node, name: str) -> set[str]:
    """Empty if the schema does not say."""
    objects = list(parts(root, root))
    schemas = [node["properties"][name] for node in objects if name in node.get("properties", ())]
    schemas = schemas or [
        schema
        for node in objects
        for schema in (node.get("additionalProperties", True), *node.get("patternProperties", {}).values())
    ]
    types: set[str] = set()
    for node in parts(root, *schemas):
        types.update(node.get("type", ()), (TYPE_NAMES[type(value)] for value in node.get("enum", ())))
    return types
