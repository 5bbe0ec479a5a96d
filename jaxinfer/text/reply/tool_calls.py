"""Reading a finished reply's tool calls, with arguments of the types that each schema asks for, and writing them."""

import hashlib
import json
import re
import string
from collections.abc import Sequence
from typing import Any

from jaxinfer.sources.files import check_depth
from jaxinfer.text.reply.literals import read_arguments, write_arguments
from jaxinfer.text.reply.markup import ID, NAME, Literals, ToolFormat
from jaxinfer.text.schema import TYPE_NAMES, Node, flatten, parts

Call = tuple[str, dict[str, Any]]  # name, arguments
Schemas = dict[str, Any]  # each tool's parameters, by name

MAX_FAILED_CALLS = 32  # each failure may scan the whole reply; after this many, the rest stays text

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*+[;,]?\s*+")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]++)>")
# A value may itself contain "</parameter>"; the real one is followed by another tag of the call.
_PARAMETER_END = re.compile(r"</parameter>(?=\s*+(?:<parameter=|</function>))")
_CALL_ID = r"[\w-]{0,128}+"
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them


def parse_calls(text: str, form: ToolFormat, tools: Sequence[dict[str, Any]]) -> tuple[str, list[Call]]:
    """The text that is no call, and the calls. Malformed and cut-off calls and those of unknown tools stay text."""
    schemas = {tool["name"]: tool.get("parameters") for tool in tools}
    opener = re.compile("|".join(map(re.escape, (form.open, *form.other_opens))))
    calls: list[Call] = []
    kept, kept_to, search_from, failures = [], 0, 0, 0
    while failures < MAX_FAILED_CALLS and (opening := opener.search(text, search_from)):
        start = opening.start()
        try:
            found, search_from = _read_block(text, opening.end(), form, schemas)
        except ValueError:
            search_from, failures = start + 1, failures + 1
        else:
            calls += found
            kept.append(text[kept_to:start].rstrip())
            kept_to = search_from
        if not form.open:
            break
    rest = "".join(kept) + text[kept_to:]
    return rest.rstrip() if calls else rest, calls


def write_calls(calls: Sequence[Call], form: ToolFormat) -> str:
    """The calls as a model of this family writes them."""
    written = []
    for name, arguments in calls:
        fields = {NAME: dumps(name)[1:-1], ID: call_id(name)}
        head = "".join(fields.get(part, part) for part in form.head_parts)
        written.append(head + _write_arguments(arguments, form) + form.tail)
    if form.listed:
        return f"{form.open}[{', '.join(written)}]{form.close}"
    return form.between.join(form.open + call + form.close for call in written)


def _write_arguments(arguments: dict[str, Any], form: ToolFormat) -> str:
    if isinstance(form.arguments, Literals):
        return write_arguments(arguments, form.arguments)
    if form.arguments == "json":
        return dumps(arguments)
    bare = {name: value if isinstance(value, str) else dumps(value) for name, value in arguments.items()}
    return "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in bare.items())


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def openai_calls(calls: Sequence[Call], seed: str) -> list[dict[str, Any]]:
    functions = [{"name": name, "arguments": dumps(arguments)} for name, arguments in calls]
    return [
        {"id": call_id(f"{seed} {index} {json.dumps(function)}"), "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]


def call_id(seed: str) -> str:
    """Nine letters and digits, the only form that Mistral's templates take."""
    alphabet = string.ascii_letters + string.digits
    digest = hashlib.sha256(seed.encode(errors="replace")).digest()
    return "".join(alphabet[byte % len(alphabet)] for byte in digest[:9])


def _read_block(text: str, at: int, form: ToolFormat, schemas: Schemas) -> tuple[list[Call], int]:
    """The calls that follow an opening marker, and where they end. Raises ValueError."""
    at = _skip(_SPACE, text, at)
    is_list = text.startswith("[", at)
    call, at = _read_call(text, at + is_list, form, schemas)
    calls = [call]
    while is_list or not form.open:
        following = _skip(_SEPARATOR, text, at)
        if is_list and text.startswith("]", following):
            at = following + 1
            break
        if not is_list and not text.startswith("{", following):
            break
        call, at = _read_call(text, following, form, schemas)
        calls.append(call)
    return calls, _past(form.close, text, at)


def _read_call(text: str, at: int, form: ToolFormat, schemas: Schemas) -> tuple[Call, int]:
    at = _skip(_SPACE, text, at)
    if text.startswith("{", at):  # its keys may come in any order
        value, at = read_json(text, at)
        return _json_call(value, schemas), at
    for each in form, *form.other_forms:
        if head := _head_pattern(each, schemas).match(text, at):
            arguments, at = _read_arguments(text, head.end(), each)
            typed = typed_arguments(arguments, schemas[head["name"]], raw=each.arguments == "xml")
            return (head["name"], typed), _past(each.tail, text, at)
    raise ValueError("not a call of a known tool")


def _head_pattern(form: ToolFormat, schemas: Schemas) -> re.Pattern[str]:
    """The head with any blank space around its parts. Only the known names say where a name ends."""
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True))) or "(?!)"
    fields = {NAME: f"(?P<name>{names})", ID: _CALL_ID}
    parts = (fields.get(part, re.escape(part.strip())) for part in form.head_parts)
    return re.compile(r"\s*+".join([*parts, ""]))


