"""What all forms of arguments share.

llguidance writes an object's properties in the schema's order, so a model that begins with the second could never go
back to the first. These rules take them in any order.
"""

from abc import ABC, abstractmethod
from typing import Any

from jaxinfer.grammar import check, matcher, patterns
from jaxinfer.grammar.cases import TooManyCases, cases, property_of, types_of
from jaxinfer.grammar.rules import Rules
from jaxinfer.text.schema import Node, Schema, standalone

_TRACKED = 64  # a rule's parameter has as many bits, each of which says that one property has been written
# With `.*` for "any bytes", llguidance tries every length up to maxLength before it sees that markup rules text out.
_ANY_BYTES = "(/a/ | ~/a/)"

ONLY_IN_ORDER = {"patternProperties", "minProperties", "maxProperties", "allOf", "enum"}
OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}


class Arguments(ABC):
    """Each method returns an expression for a part of `root`, and adds the rules that it refers to."""

    def __init__(self, rules: Rules, root: Node) -> None:
        self._rules, self._root = rules, root
        self._values: dict[str, str] = {}  # the rule for each schema, by its JSON text
        self.relaxed: set[str] = set()  # keywords of `root` that the rules do not enforce
        self.is_ambiguous = False  # a bare string may be read back as another type, whose limits it did not follow

    @abstractmethod
    def expression(self) -> str:
        """All the arguments of one call."""

    def _enum_values(self, case: Node) -> list[Any]:
        """Those that the case's other keywords allow too."""
        values = case["enum"]
        if case.keys() - {"enum", "type"}:
            rest = standalone(self._root, {key: value for key, value in case.items() if key != "enum"})
            return [value for value in values if not check.mismatch(rest, value)]
        return [value for value in values if types_of(case | {"enum": [value]})]

    def _raw_text(self, case: Node, markup: str) -> str:
        """Part of a lexeme: a string without escapes, in which the regular expression `markup` is not found."""
        self.relaxed |= case.keys() & {"allOf"}
        lengths = f"{case.get('minLength', 0)},{case.get('maxLength', '')}"
        text = f"/(?s:.){{{lengths}}}/ & ~({_ANY_BYTES} {markup} {_ANY_BYTES})"
        if "format" in case:
            text += " & " + patterns.lark_regex(patterns.FORMATS[case["format"]])
        if "pattern" in case:
            narrower = f"{text} & {patterns.lark_search(case['pattern'])}"
            if matcher.compiles(f"TEXT\nTEXT: ({narrower}) {markup}"):
                text = narrower
            else:
                self.relaxed.add("pattern")
        return f"({text})"

    def _nothing(self) -> str:
        return self._rules.define("NOTHING", "/a/ & /b/")

    def _possible(self, case: Node) -> dict[str, Schema]:
        """The listed properties, without the optional ones that can have no value."""
        schemas = {name: property_of(case, name) for name in listed(case)}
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
            return self._nothing()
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


def listed(node: Node) -> list[str]:
    return list(dict.fromkeys([*node.get("properties", ()), *node.get("required", ())]))


def _allows_nothing(case: Node) -> bool:
    lacks_a_property = any(property_of(case, name) is False for name in case.get("required", ()))
    return not types_of(case) - ({"object"} if lacks_a_property else set())
