"""A schema as far as llguidance can enforce it. What is left out is checked when the answer is finished."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from jaxinfer.errors import InputError
from jaxinfer.grammar import matcher, patterns
from jaxinfer.grammar.cases import are_exclusive, cases
from jaxinfer.text.schema import COMBINERS, NUMBER_LIMITS, Node, children, flatten, parts, standalone, walk

# llguidance follows references and properties by recursion, and a stack overflow ends the process.
MAX_REFERENCE_LEVELS = 1024
MAX_PROPERTY_NAMES = 8192
MAX_OPTIONAL_PROPERTIES = 1024  # of one object; a token's work grows with their square

# Enough for one line or for indentation. Without a bound, a model can fill its whole reply with blank space.
BLANK = r" |\n[ \t]{0,32}"

# What llguidance never enforces, each with the keywords that mean nothing without it.
_UNSUPPORTED = {
    "uniqueItems": (),
    "contains": ("minContains", "maxContains"),
    "unevaluatedItems": (),
    "propertyNames": (),
    "unevaluatedProperties": (),
    "dependentSchemas": (),
    "not": (),
    "if": ("then", "else"),
}
# What it enforces in some company and not in other, the cheapest to lose first.
_DOUBTFUL = ["minProperties", "maxProperties", "multipleOf", "maxItems", "minItems", "maxLength", "minLength"]
_DOUBTFUL += [*NUMBER_LIMITS[:4], "patternProperties", "pattern", "format", "allOf", "$ref", "anyOf"]
_NAMES_FOR_USERS = {"dependentSchemas": "dependentRequired, dependentSchemas or dependencies"}
_NEAREST_FORMATS = {"url": "uri", "guid": "uuid", **{f"uuid{version}": "uuid" for version in range(1, 9)}}


class Relaxed(NamedTuple):
    whole: Node  # both flattened, and shared between requests
    enforced: Node
    keywords: frozenset[str]  # those that `enforced` lacks somewhere


def relax(schema: Node) -> Relaxed:
    """Raises InputError for a schema that is faulty, too large or that nothing satisfies."""
    return _relax_text(json.dumps(schema))


def json_rule(root: Node, schema: Node) -> str:
    """Lark for JSON that follows a part of `root`, with its properties in the schema's order."""
    return "%json " + json.dumps(standalone(root, schema) | {"x-guidance": {"whitespace_pattern": BLANK}})


@lru_cache(256)
def _relax_text(text: str) -> Relaxed:
    whole, fault = flatten(json.loads(text))
    if fault:
        raise InputError(fault)
    _check_size(whole)
    enforced, keywords = json.loads(json.dumps(whole)), set()
    overlapping = any("oneOf" in node and not are_exclusive(whole, node) for node in walk(whole, whole))
    for node in walk(enforced, enforced):
        _restate(enforced, node)
        keywords |= _drop_unsupported(enforced, node)
    _close_objects(enforced)
    doubtful = _doubtful_to_drop(enforced)
    keywords |= {*doubtful, *(["oneOf"] if overlapping else [])}
    if keywords:
        _check_checkable(whole)
    return Relaxed(whole, _without(enforced, doubtful), frozenset(_NAMES_FOR_USERS.get(key, key) for key in keywords))


