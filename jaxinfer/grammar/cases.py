"""A flattened schema as a plain list of the cases that it allows, without `$ref`, `anyOf` or `oneOf`."""

import json
from itertools import combinations, product
from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.text.schema import TYPE_NAMES, Node, Schema, target

MAX_CASES = 4096  # of one value
_MAX_MERGES = 50_000
_OBJECT_KEYWORDS = {"properties", "additionalProperties", "patternProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems"}


class TooManyCases(InputError):
    def __init__(self) -> None:
        super().__init__(f"a schema's alternatives multiply to more than {MAX_CASES:,} forms; offer fewer or simpler")


def cases(root: Node, schema: Schema) -> list[Node]:
    """A `oneOf` is read as an `anyOf`. Where two parts cannot be merged exactly, the case keeps them in an `allOf`."""
    merges = 0

    def expand(schema: Schema) -> list[Node]:
        nonlocal merges
        if isinstance(schema, bool):
            return [{}] if schema else []
        choices = [[target(root, schema["$ref"])]] if "$ref" in schema else []
        choices += [[part] for part in schema.get("allOf", [])]
        choices += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        found = [{key: schema[key] for key in schema if key not in ("$ref", "$defs", "allOf", "anyOf", "oneOf")}]
        for options in choices:
            others = [case for option in options for case in expand(option)]
            merges += 1 + len(found) * len(others)
            if len(found) * len(others) > MAX_CASES or merges > _MAX_MERGES:
                raise TooManyCases
            found = [_merged(case, other) for case, other in product(found, others)]
            found = [case for case in found if types_of(case)]
        return found

    try:
        return expand(schema)
    except RecursionError:
        raise TooManyCases from None


def types_of(case: Node) -> set[str]:
    """With "number" comes "integer"."""
    types = set(case.get("type", TYPE_NAMES.values()))
    types |= {"integer"} if "number" in types else set()
    if "enum" in case:
        types &= {TYPE_NAMES[type(_whole(value))] for value in case["enum"]}
    return types


def are_exclusive(root: Node, node: Node) -> bool:
    """Whether it is certain that no value fits two of the options of the node's `oneOf`."""
    shared = {key: value for key, value in node.items() if key not in ("oneOf", "$defs")}
    comparisons = 0

    def disjoint(first: list[Node], second: list[Node], depth: int) -> bool:
        nonlocal comparisons
        if (comparisons := comparisons + len(first) * len(second)) > _MAX_MERGES:
            raise TooManyCases
        return all(cases_disjoint(a, b, depth) for a, b in product(first, second))

    def cases_disjoint(a: Node, b: Node, depth: int) -> bool:
        both = _merged(a, b)
        if types_of(both) != {"object"} or depth > 2:
            return not types_of(both)
        return any(
            disjoint(cases(root, property_of(a, name)), cases(root, property_of(b, name)), depth + 1)
            for name in both.get("required", [])
        )

    try:
        options = [cases(root, shared | {"oneOf": [option]}) for option in node["oneOf"]]
        if all("enum" in case for option in options for case in option):
            values = [{_key(value) for case in option for value in case["enum"]} for option in options]
            if len(set().union(*values)) == sum(map(len, values)):
                return True
        return all(disjoint(first, second, 0) for first, second in combinations(options, 2))
    except TooManyCases:
        return False


def _merged(a: Node, b: Node) -> Node:
    """The case that allows what both do, or more if it has an `allOf`."""
    both, exact = a | b, "allOf" not in a or "allOf" not in b
    for key in a.keys() & b.keys() - _OBJECT_KEYWORDS - _ARRAY_KEYWORDS - {"allOf"}:
        if key == "type":
            both[key] = sorted(types_of({key: a[key]}) & types_of({key: b[key]}))
        elif key == "enum":
            allowed = set(map(_key, b[key]))
            both[key] = [value for value in a[key] if _key(value) in allowed]
        elif key == "required":
            both[key] = list(dict.fromkeys(a[key] + b[key]))
        elif key.startswith(("min", "exclusiveMin")):
            both[key] = max(a[key], b[key])
        elif key.startswith(("max", "exclusiveMax")):
            both[key] = min(a[key], b[key])
        else:
            exact &= a[key] == b[key]
    if a.keys() & _OBJECT_KEYWORDS and b.keys() & _OBJECT_KEYWORDS:
        names = a.get("properties", {}) | b.get("properties", {})
        both["properties"] = {name: _all_of(property_of(a, name), property_of(b, name)) for name in names}
        if both.pop("patternProperties", None):
            both["additionalProperties"], exact = True, False
        elif "additionalProperties" in both:
            both["additionalProperties"] = _all_of(*(side.get("additionalProperties", True) for side in (a, b)))
    if a.keys() & _ARRAY_KEYWORDS and b.keys() & _ARRAY_KEYWORDS:
        if both.pop("prefixItems", None):
            both["items"], exact = True, False
        else:
            both["items"] = _all_of(a.get("items", True), b.get("items", True))
    return both if exact else both | {"allOf": [a, b]}


def property_of(case: Node, name: str) -> Schema:
    others = True if case.get("patternProperties") else case.get("additionalProperties", True)
    return case.get("properties", {}).get(name, others)


def _all_of(a: Schema, b: Schema) -> Schema:
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else {"allOf": [a, b]}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(value: Any) -> str:
    return json.dumps(_whole(value), sort_keys=True)
