"""Lark for a tool's arguments, as JSON or as XML tags.

llguidance writes an object's properties in the schema's order, so a model that begins with the second could never go
back to the first. These rules take them in any order.
"""

import json

from jaxinfer.errors import InputError
from jaxinfer.grammar import check, matcher, patterns
from jaxinfer.grammar.cases import TooManyCases, cases, property_of, types_of
from jaxinfer.grammar.patterns import literal
from jaxinfer.grammar.relax import BLANK, json_rule
from jaxinfer.text.schema import Node, Schema, standalone, walk

MAX_GRAMMAR_CHARACTERS = 1 << 24
_TRACKED = 64  # a rule's parameter has as many bits, each of which says that one property has been written
# Beyond either, what is nested keeps the schema's order.
_MAX_DEPTH = 8
_MAX_VALUES = 1024

_ONLY_IN_ORDER = {"patternProperties", "minProperties", "maxProperties", "allOf", "enum"}
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_GAP = f"/{BLANK}/?"
_COMMA = f'{_GAP} "," {_GAP}'
_JSON_NAME = r'/"[^"\\\x00-\x1f]*"/'
_XML_NAME = r"/<parameter=[^<>\s]+>\n/"
_XML_CLOSE = "\n</parameter>\n"
# With `.*` for "any bytes", llguidance tries every length up to maxLength before it sees that markup rules text out.
_ANY_BYTES = "(/a/ | ~/a/)"
_XML_MARKUP = rf"({_ANY_BYTES} /<\/parameter>|<parameter=|<\/function>/ {_ANY_BYTES})"


