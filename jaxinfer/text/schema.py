"""JSON Schemas of any draft, brought into one form. This is the only place that resolves a `$ref`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

Node = dict[str, Any]
Schema = Node | bool

MAX_SCHEMA_DEPTH = 60  # schemas within schemas; llguidance reads JSON of 128 levels
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
TYPE_NAMES[type(None)] = "null"
NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
COMBINERS = ("allOf", "anyOf", "oneOf")

_ONE_SCHEMA: tuple[str, ...] = ("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames")
_ONE_SCHEMA += ("unevaluatedProperties", "not", "if", "then", "else")
_LISTED_SCHEMAS = (*COMBINERS, "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_ABOUT_THE_SAME_VALUE = (*COMBINERS, "not", "if", "then", "else", "dependentSchemas")
_COUNTS = [end + counted for end in ("min", "max") for counted in ("Length", "Items", "Properties", "Contains")]
# Every keyword that constrains a value, with the types that it takes.
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, dict | bool),
    **dict.fromkeys((*_LISTED_SCHEMAS, "type", "enum", "required"), list),
    **dict.fromkeys(_NAMED_SCHEMAS, dict),
    **dict.fromkeys(NUMBER_LIMITS, int | float),
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "uniqueItems": bool,
}


class Flattened(NamedTuple):
    """`root` follows draft 2020-12, without annotations. Its `$ref`s all point into its own `$defs`.

    `type` is a list, `const` is an `enum`, and `dependentRequired` is `dependentSchemas`. Callers share it unchanged.
    """

    root: Node
    fault: str | None  # the first thing that is wrong with the schema; `root` leaves those parts out


def flatten(schema: Node) -> Flattened:
    return _flatten_text(json.dumps(schema))


def target(root: Node, reference: str) -> Schema:
    return root["$defs"][reference.removeprefix("#/$defs/")]


def children(node: Node, keywords: tuple[str, ...] = (*_ONE_SCHEMA, *_LISTED_SCHEMAS, *_NAMED_SCHEMAS)) -> list[Schema]:
    found: list[Schema] = []
    for key, value in node.items():
        if key in keywords:
            found += value.values() if key in _NAMED_SCHEMAS else value if key in _LISTED_SCHEMAS else [value]
    return found


def walk(root: Node, *starts: Schema, below: Callable[[Node], list[Schema]] = children) -> Iterator[Node]:
    """Each schema that can be reached from `starts`, once. A node may be changed before its children are read."""
    pending, seen = list(starts), {}
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen[id(node)] = node
            yield node
            pending += below(node)
            pending += [target(root, node["$ref"])] if "$ref" in node else []


def parts(root: Node, *schemas: Schema) -> Iterator[Node]:
    """`schemas`, and those that they are built from or are a choice of."""
    return walk(root, *schemas, below=lambda node: children(node, COMBINERS))


def standalone(root: Node, schema: Node) -> Node:
    """A part of `root`, with the definitions that it needs."""
    references = (node["$ref"] for node in walk(root, schema) if "$ref" in node)
    return schema | {"$defs": {name.removeprefix("#/$defs/"): target(root, name) for name in references}}


@lru_cache(256)
def _flatten_text(text: str) -> Flattened:
    return _Flattener(json.loads(text)).run()


class _Flattener:
    def __init__(self, schema: Node) -> None:
        from referencing import Registry
        from referencing.jsonschema import DRAFT7, DRAFT202012, specification_with

        usual = DRAFT7 if "definitions" in schema else DRAFT202012
        self._draft = specification_with(str(schema.get("$schema")), default=usual)
        self._schema = schema
        resource = self._draft.create_resource(schema)
        address = next((schema[key] for key in ("$id", "id") if isinstance(schema.get(key), str)), "").rstrip("#")
        self._top = Registry().with_resource(address, resource).resolver(address)  # it fetches nothing
        self._targets: list[tuple[str, Any]] = []  # by number: a reference as it was written, and what it resolves to
        self._numbers: dict[int, int] = {}  # by the identity of the target
        self._faults: list[str] = []

    def run(self) -> Flattened:
        root = self._copy(self._schema, self._top, 0)
        definitions = {}
        for number, (_, resolved) in enumerate(self._targets):  # the list grows meanwhile
            definitions[str(number)] = self._copy(resolved.contents, resolved.resolver, 0)
        self._find_circle(definitions)
        root = root if isinstance(root, dict) else {"allOf": [root]}
        return Flattened(root | {"$defs": definitions}, self._faults[0] if self._faults else None)

    def _copy(self, schema: Any, resolver: Any, depth: int) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._faults.append(f"{schema!r:.40} stands where a schema belongs")
            return True
        if depth > MAX_SCHEMA_DEPTH:
            self._faults.append(f"it nests deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
            return True
        if depth:
            with suppress(AttributeError, TypeError, ValueError):  # an id that is no address
                resolver = resolver.in_subresource(self._draft.create_resource(schema))
        node: Node = {}
        for key, value in _in_latest_draft(schema).items():
            if key not in _KEYWORDS:
                continue
            if not _is_well_formed(key, value):
                self._faults.append(f"{key} cannot be {value!r:.40}")
            elif key in _ONE_SCHEMA:
                node[key] = self._copy(value, resolver, depth + 1)
            elif key in _LISTED_SCHEMAS:
                node[key] = [self._copy(each, resolver, depth + 1) for each in value]
            elif key in _NAMED_SCHEMAS:
                node[key] = {name: self._copy(each, resolver, depth + 1) for name, each in value.items()}
            elif key != "$ref":
                node[key] = value
            elif (number := self._resolve(value, resolver)) is not None:
                node[key] = f"#/$defs/{number}"
        return False if node.get("not") in ({}, True) else node

    def _resolve(self, reference: str, resolver: Any) -> int | None:
        from referencing.exceptions import Unresolvable

        for scope in resolver, self._top:  # authors give a part an id and still mean the whole document by "#"
            with suppress(Unresolvable, AttributeError, TypeError, ValueError):
                resolved = scope.lookup(reference)
                number = self._numbers.setdefault(id(resolved.contents), len(self._targets))
                if number == len(self._targets):
                    self._targets.append((reference, resolved))
                return number
        self._faults.append(f"the $ref {reference!r:.120} leads nowhere; put its target into this schema's $defs")
        return None

    def _find_circle(self, definitions: dict[str, Schema]) -> None:
        def references(schema: Schema) -> Iterator[str]:
            if isinstance(schema, dict):
                yield from [schema["$ref"].removeprefix("#/$defs/")] if "$ref" in schema else []
                for child in children(schema, _ABOUT_THE_SAME_VALUE):
                    yield from references(child)

        try:
            TopologicalSorter({name: list(references(schema)) for name, schema in definitions.items()}).prepare()
        except CycleError as error:
            reference, _ = self._targets[int(error.args[1][0])]
            self._faults.append(
                f"the $ref {reference!r:.120} leads back to itself and so describes no value; a schema may refer to "
                "itself only within a property or an item"
            )


def _is_well_formed(key: str, value: Any) -> bool:
    if not isinstance(value, _KEYWORDS[key]):
        return False
    if key == "type":
        return all(name in TYPE_NAMES.values() for name in value)
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key in _COUNTS or key in NUMBER_LIMITS:
        return not isinstance(value, bool) and (value > 0 if key == "multipleOf" else key not in _COUNTS or value >= 0)
    return True


def _in_latest_draft(schema: Node) -> Node:
    """One level of a schema, with the spellings of older drafts, OpenAPI and other languages' encoders replaced."""
    node = {key: value for key, value in schema.items() if value is not None or key == "const"}
    node |= {key: {} for key in _NAMED_SCHEMAS if node.get(key) == []}
    node |= {key: int(node[key]) for key in _COUNTS if isinstance(node.get(key), float) and node[key].is_integer()}
    for key in "$dynamicRef", "$recursiveRef":
        if key in node:
            node.setdefault("$ref", node[key])
    if "const" in node:
        node["enum"] = [node["const"]]
    if (kind := node.pop("type", "any")) != "any":
        node["type"] = [kind.lower()] if isinstance(kind, str) else kind
    if node.get("nullable") is True:
        for key, null in ("type", "null"), ("enum", None):
            if isinstance(node.get(key), list) and null not in node[key]:
                node[key] = [*node[key], null]
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(listed := node.get("properties"), dict) and isinstance(required := node.get("required", []), list):
        marked = [name for name, each in listed.items() if isinstance(each, dict) and each.get("required") is True]
        node |= {"required": required + marked} if marked else {}
    for key in "dependencies", "dependentRequired":
        if isinstance(node.get(key), dict) and isinstance(known := node.get("dependentSchemas", {}), dict):
            more = {name: {"required": need} if isinstance(need, list) else need for name, need in node[key].items()}
            node["dependentSchemas"] = known | {
                name: {"allOf": [known[name], need]} if name in known else need for name, need in more.items()
            }
    return node