def _restate(root: Node, node: Node) -> None:
    """Says the same in the keywords that llguidance has. Only a `oneOf` may come to allow more."""
    if "oneOf" in node:
        if "anyOf" in node:
            node.setdefault("allOf", []).append({"anyOf": node.pop("anyOf")})
        node["anyOf"] = node.pop("oneOf")
    if node.get("uniqueItems") is False or node.get("maxItems", 2) < 2:
        node.pop("uniqueItems", None)
    if "unevaluatedProperties" in node and not node.keys() & {*COMBINERS, "$ref", "if", "dependentSchemas"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if "propertyNames" in node and len(names := cases(root, node["propertyNames"])) == 1:
        rule = {key: value for key, value in names[0].items() if (key, value) != ("type", ["string"])}
        is_record = not node.get("properties") and not node.get("patternProperties")
        values = node.get("additionalProperties", True)
        if is_record and rule.keys() == {"enum"}:
            listed = [name for name in rule["enum"] if isinstance(name, str)]
            node |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
        elif is_record and rule.keys() == {"pattern"}:
            node |= {"patternProperties": {rule["pattern"]: values}, "additionalProperties": False}
        elif rule:
            return
        del node["propertyNames"]


def _drop_unsupported(root: Node, node: Node) -> set[str]:
    """Takes out of one node what llguidance cannot enforce whatever is around it, and names it."""
    dropped = node.keys() & _UNSUPPORTED
    if "properties" in node and "additionalProperties" not in node:
        # A condition may ask for further properties, and closing the object must leave room for them.
        for part in parts(root, *children(node, ("then", "else", "dependentSchemas"))):
            for name in *part.get("properties", ()), *part.get("required", ()):
                node["properties"].setdefault(name, True)
    for key, companions in _UNSUPPORTED.items():
        for each in key, *companions:
            node.pop(each, None)
    for key in NUMBER_LIMITS:
        if key in node and not matcher.compiles("%json " + json.dumps({"type": "number", key: node[key]})):
            dropped.add(key)
            del node[key]
    if "format" in node and node["format"] not in patterns.FORMATS:
        name = node.pop("format")
        node |= {"format": _NEAREST_FORMATS[name]} if name in _NEAREST_FORMATS else {}
        dropped |= {f"format {name!r:.40}"} if "string" in node.get("type", ["string"]) else set()
    if "pattern" in node and not _string_compiles(node):
        dropped.add("pattern")
        node["pattern"] = patterns.without_lookaround(node["pattern"])
        if not _string_compiles(node):
            del node["pattern"]
    return dropped


def _string_compiles(node: Node) -> bool:
    string = {key: node[key] for key in ("pattern", "format", "minLength", "maxLength") if key in node}
    return matcher.compiles("%json " + json.dumps({"type": "string", **string}))


def _close_objects(root: Node) -> None:
    """Objects take only the properties they list, unless they say otherwise: models ramble in others."""
    nodes = list(walk(root, root))
    if any("allOf" in n or (n.keys() & {"properties", "required"} and n.keys() & {"anyOf", "$ref"}) for n in nodes):
        return  # one object's properties are spread over several schemas
    for node in nodes:
        listed = node.get("properties")
        if listed and set(node.get("required", [])) <= set(listed) and "minProperties" not in node:
            node.setdefault("additionalProperties", False)


def _doubtful_to_drop(root: Node) -> list[str]:
    """Few of the doubtful keywords, without which the schema compiles."""

    def fault(dropped: Iterable[str]) -> str | None:
        rest = _without(root, dropped)
        return matcher.compile_fault(json_rule(rest, rest))

    if not (cause := fault([])):
        return []
    present = {key for node in walk(root, root) for key in node}
    dropped: list[str] = []
    for key in () if "Unsatisfiable" in cause else filter(present.__contains__, _DOUBTFUL):
        dropped.append(key)
        if not fault(dropped):
            for earlier in dropped[:-1]:
                if not fault(fewer := [each for each in dropped if each != earlier]):
                    dropped = fewer
            return dropped
    raise InputError(cause)


def _without(root: Node, keywords: Iterable[str]) -> Node:
    """Of `$ref` and `allOf`, what is given up is the merging: the first of the parts stands for them all."""
    if not (keywords := set(keywords)):
        return root
    root = json.loads(json.dumps(root))
    for node in walk(root, root):
        if "patternProperties" in keywords & node.keys():
            node["additionalProperties"] = True
        if "allOf" in keywords & node.keys():
            node["allOf"] = node["allOf"][:1]
        for merging in keywords & node.keys() & {"$ref", "allOf"}:
            for key in node.keys() - {merging, "$defs"} if merging in node else ():
                del node[key]
        for key in keywords - {"$ref", "allOf"}:
            node.pop(key, None)
    return root


def _check_size(root: Node) -> None:
    names: set[str] = set()
    for node in walk(root, root):
        names.update(node.get("properties", ()), node.get("required", ()))
        if (optional := len(node.get("properties", {}).keys() - node.get("required", []))) > MAX_OPTIONAL_PROPERTIES:
            raise InputError(
                f"an object has {optional:,} optional properties, and the limit is {MAX_OPTIONAL_PROPERTIES:,}; "
                "group them in smaller objects"
            )
    if len(names) > MAX_PROPERTY_NAMES:
        raise InputError(f"it names {len(names):,} properties, and the limit is {MAX_PROPERTY_NAMES:,}")
    if (levels := _reference_levels(root)) > MAX_REFERENCE_LEVELS:
        raise InputError(
            f"its references could nest {levels:,} levels deep, and the limit is {MAX_REFERENCE_LEVELS:,}; "
            "use fewer definitions"
        )


def _reference_levels(root: Node) -> int:
    """A bound on the nesting through references: a path follows each one once, from the deepest place that has it."""
    deepest: dict[str, int] = {}
    pending = [(root, 1), *((definition, 3) for definition in root["$defs"].values())]
    for node, depth in pending:
        if isinstance(node, dict):
            if "$ref" in node:
                deepest[node["$ref"]] = max(depth, deepest.get(node["$ref"], 0))
            pending += [(child, depth + 1) for child in children(node)]
    return sum(deepest.values())


def _check_checkable(root: Node) -> None:
    """Refuses now what the check of the finished answer would stumble over."""
    nodes = list(walk(root, root))
    for node in nodes:
        for pattern in *node.get("patternProperties", ()), *([node["pattern"]] if "pattern" in node else []):
            try:
                patterns.is_found(pattern, "", seconds=1)
            except (ValueError, TimeoutError) as error:
                raise InputError(str(error)) from None
    if all(any(key in node for node in nodes) for key in ("unevaluatedProperties", "patternProperties")):
        # jsonschema would match those patterns without a limit on the time.
        raise InputError("unevaluatedProperties cannot be checked beside patternProperties; use additionalProperties")