def _read_arguments(text: str, at: int, form: ToolFormat) -> tuple[dict[str, Any], int]:
    if isinstance(form.arguments, Literals):
        return read_arguments(text, at, form.arguments)
    if form.arguments == "xml":
        return _read_xml(text, at)
    if not text.startswith("{", at):
        raise ValueError("the arguments are not an object")
    return read_json(text, at)


def _past(marker: str, text: str, at: int) -> int:
    """Where `marker` ends, which must come next."""
    if not (marker := marker.strip()):
        return at
    if not text.startswith(marker, at := _skip(_SPACE, text, at)):
        raise ValueError("the call is not closed")
    return at + len(marker)


def _json_call(value: Any, schemas: Schemas) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in schemas:
        raise ValueError("not a call of a known tool")
    keys = [key for key in ("arguments", "parameters") if key in value]
    if len(keys) > 1 or (not keys and value.keys() - {"name", "type", "id"}):
        raise ValueError("the arguments are not where they belong")
    arguments = value[keys[0]] if keys and value[keys[0]] is not None else {}
    if isinstance(arguments, str):
        arguments, _ = read_json(arguments.strip(), 0, whole=True)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return name, typed_arguments(arguments, schemas[name], raw=False)


def _read_xml(text: str, at: int) -> tuple[dict[str, Any], int]:
    arguments = {}
    while parameter := _PARAMETER.match(text, at):
        end = _PARAMETER_END.search(text, parameter.end())
        value = text[parameter.end() : end.start()] if end else ""
        # A value that runs into the next parameter or call has lost its closing tag.
        if not end or "\n<parameter=" in value or "</function>\n</tool_call>" in value:
            raise ValueError("the parameter is not closed")
        arguments[parameter[1].strip()] = value.removeprefix("\n").removesuffix("\n")
        at = end.end()
    return arguments, at


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def read_json(text: str, at: int, *, whole: bool = False) -> tuple[Any, int]:
    """The JSON value at `at` and its end. Raises ValueError unless it can be written back as valid UTF-8 JSON."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if whole and end < len(text):
        raise ValueError("more text follows the value")
    check_depth(text[at:end], "the value")
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value, end


def typed_arguments(arguments: dict[str, Any], schema: Any, *, raw: bool) -> dict[str, Any]:
    """Turns strings into the types that `schema` allows. `raw` strings come from XML, where no value has quotes."""
    root = flatten(schema if isinstance(schema, dict) else {}).root
    return {
        name: _typed(value, _allowed_types(root, name), raw) if isinstance(value, str) else value
        for name, value in arguments.items()
    }


def _typed(text: str, allowed: set[str], raw: bool) -> Any:
    if allowed == {"string"} or (not raw and (not allowed or "string" in allowed)):
        return text
    bare = text.strip()
    try:
        value, _ = read_json(_PYTHON_WORDS.get(bare, bare) if allowed else bare, 0, whole=True)
    except ValueError:
        return text
    kind = TYPE_NAMES[type(value)]
    if kind == "number" and "number" not in allowed and "integer" in allowed and value.is_integer():
        return int(value)
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _allowed_types(root: Node, name: str) -> set[str]:
    """Empty if the schema does not say."""
    objects = list(parts(root, root))
    schemas = [node["properties"][name] for node in objects if name in node.get("properties", ())]
    schemas = schemas or [
        schema
        for node in objects
        for schema in (node.get("additionalProperties", True), *node.get("patternProperties", {}).values())
    ]
    types: set[str] = set()
    for node in parts(root, *schemas):
        types.update(node.get("type", ()), (TYPE_NAMES[type(value)] for value in node.get("enum", ())))
    return types