class Rules:
    """The lines of a grammar."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = self._characters = 0

    def new_name(self, kind: str) -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def add(self, line: str) -> None:
        self.lines.append(line)
        self._characters += len(line)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"its grammar passes {MAX_GRAMMAR_CHARACTERS:,} characters; offer fewer or simpler tools")

    def define(self, kind: str, body: str) -> str:
        """A name for `body`. A `kind` in capitals makes it one lexeme."""
        if body not in self._names:
            self._names[body] = self.new_name(kind)
            self.add(f"{self._names[body]}: {body}")
        return self._names[body]


class Arguments:
    """Each method returns an expression for a part of `root`, and adds the rules that it refers to."""

    def __init__(self, rules: Rules, root: Node) -> None:
        self._rules, self._root = rules, root
        self._values: dict[str, str] = {}
        self.relaxed: set[str] = set()  # keywords of `root` that the rules do not enforce
        self.is_ambiguous = False  # a bare string may be read back as another type, whose limits it did not follow

    def as_json(self) -> str:
        return self._json_value({key: value for key, value in self._root.items() if key != "$defs"}, 0)

    def as_xml(self) -> str:
        return "(" + " | ".join(map(self._xml_parameters, cases(self._root, self._root))) + ")"

    def _json_value(self, schema: Schema, depth: int) -> str:
        schema = {} if schema is True else schema
        assert isinstance(schema, dict)
        if (key := json.dumps(schema)) in self._values:
            return self._values[key]
        has_order = any(len(_listed(node)) > 1 or "allOf" in node for node in walk(self._root, schema))
        has_order |= bool(_listed(schema)) and schema.get("additionalProperties", False) is not False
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
        if "object" in types and _listed(case) and not case.keys() & _ONLY_IN_ORDER:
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

        names = {name: literal(json.dumps(name, ensure_ascii=False)) for name in _listed(case)}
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

    def _xml_parameters(self, case: Node) -> str:
        self.relaxed |= case.keys() & _ONLY_IN_ORDER
        if odd := [name for name in _listed(case) if name != name.strip() or not name or set(name) & set("<>\n")]:
            raise InputError(f"this model writes a parameter's name in a tag, which cannot hold {odd[0]!r:.80}")
        tags = {name: literal(f"<parameter={name}>\n") for name in _listed(case)}
        members = {name: f"{tags[name]} {self._xml_value(schema)}" for name, schema in self._possible(case).items()}
        others = self._other_properties(case)
        other = f"{self._other_name(_XML_NAME, tags)} {self._xml_value(others)}" if others is not False else None
        return self._any_order(members, case.get("required", []), other, "")

    def _xml_value(self, schema: Schema) -> str:
        """A value with its closing tag. Strings stand bare, and everything else is JSON."""
        options, all_types = [], set()
        for case in cases(self._root, schema):
            types = types_of(case)
            if not case.keys() & {"type", "enum"}:  # its other keywords show what is meant
                types = types - {"string"} if case.keys() - _OF_STRINGS else {"string"}
            all_types |= types
            if "enum" in case:
                options += [literal(text + _XML_CLOSE) for text in self._bare_values(case)]
                continue
            if "string" in types:
                options.append(self._xml_string(case))
            if others := sorted(types - {"string"}):
                options.append(f"{self._json_value(case | {'type': others}, 1)} {literal(_XML_CLOSE)}")
        self.is_ambiguous |= "string" in all_types and bool(all_types - {"string", "null"})
        return self._rules.define("parameter", " | ".join(options))

    def _bare_values(self, case: Node) -> list[str]:
        values = case["enum"]
        if case.keys() - {"enum", "type"}:
            rest = standalone(self._root, {key: value for key, value in case.items() if key != "enum"})
            values = [value for value in values if not check.mismatch(rest, value)]
        elif "type" in case:
            values = [value for value in values if types_of(case | {"enum": [value]})]
        return [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]

    def _xml_string(self, case: Node) -> str:
        self.relaxed |= case.keys() & {"allOf"}
        text = f"/(?s:.){{{case.get('minLength', 0)},{case.get('maxLength', '')}}}/ & ~{_XML_MARKUP}"
        if "format" in case:
            text += " & " + patterns.lark_regex(patterns.FORMATS[case["format"]])
        if "pattern" in case:
            narrower = f"{text} & {patterns.lark_search(case['pattern'])}"
            if matcher.compiles(f"TEXT\nTEXT: ({narrower}) {literal(_XML_CLOSE)}"):
                text = narrower
            else:
                self.relaxed.add("pattern")
        return self._rules.define("TEXT", f"({text}) {literal(_XML_CLOSE)}")

    def _possible(self, case: Node) -> dict[str, Schema]:
        """The listed properties, without the optional ones that can have no value."""
        schemas = {name: property_of(case, name) for name in _listed(case)}
        return {name: schema for name, schema in schemas.items() if not self._is_impossible(schema)}

    def _other_properties(self, case: Node) -> Schema:
        """Unless the schema asks for them there are none: models ramble in them."""
        others = True if case.get("patternProperties") else case.get("additionalProperties", False)
        return False if self._is_impossible(others) else others

    def _is_impossible(self, schema: Schema) -> bool:
        try:
            return all(map(_allows_nothing, cases(self._root, schema)))
        except TooManyCases:
            return False

    def _other_name(self, any_name: str, taken: dict[str, str]) -> str:
        return self._rules.define("NAME", f"{any_name} & ~({' | '.join(taken.values())})" if taken else any_name)

    def _any_order(self, members: dict[str, str], required: list[str], other: str | None, separator: str) -> str:
        """Each required member once, each optional one at most once, and `other` as often as the model likes."""
        rules = self._rules
        required = list(dict.fromkeys(required))
        if not members.keys() >= set(required):
            return rules.define("NOTHING", "/a/ & /b/")
        member = {name: rules.define("member", body) for name, body in members.items()}
        # With too few bits, further required members come first and in order, and further optional ones may repeat.
        fixed = "".join(f"{member.pop(name)} {separator} " for name in required[_TRACKED:])
        names = list(dict.fromkeys([*required[:_TRACKED], *member]))
        tracked, needed = names[:_TRACKED], min(len(required), _TRACKED)
        repeatable = [member[name] for name in names[_TRACKED:]] + ([rules.define("member", other)] if other else [])
        if not tracked:
            return f"({repeatable[0]} ({separator} {repeatable[0]})*)?" if repeatable else '""'
        first, rest = rules.new_name("members"), rules.new_name("rest")
        options = [f"{member[name]} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, name in enumerate(tracked)]
        rules.add(f"{first}::_: " + "\n | ".join(options + [f"{each} {rest}::_" for each in repeatable]))
        may_end = f" %if is_ones([0:{needed}])" if needed else ""
        may_go_on = "" if repeatable else f" %if not(is_ones([0:{len(tracked)}]))"
        between = rules.define("separator", separator) if separator else ""
        rules.add(f'{rest}::_: ""{may_end}\n | {between} {first}::_{may_go_on}')
        return f"{fixed}{rules.define('all', f'{first}::0x0')}{'' if needed else '?'}"


def _listed(node: Node) -> list[str]:
    return list(dict.fromkeys([*node.get("properties", ()), *node.get("required", ())]))


def _allows_nothing(case: Node) -> bool:
    lacks_a_property = any(property_of(case, name) is False for name in case.get("required", ()))
    return not types_of(case) - ({"object"} if lacks_a_property else set())
