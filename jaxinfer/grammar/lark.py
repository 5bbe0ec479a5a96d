"""A request's constraint as a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.errors import InputError, warn_once
from jaxinfer.grammar import check
from jaxinfer.grammar.arguments.as_json import JsonArguments
from jaxinfer.grammar.arguments.as_literals import LiteralArguments
from jaxinfer.grammar.arguments.as_xml import XmlArguments
from jaxinfer.grammar.arguments.members import Arguments
from jaxinfer.grammar.patterns import escaped, lark_regex, literal
from jaxinfer.grammar.relax import json_rule, relax
from jaxinfer.grammar.rules import Rules
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply.markup import (
    CHANNEL,
    FINAL,
    ID,
    JSON_CONTENT,
    MESSAGE,
    NAME,
    Literals,
    ReplyFormat,
    ToolFormat,
)
from jaxinfer.text.reply.tool_calls import read_json
from jaxinfer.text.schema import COMBINERS, Node
from jaxinfer.text.tokenizer import AddedTokens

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


def answer_grammar(params: SamplingParams, reply: ReplyFormat, controls: AddedTokens) -> AnswerGrammar:
    """For `params` that fix the answer's form. `controls` are the vocabulary's control tokens."""
    writer = _Writer(controls, params.strict_schema)
    if params.forces_tool_call:
        body = writer.calls(_chosen_tools(params.tool_choice, reply), reply, several=params.tool_choice == "required")
    elif params.json_schema is not None:
        body = writer.final_header(reply, is_json=True) + writer.json(params.json_schema)
        if reply.tool_format and params.tool_choice == "auto" and not reply.begun:
            body += " | " + writer.calls(reply.tools, reply, several=True)
    elif params.regex is not None:
        body = writer.final_header(reply) + lark_regex(params.regex)
    else:
        body = writer.final_header(reply) + f"/{'|'.join(map(escaped, params.choices or ()))}/"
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

    def __init__(self, controls: AddedTokens, strict: bool) -> None:
        self.rules, self.grammar = Rules(controls), AnswerGrammar()
        self._strict = strict

    def final_header(self, reply: ReplyFormat, is_json: bool = False) -> str:
        """What stands between harmony's <|channel|> and an answer, unless the prompt has it already."""
        if not reply.is_harmony or reply.harmony_opening == CHANNEL + FINAL + MESSAGE:
            return ""
        content_type = f"({self.rules.marker(JSON_CONTENT)})?" if is_json else ""
        return f"{literal(FINAL)} {content_type} {self.rules.marker(MESSAGE)} "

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
        opener, closer = self.rules.marker(form.open), self.rules.marker(form.close)
        more = f"{{0,{MAX_CALLS - 1}}}"
        if not form.open:
            return call
        if form.listed:
            return f'{opener} " "? "[" {call} ' + (f'(", " {call}){more} ' if several else "") + f'"]" {closer}'
        block = self.rules.define("block", f"{opener} {call} {closer}")
        return f"{block} ({self.rules.marker(form.between)} {block}){more}" if several else block

    def _call(self, tool: Tool, form: ToolFormat) -> str:
        fields = {NAME: literal(tool["name"]), ID: "/[A-Za-z0-9]{9}/"}
        head = " ".join(fields.get(part) or self.rules.marker(part) for part in form.head_parts)
        return f"{head} {self._arguments(tool, form)} {self.rules.marker(form.tail)}"

    def _arguments(self, tool: Tool, form: ToolFormat) -> str:
        with _about(f"the parameters of the tool {tool['name']!r}"):
            relaxed = relax(_parameters(tool))
            arguments: Arguments
            if isinstance(form.arguments, Literals):
                arguments = LiteralArguments(self.rules, relaxed.enforced, form.arguments)
            else:
                arguments = (XmlArguments if form.arguments == "xml" else JsonArguments)(self.rules, relaxed.enforced)
            expression = arguments.expression()
            keywords = relaxed.keywords | arguments.relaxed
            _announce(keywords, self._strict or tool.get("strict") is True)
            if keywords or arguments.is_ambiguous:
                self.grammar.tool_schemas[tool["name"]] = relaxed.whole
            return expression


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
