"""Arguments as a JSON object."""

import json

from jaxinfer.grammar.arguments.members import ONLY_IN_ORDER, Arguments, listed
from jaxinfer.grammar.cases import TooManyCases, cases, types_of
from jaxinfer.grammar.patterns import literal
from jaxinfer.grammar.relax import BLANK, json_rule
from jaxinfer.text.schema import Node, Schema, walk

# Beyond either, what is nested keeps the schema's order.
_MAX_DEPTH = 8
_MAX_VALUES = 1024

_GAP = f"/{BLANK}/?"
_COMMA = f'{_GAP} "," {_GAP}'
_JSON_NAME = r'/"[^"\\\x00-\x1f]*"/'


class JsonArguments(Arguments):
    def expression(self) -> str:
        return self._json_value({key: value for key, value in self._root.items() if key != "$defs"}, 0)

    def _json_value(self, schema: Schema, depth: int) -> str:
        schema = {} if schema is True else schema
        assert isinstance(schema, dict)
        if (key := json.dumps(schema)) in self._values:
            return self._values[key]
        has_order = any(len(listed(node)) > 1 or "allOf" in node for node in walk(self._root, schema))
        has_order |= bool(listed(schema)) and schema.get("additionalProperties", False) is not False
        if not has_order or depth > _MAX_DEPTH or len(self._values) > _MAX_VALUES:
            return self._in_order(schema)
        try:
            options = cases(self._root, schema)
        except TooManyCases:
            return self._in_order(schema)
        name = self._values[key] = self._rules.new_name("value")  # before its body, which may refer to it
        self._rules.add(f"{name}: " + " | ".join(self._json_case(case, depth) for case in options))
        return name

    def _json_case(self, case: Node, depth: int) -> str:
        types = types_of(case)
        if "object" in types and listed(case) and not case.keys() & ONLY_IN_ORDER:
            kind, own = "object", self._json_object(case, depth)
        elif "array" in types and "items" in case and not case.keys() & {"prefixItems", "allOf", "enum"}:
            kind, own = "array", self._json_array(case, depth)
        else:
            return self._in_order(case)
        # Who lists properties and names no type means an object.
        others = sorted(types - {kind}) if "type" in case else []
        return f"{own} | {self._in_order(case | {'type': others})}" if others else own

    def _json_object(self, case: Node, depth: int) -> str:
        def member(name: str, schema: Schema) -> str:
            return f'{name} {_GAP} ":" {_GAP} {self._json_value(schema, depth + 1)}'

        names = {name: literal(json.dumps(name, ensure_ascii=False)) for name in listed(case)}
        members = {name: member(names[name], schema) for name, schema in self._possible(case).items()}
        others = self._other_properties(case)
        other = member(self._other_name(_JSON_NAME, names), others) if others is not False else None
        inside = self._any_order(members, case.get("required", []), other, _COMMA)
        return f'"{{" {_GAP} {inside} {_GAP} "}}"'

    def _json_array(self, case: Node, depth: int) -> str:
        fewest, most = case.get("minItems", 0), case.get("maxItems")
        if most == 0 or (most is not None and most < fewest) or self._is_impossible(case["items"]):
            return self._in_order(case | {"type": ["array"]})
        item = self._json_value(case["items"], depth + 1)
        more = f"({_COMMA} {item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
        return f'"[" {_GAP} ({item} {more} {_GAP}){"" if fewest else "?"} "]"'

    def _in_order(self, schema: Node) -> str:
        return self._rules.define("json", json_rule(self._root, schema))
