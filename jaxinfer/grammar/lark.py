"""A request's constraint as a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply import ReplyFormat, ToolFormat

MAX_CALLS = 16  # in one forced reply
MAX_REFERENCE_LEVELS = 1024  # llguidance follows references by recursion, and a stack overflow ends the process
MAX_XML_VALUES = 4096  # alternatives, over all parameters of all tools
# Enough for one line or for indentation. Without a bound, a model can fill its whole reply with blank space.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_TEXT_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
# With `.*` for "any bytes", llguidance tries every length up to maxLength before it sees that markup rules text out.
_ANY_BYTES = "(/a/ | ~/a/)"
_XML_MARKUP = rf"({_ANY_BYTES} /<\/parameter>|<parameter=|<\/function>/ {_ANY_BYTES})"


def answer_rules(params: SamplingParams, reply: ReplyFormat, controls: Mapping[str, int]) -> str | None:
    """Rules that define `answer`, or None if the answer is free."""
    rules = _Rules(controls)
    if params.forces_tool_call:
        body = rules.calls(_chosen_tools(params.tool_choice, reply), reply, several=params.tool_choice == "required")
    elif params.json_schema is not None:
        body = rules.json(params.json_schema)
        if reply.tool_format and params.tool_choice == "auto":
            body += " | " + rules.calls(reply.tools, reply, several=True)
    elif params.regex is not None:
        body = _regex(params.regex)
    elif params.choices is not None:
        body = f"/{'|'.join(map(_escaped, params.choices))}/"
    else:
        return None
    return "\n".join([f"answer: {body}", *rules.lines])


def _chosen_tools(tool_choice: Any, reply: ReplyFormat) -> tuple[dict[str, Any], ...]:
    if reply.tool_format is None:
        raise InputError("tool_choice asks for a tool call, but no tools were given; pass tools= to chat")
    if tool_choice == "required":
        return reply.tools
    name = tool_choice["function"]["name"]
    if not (tools := tuple(tool for tool in reply.tools if tool["name"] == name)):
        names = ", ".join(tool["name"] for tool in reply.tools)
        raise InputError(f"tool_choice names {name!r:.80}, which is not among the tools: {names:.300}")
    return tools


class _Rules:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._controls = controls
        self._xml_values = 0

    def _define(self, kind: str, body: str) -> str:
        name = f"{kind}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def json(self, schema: Any) -> str:
        schema = _closed(schema) if isinstance(schema, dict) else {}
        if (levels := _reference_levels(schema)) > MAX_REFERENCE_LEVELS:
            raise InputError(
                f"the schema's references could nest {levels:,} levels deep, and the limit is "
                f"{MAX_REFERENCE_LEVELS:,}; use fewer definitions"
            )
        return self._define("json", "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def calls(self, tools: tuple[dict[str, Any], ...], reply: ReplyFormat, several: bool) -> str:
        form = reply.tool_format
        assert form is not None
        write = self._xml_call if form.name == "xml" else self._json_call
        call = self._define("call", " | ".join(write(tool, form) for tool in tools))
        opener, closer = self._marker(form.open), self._marker(form.close)
        more = f"{{0,{MAX_CALLS - 1}}}"
        if form.name == "llama":
            return call
        if form.name == "mistral":
            return f'{opener} " "? "[" {call} ' + (f'(", " {call}){more} ' if several else "") + '"]"'
        block = self._define("block", f'{opener} "\\n" {call} "\\n" {closer}')
        return f'{block} ("\\n" {block}){more}' if several else block

    def _marker(self, text: str) -> str:
        if text in self._controls:
            return f"<[{self._controls[text]}]>"
        return _literal(text) if text else ""

    def _json_call(self, tool: dict[str, Any], form: ToolFormat) -> str:
        head = f'{{"name": {json.dumps(tool["name"], ensure_ascii=False)}, "{form.arguments_key}": '
        return f'{_literal(head)} {self.json(_parameters(tool))} "}}"'

    def _xml_call(self, tool: dict[str, Any], _: ToolFormat) -> str:
        root = _parameters(tool)
        properties, required = root.get("properties", {}), root.get("required", [])
        if _COMBINERS & root.keys() or not isinstance(properties, dict) or not isinstance(required, list):
            raise InputError(
                f"a call of {tool['name']!r} cannot be enforced: this model writes one tag per parameter, so the "
                "tool's parameters must be a plain object with 'properties' and a list of 'required' names"
            )
        parts = [_literal(f"<function={tool['name']}>\n")]
        for key in dict.fromkeys([*properties, *map(str, required)]):
            schema = properties.get(key, {"type": "string"})
            opener = _literal(f"<parameter={key}>\n")
            parts.append(f"({opener} ({self._xml_value(schema, root)}))" + ("" if key in required else "?"))
        return " ".join([*parts, _literal("</function>")])

    def _xml_value(self, schema: Any, root: dict[str, Any], depth: int = 0) -> str:
        """A value with its closing tag. Strings stand bare, and everything else is JSON."""
        self._xml_values += 1
        if self._xml_values > MAX_XML_VALUES:
            raise InputError(f"the tools' parameters have more than {MAX_XML_VALUES:,} forms; offer fewer or simpler")
        close = _literal("\n</parameter>\n")
        schema = schema if isinstance(schema, dict) else {}
        if (options := _alternatives(schema, root)) and depth < 8:
            return " | ".join(self._xml_value(option, root, depth + 1) for option in options)
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list) and values:
            texts = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)
            return " | ".join(_literal(f"{text}\n</parameter>\n") for text in texts)
        if schema.get("type") == "string" or schema.keys() <= _TEXT_KEYWORDS | _ANNOTATIONS:
            shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
            text = f"/(?s:.){{{_escaped(str(shortest))},{_escaped(str(longest))}}}/ & ~{_XML_MARKUP}"
            if isinstance(pattern := schema.get("pattern"), str):
                before, after = ("" if end else "(?s:.*)" for end in (pattern[:1] == "^", pattern[-1:] == "$"))
                text += " & " + _regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}")
            return self._define("TEXT", f"({text}) {close}")
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{self.json({**definitions, **schema})} {close}"


def _alternatives(schema: dict[str, Any], root: dict[str, Any]) -> list[Any]:
    """The simpler schemas that `schema` is a choice of or a name for, if any."""
    if isinstance(kinds := schema.get("type"), list):
        return [{**schema, "type": kind} for kind in kinds]
    for key in ("anyOf", "oneOf", "allOf"):
        options = schema.get(key)
        if isinstance(options, list) and "properties" not in schema and (key != "allOf" or len(options) == 1):
            rest = {name: value for name, value in schema.items() if name != key}
            return [{**rest, **option} for option in options if isinstance(option, dict)]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        # Following only references that hold no others keeps the grammar as small as the schema.
        if isinstance(target, dict) and not any("$ref" in node for node in _schemas(target)):
            return [target]
    return []


def _parameters(tool: dict[str, Any]) -> dict[str, Any]:
    schema = tool.get("parameters") or {}
    if not schema.get("properties") and not (_COMBINERS | {"required", "patternProperties"}) & schema.keys():
        schema = {"additionalProperties": False, **schema}
    return {"type": "object", **schema}


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy whose objects take only the properties they list, unless they say otherwise: models ramble in others."""
    schema = json.loads(json.dumps(schema))
    nodes = list(_schemas(schema))
    if any("allOf" in node or ("properties" in node and _COMBINERS & node.keys()) for node in nodes):
        return schema  # one object's properties are spread over several schemas
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        lists_all = isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= set(listed)
        if listed and lists_all and "minProperties" not in node:
            node.setdefault("additionalProperties", False)
    return schema


def _reference_levels(root: dict[str, Any]) -> int:
    """A bound on the nesting through references: a path follows each one once, from the deepest place that has it."""
    deepest: dict[tuple[int, str], int] = {}
    pending: list[tuple[Any, int, int]] = [(root, 1, 0)]
    while pending:
        node, depth, scope = pending.pop()
        if isinstance(node, list):
            pending += [(child, depth, scope) for child in node]
        elif isinstance(node, dict):
            scope = id(node) if isinstance(node.get("$id", node.get("id")), str) else scope
            if isinstance(reference := node.get("$ref"), str):
                deepest[scope, reference] = max(depth, deepest.get((scope, reference), 0))
            pending += [(child, depth + 1, scope) for child in node.values()]
    return sum(deepest.values())


def _schemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += [node[key] for key in _NESTED_SCHEMAS if key in node]
            pending += [list(node[key].values()) for key in _NAMED_SCHEMAS if isinstance(node.get(key), dict)]


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern)}/"


def _literal(text: str) -> str:
    return f"/{_escaped(text)}/"


def _escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
