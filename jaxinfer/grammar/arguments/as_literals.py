"""Arguments as Gemma 4 and LFM2 write them. llguidance knows only JSON, so the rules here spell out every value."""

import json
from typing import Any

from jaxinfer.grammar import matcher
from jaxinfer.grammar.arguments.members import OF_STRINGS, ONLY_IN_ORDER, Arguments, listed
from jaxinfer.grammar.cases import cases, types_of
from jaxinfer.grammar.patterns import lark_regex, literal
from jaxinfer.grammar.relax import json_rule
from jaxinfer.grammar.rules import Rules
from jaxinfer.text.reply.literals import BARE_KEY, WORDS, is_bare_key
from jaxinfer.text.reply.markup import Literals
from jaxinfer.text.schema import NUMBER_LIMITS, Node, Schema

# Beyond either, what is nested may be any value, and is checked when the call is finished.
_MAX_DEPTH = 32
_MAX_VALUES = 4096

_COMMA = "/, ?/"
_SINGLE_QUOTED = r"""/'([^'\\]|\\[nrtbf\\'"])*'/"""
_QUOTED_KEY = r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""


class LiteralArguments(Arguments):
    def __init__(self, rules: Rules, root: Node, literals: Literals) -> None:
        super().__init__(rules, root)
        self._literals = literals

    def expression(self) -> str:
        return "(" + " | ".join(self._object(case, 0) for case in cases(self._root, self._root)) + ")"

    def _value(self, schema: Schema, depth: int) -> str:
        if (key := json.dumps(schema)) in self._values:
            return self._values[key]
        if schema is not True and (depth > _MAX_DEPTH or len(self._values) > _MAX_VALUES):
            self.relaxed.add(f"values past {_MAX_DEPTH} levels or {_MAX_VALUES:,} forms")
            return self._value(True, depth)
        name = self._values[key] = self._rules.new_name("value")  # before its body, which may refer to it
        options = [option for case in cases(self._root, schema) for option in self._options(case, depth)]
        self._rules.add(f"{name}: " + (" | ".join(options) or self._nothing()))
        return name

    def _options(self, case: Node, depth: int) -> list[str]:
        if "enum" in case:
            return [self._constant(value) for value in self._enum_values(case)]
        self.relaxed |= case.keys() & {"allOf"}
        types = types_of(case)
        if "type" not in case and listed(case):  # who lists properties and names no type means an object
            types = {"object"}
        options = [self._constant(None)] if "null" in types else []
        if "boolean" in types:
            options += [self._constant(True), self._constant(False)]
        if "integer" in types:
            options.append(self._number(case, "number" if "number" in types else "integer"))
        if "string" in types:
            options.append(self._string(case))
        if "array" in types:
            options.append(self._array(case, depth))
        if "object" in types:
            options.append(self._object(case, depth))
        return options

    def _constant(self, value: Any) -> str:
        if isinstance(value, bool | None):
            return "(" + " | ".join(literal(word) for word, meaning in WORDS.items() if meaning is value) + ")"
        if isinstance(value, str):
            return self._quoted(value)
        if isinstance(value, list):
            return '"[" ' + f" {_COMMA} ".join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key, ':', self._has_bare_keys(1))} {self._constant(v)}" for key, v in value.items())
            return '"{" ' + f" {_COMMA} ".join(members) + ' "}"'
        return literal(json.dumps(value))

    def _quoted(self, text: str) -> str:
        quote = self._literals.quote
        if quote and quote not in text:
            return f"{self._rules.marker(quote)} {literal(text) if text else ''} {self._rules.marker(quote)}"
        return _python_string(text)

    def _number(self, case: Node, kind: str) -> str:
        schema = {"type": kind} | {key: case[key] for key in NUMBER_LIMITS if key in case}
        return self._json(schema)

    def _json(self, schema: Node) -> str:
        """A type whose limits allow no value does not rule out the case's other types."""
        rule = json_rule(self._root, schema)
        return self._rules.define("json", rule) if matcher.compiles(rule) else self._nothing()

    def _string(self, case: Node) -> str:
        rules, quote = self._rules, self._literals.quote
        limits = {key: value for key, value in case.items() if key in OF_STRINGS}
        if quote in rules.controls.ids:
            text = rules.define("TEXT", self._raw_text(case, literal(quote)))
            return f"{rules.marker(quote)} {text} {rules.marker(quote)}"
        if quote:
            return rules.define("TEXT", f"{literal(quote)} {self._raw_text(case, literal(quote))} {literal(quote)}")
        # Limits apply to the text without its escapes, which only llguidance's JSON strings can follow.
        plain = self._raw_text(case, r"/['\\]/")
        single = rules.define("TEXT", f"/'/ {plain} /'/" if limits else _SINGLE_QUOTED)
        return f"({single} | {self._json({'type': 'string'} | limits)})"

    def _array(self, case: Node, depth: int) -> str:
        fewest, most = case.get("minItems", 0), case.get("maxItems")
        leading, others = case.get("prefixItems", [])[:most], case.get("items", True)
        if (impossible := next((at for at, item in enumerate(leading) if self._is_impossible(item)), None)) is not None:
            leading, others = leading[:impossible], False
        if self._is_impossible(others):
            most = len(leading)
        if most is not None and most < fewest:
            return self._nothing()
        if most != 0 and not leading:
            leading = [others]  # the first item has no comma before it
        rest = ""
        if most != len(leading):
            counts = f"{max(fewest - len(leading), 0)},{'' if most is None else most - len(leading)}"
            rest = f"({_COMMA} {self._value(others, depth + 1)}){{{counts}}}"
        for at in reversed(range(len(leading))):
            items = f"{_COMMA if at else ''} {self._value(leading[at], depth + 1)} {rest}"
            rest = self._rules.define("items", items) + ("" if at < fewest else "?")
        return f'"[" {rest} "]"'

    def _object(self, case: Node, depth: int) -> str:
        self.relaxed |= case.keys() & ONLY_IN_ORDER
        brackets, assign = (self._literals.brackets, self._literals.assign) if depth == 0 else ("{}", ":")
        is_bare = self._has_bare_keys(depth)
        members = {
            name: f"{self._key(name, assign, is_bare)} {self._value(schema, depth + 1)}"
            for name, schema in self._possible(case).items()
        }
        other = None
        others = self._other_properties(case if listed(case) else {"additionalProperties": True} | case)
        if others is not False:
            taken = {name: literal(name) if is_bare else _python_string(name) for name in listed(case) if name}
            name = self._other_name(lark_regex(BARE_KEY, "") if is_bare else _QUOTED_KEY, taken)
            key = self._rules.define("KEY", f"{name} /{assign} ?/")
            other = f"{key} {self._value(others, depth + 1)}"
        inside = self._any_order(members, case.get("required", []), other, _COMMA)
        return f"{literal(brackets[0])} {inside} {literal(brackets[1])}"

    def _has_bare_keys(self, depth: int) -> bool:
        return depth == 0 or bool(self._literals.quote)

    def _key(self, name: str, assign: str, is_bare: bool) -> str:
        """With its `assign` as one lexeme, since the lexer never gives back the start of a longer name."""
        if is_bare and is_bare_key(name):
            return self._rules.define("KEY", f"{literal(name)} /{assign} ?/")
        if self._literals.quote:
            return f"{self._quoted(name)} /{assign} ?/"
        return self._rules.define("KEY", f"{_python_string(name)} /{assign} ?/")


def _python_string(text: str) -> str:
    spellings = [json.dumps(text, ensure_ascii=False)] + ([] if set(text) & set("'\\") else [f"'{text}'"])
    return "(" + " | ".join(map(literal, spellings)) + ")"
