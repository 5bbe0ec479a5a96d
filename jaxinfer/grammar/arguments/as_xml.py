"""Arguments as `<parameter=KEY>` tags, which hold a bare string or JSON."""

import json

from jaxinfer.errors import InputError
from jaxinfer.grammar.arguments.as_json import JsonArguments
from jaxinfer.grammar.arguments.members import OF_STRINGS, ONLY_IN_ORDER, listed
from jaxinfer.grammar.cases import cases, types_of
from jaxinfer.grammar.patterns import literal
from jaxinfer.text.schema import Node, Schema

_XML_NAME = r"/<parameter=[^<>\s]+>\n/"
_XML_CLOSE = "\n</parameter>\n"
_XML_MARKUP = r"/<\/parameter>|<parameter=|<\/function>/"


class XmlArguments(JsonArguments):
    def expression(self) -> str:
        return "(" + " | ".join(map(self._xml_parameters, cases(self._root, self._root))) + ")"

    def _xml_parameters(self, case: Node) -> str:
        self.relaxed |= case.keys() & ONLY_IN_ORDER
        if odd := [name for name in listed(case) if name != name.strip() or not name or set(name) & set("<>\n")]:
            raise InputError(f"this model writes a parameter's name in a tag, which cannot hold {odd[0]!r:.80}")
        tags = {name: literal(f"<parameter={name}>\n") for name in listed(case)}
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
                types = types - {"string"} if case.keys() - OF_STRINGS else {"string"}
            all_types |= types
            if "enum" in case:
                bare = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in self._enum_values(case))
                options += [literal(text + _XML_CLOSE) for text in bare]
                continue
            if "string" in types:
                options.append(self._rules.define("TEXT", f"{self._raw_text(case, _XML_MARKUP)} {literal(_XML_CLOSE)}"))
            if others := sorted(types - {"string"}):
                options.append(f"{self._json_value(case | {'type': others}, 1)} {literal(_XML_CLOSE)}")
        self.is_ambiguous |= "string" in all_types and bool(all_types - {"string", "null"})
        return self._rules.define("parameter", " | ".join(options))
