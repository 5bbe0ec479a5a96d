"""A request's constraint as a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.errors import InputError, warn_once
from jaxinfer.grammar import check
from jaxinfer.grammar.arguments import Arguments, Rules
from jaxinfer.grammar.patterns import escaped, lark_regex, literal
from jaxinfer.grammar.relax import json_rule, relax
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.markup import ReplyFormat, ToolFormat
from jaxinfer.text.reply.tool_calls import read_json
from jaxinfer.text.schema import COMBINERS, Node

MAX_CALLS = 16  # in one forced reply

Tool = dict[str, Any]


@dataclass
class AnswerGrammar:
    """Rules that define `answer`, and the schemas that those enforce only in part."""

    rules: str = ""
    answer_schema: Node | None = None
    tool_schemas: dict[str, Node] = field(default_factory=dict)

    def mismatch(self, text: str, tool_calls: list[dict[str, Any]]) -> str | None:
        """Why a finished answer does not satisfy its whole schema, or None if it does."""
        for function in (call["function"] for call in tool_calls):
            schema = self.tool_schemas.get(function["name"])
            if schema and (cause := check.mismatch(schema, json.loads(function["arguments"]))):
                return f"the call of {function['name']!r} does not satisfy its parameters: {cause}"
        if self.answer_schema is None or tool_calls:
            return None
        try:
            cause = check.mismatch(self.answer_schema, read_json(text.strip(), 0)[0])
        except ValueError as error:
            cause = f"it could not be checked: {error}"
        return cause and f"the answer does not satisfy json_schema: {cause}"


def answer_grammar(params: SamplingParams, reply: ReplyFormat, controls: Mapping[str, int]) -> AnswerGrammar:
    """For `params` that fix the answer's form. `controls` are the vocabulary's control tokens, by their spelling."""
    writer = _Writer(controls, params.strict_schema)
    if params.forces_tool_call:
        body = writer.calls(_chosen_tools(params.tool_choice, reply), reply, several=params.tool_choice == "required")
    elif params.json_schema is not None:
        body = writer.json(params.json_schema)
        if reply.tool_format and params.tool_choice == "auto" and not reply.begun:
            body += " | " + writer.calls(reply.tools, reply, several=True)
    elif params.regex is not None:
        body = lark_regex(params.regex)
    else:
        body = f"/{'|'.join(map(escaped, params.choices or ()))}/"
    writer.grammar.rules = "\n".join([f"answer: {body}", *writer.rules.lines])
    return writer.grammar


def _chosen_tools(tool_choice: Any, reply: ReplyFormat) -> tuple[Tool, ...]:
    if reply.tool_format is None:
        raise InputError("tool_choice asks for a tool call, but no tools were given; pass tools= to chat")
    if reply.begun:
        raise InputError("tool_choice asks for a reply that is only a call, and continue_final_message has begun text")
    if tool_choice == "required":
        return reply.tools
    name = tool_choice["function"]["name"]
    if not (tools := tuple(tool for tool in reply.tools if tool["name"] == name)):
        names = ", ".join(tool["name"] for tool in reply.tools)
        raise InputError(f"tool_choice names {name!r:.80}, which is not among the tools: {names:.300}")
    return tools


class _Writer:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, controls: Mapping[str, int], strict: bool) -> None:
        self.rules, self.grammar = Rules(), AnswerGrammar()
        self._controls, self._strict = controls, strict

    def json(self, schema: Node) -> str:
        with _about("json_schema"):
            relaxed = relax(schema)
            _announce(relaxed.keywords, self._strict)
            self.grammar.answer_schema = relaxed.whole if relaxed.keywords else None
            return self.rules.define("json", json_rule(relaxed.enforced, relaxed.enforced))

    def calls(self, tools: tuple[Tool, ...], reply: ReplyFormat, several: bool) -> str:
        form = reply.tool_format
        assert form is not None
        call = self.rules.define("call", " | ".join(self._call(tool, form) for tool in tools))
        opener, closer = self._marker(form.open), self._marker(form.close)
        more = f"{{0,{MAX_CALLS - 1}}}"
        if form.name == "llama":
            return call
        if form.before_arguments:
            return f"{opener} {call}" + (f" ({opener} {call}){more}" if several else "")
        if form.name == "mistral":
            return f'{opener} " "? "[" {call} ' + (f'(", " {call}){more} ' if several else "") + '"]"'
        block = self.rules.define("block", f'{opener} "\\n" {call} "\\n" {closer}')
        return f'{block} ("\\n" {block}){more}' if several else block

    def _call(self, tool: Tool, form: ToolFormat) -> str:
        name, arguments = tool["name"], self._arguments(tool, as_xml=form.name == "xml")
        if form.name == "xml":
            head = f"<function={name}>\n"
            return f"{literal(head)} {arguments} {literal('</function>')}"
        if form.before_arguments:
            call_id = f"{self._marker(form.before_id)} /[A-Za-z0-9]{{9}}/" if form.before_id else ""
            return f"{literal(name)} {call_id} {self._marker(form.before_arguments)} {arguments}"
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}": '
        return f'{literal(head)} {arguments} "}}"'

    def _arguments(self, tool: Tool, as_xml: bool) -> str:
        with _about(f"the parameters of the tool {tool['name']!r}"):
            relaxed = relax(_parameters(tool))
            arguments = Arguments(self.rules, relaxed.enforced)
            expression = arguments.as_xml() if as_xml else arguments.as_json()
            keywords = relaxed.keywords | arguments.relaxed
            _announce(keywords, self._strict or tool.get("strict") is True)
            if keywords or arguments.is_ambiguous:
                self.grammar.tool_schemas[tool["name"]] = relaxed.whole
            return expression

    def _marker(self, text: str) -> str:
        if text in self._controls:
            return f"<[{self._controls[text]}]>"
        return literal(text) if text else ""


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject} cannot be enforced: {error}") from None
    except RecursionError:
        raise InputError(f"{subject} cannot be enforced: a value in it is nested too deeply") from None


def _announce(relaxed: frozenset[str], strict: bool) -> None:
    if relaxed and strict:
        raise InputError(
            f"the schema is strict, and a grammar cannot follow its {', '.join(sorted(relaxed)):.200}; take that out, "
            "or turn strict off to have the finished answer checked instead"
        )
    for keyword in sorted(relaxed):
        outcome = (
            "so it is only a hint" if keyword.startswith("format ") else "so the finished answer is checked for it"
        )
        warn_once(f"a grammar cannot enforce this schema's {keyword}, {outcome}")


def _parameters(tool: Tool) -> Node:
    schema = tool.get("parameters") or {}
    if schema.get("type") in ("array", "string", "integer", "number", "boolean"):
        raise InputError(f"they must be an object, not of the type {schema['type']}; make that one of its properties")
    if not schema.get("properties") and not {*COMBINERS, "$ref", "required", "patternProperties"} & schema.keys():
        schema = {"additionalProperties": False, **schema}
    return schema | {"type": "object"}
