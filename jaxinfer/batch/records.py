"""What a row's fields mean: its id, its prompt, its settings, and data that is only carried through."""

import difflib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from jaxinfer.batch.job import Settings
from jaxinfer.batch.readers.json_rows import parse_value
from jaxinfer.batch.readers.lines import Row, announce
from jaxinfer.engine.requests import is_conversation
from jaxinfer.errors import InputError, warn_once
from jaxinfer.sampling_params import FIELD_NAMES, OTHER_ENGINES_NAMES

_MARKUP = re.compile(r'(\{\{|\}\}|\{[^{}"\':\n]+\})')
MAX_FIELDS = 1024
MAX_WARNINGS = 20
_PROMPT_FIELDS = ("id", "prompt", "messages", "system", "tools", "template_args")
# The fields that have a meaning in each kind of job. All others are data there.
# So is `lora`, unless the job has named adapters.
_FIELDS_BY_KIND = {
    "generate": frozenset((*_PROMPT_FIELDS, *FIELD_NAMES)) - {"lora"},
    "labels": frozenset(_PROMPT_FIELDS) - {"tools"},
    "embed": frozenset(("id", "prompt")),
    "rerank": frozenset(("id", "prompt")),
}
_ALIASES = {"custom_id": "id", "chat_template_kwargs": "template_args"}


def spelling(name: str) -> str:
    """What two ways of writing one field's name have in common."""
    return re.sub(r"[\s_-]+", "", name.casefold())


_MEANINGS = {spelling(name): _ALIASES.get(name, name) for name in (*_PROMPT_FIELDS, *_ALIASES, *FIELD_NAMES)}
_OTHER_NAMES = OTHER_ENGINES_NAMES | {"response_format": "json_schema", "top_logprobs": "logprobs"}
_MISTAKES = {spelling(theirs): ours for theirs, ours in _OTHER_NAMES.items()} | {"systemprompt": "system"}
_TEXT_FIELDS = ("id", "prompt", "system", "regex", "lora")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,\d{1,2})")


class RowTemplate:
    """`{{` and `}}` stand for braces. A brace that starts JSON needs no doubling."""

    def __init__(self, text: str, may_be_constant: bool = False) -> None:
        self.names: list[str] = []
        self._literals = [""]
        depth = 0  # of braces that were not doubled, whose ends are not doubled either
        for place, piece in enumerate(_MARKUP.split(text)):
            if place % 2 == 0 or (piece == "}}" and depth > 1):
                self._literals[-1] += piece
                depth = max(0, depth + piece.count("{") - piece.count("}"))
            elif piece in ("{{", "}}"):
                self._literals[-1] += piece[0]
            else:
                self.names.append(piece[1:-1].strip())
                self._literals.append("")
        if not self.names and not may_be_constant:
            raise InputError(
                f"the template {text!r:.80} names no field; write one in braces, as in 'Summarize: {{text}}'"
            )

    def fill(self, fields: Mapping[str, Any]) -> list[str]:
        """The template's own text at even places, and the row's values at odd ones."""
        loosely = {spelling(name): value for name, value in fields.items()}
        pieces = [self._literals[0]]
        for name, literal in zip(self.names, self._literals[1:], strict=True):
            value = fields.get(name, loosely.get(spelling(name)))
            if value is None and spelling(name) in loosely:
                raise InputError(f"the template needs {name!r}, which is null or an empty cell; give it some text")
            if value is None:
                raise InputError(f"the template needs {name!r}, and the row has only {list_names(fields)}")
            pieces += [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), literal]
        if self.names and not "".join(pieces[1::2]).strip():
            raise InputError(f"the row's {self.names[0]!r} is empty")
        return pieces


def list_names(fields: Mapping[str, Any]) -> str:
    return f"{', '.join(repr(name) for name, value in fields.items() if value is not None):.200}" or "no fields"


@dataclass(frozen=True)
class Record:
    sampling: dict[str, Any]
    pieces: list[str] | None  # the prompt from a template, as `RowTemplate.fill` gives it
    query: str | None  # to rerank against
    prompt: Any = None  # text or token ids
    messages: Any = None
    system: str | None = None
    tools: Any = None
    template_args: dict[str, Any] = field(default_factory=dict)


class Schema:
    """The fields that `template` uses or that `keep` names are data, whatever they are called."""

    def __init__(
        self,
        template: str | None,
        keep: Iterable[str],
        has_system: bool = False,
        kind: str = "generate",
        query: str | None = None,
        has_adapters: bool = False,
    ) -> None:
        self._known = _FIELDS_BY_KIND[kind] | ({"lora"} if has_adapters else set())
        self.prompt_fields = [name for name in ("prompt", "messages") if name in self._known]
        self.query = None if query is None else RowTemplate(query, may_be_constant=True)
        self._has_system = has_system  # the job has a system prompt of its own
        self.template = None if template is None else RowTemplate(template)
        names = self.template.names if self.template else []
        self.text_field = names[0] if names else "prompt"  # what a bare text is called
        self.needed = list(dict.fromkeys([*names, *(self.query.names if self.query else [])]))  # by the templates
        self._data = {spelling(name) for name in keep} | set(map(spelling, self.needed)) - {"id"}
        self._warned: set[str] = set()

    @classmethod
    def of(cls, settings: Settings) -> "Schema":
        return cls(
            settings.template,
            settings.keep,
            settings.system is not None,
            settings.kind,
            settings.rerank,
            bool(settings.adapters),
        )

    def sets(self, meaning: str, row: Row) -> bool:
        return any(value is not None and self._meaning(name) == meaning for name, value in row.fields.items())

    def is_setting(self, name: str) -> bool:
        return self._meaning(name) is not None

    def takes_text(self, name: str) -> bool:
        return self._meaning(name) in ("prompt", "system", "regex", "stop")

    def id_of(self, row: Row) -> Any:
        """None if the row has no usable id."""
        given = next((value for name, value in row.fields.items() if self._meaning(name) == "id"), None)
        return given if type(given) in (int, float) or (isinstance(given, str) and given.strip()) else None

    def extras(self, row: Row) -> dict[str, Any]:
        return {name: value for name, value in row.fields.items() if not self.is_setting(name)}

    def meanings(self, names: Iterable[str]) -> dict[str, str]:
        """From each field that is set to the name that the row gives it. A misspelt one raises or warns."""
        found: dict[str, str] = {}
        for count, name in enumerate(names):
            if count == MAX_FIELDS:
                raise InputError(f"a row may have at most {MAX_FIELDS} fields")
            if meaning := self._meaning(name):
                if found.setdefault(meaning, name) != name:
                    raise InputError(f"{found[meaning]!r} and {name!r} both give the {meaning}; remove one")
            elif spelling(name) not in self._data:
                self._report_near_miss(name[:60])
        return found

    def announcing(self, rows: Iterable[Row], is_table: bool = False) -> Iterator[Row]:
        """Passes the rows on, and then names the settings among their fields that may have been meant as data.

        In JSON without a template, a setting in its exact spelling is taken to be deliberate.
        """
        taken: dict[str, str] = {}
        for row in rows:
            for name, value in row.fields.items():
                meaning = None if value is None or len(taken) == MAX_WARNINGS else self._meaning(name)
                if meaning is None or meaning in ("id", "prompt", "messages"):
                    continue
                if is_table or self.template or name != meaning or (meaning == "system" and self._has_system):
                    taken[name[:60]] = meaning
            yield row
        if taken:
            system = "the system prompt" + ", in place of --system" * self._has_system
            uses = [f"{name!r} sets {system if meaning == 'system' else meaning}" for name, meaning in taken.items()]
            flags = " ".join(f"--keep {shlex.quote(name)}" for name in taken)
            kind = "columns" if is_table else "fields"
            announce(f"these {kind} are taken as settings: {'; '.join(uses)}. If they are data, give {flags}")

    def record(self, row: Row) -> Record:
        """Raises InputError for a row that cannot run."""
        if row.error:
            raise InputError(row.error)
        given = {meaning: row.fields[name] for meaning, name in self.meanings(row.fields).items()}
        values = {name: _from_text(name, value) for name, value in given.items() if value is not None}
        if not isinstance(values.get("id", ""), str) and self.id_of(row) is None:
            raise InputError(f"the id must be text or a number, not {values['id']!r:.60}")
        for name, kind, wanted in (("system", str, "text"), ("template_args", dict, "an object")):
            if not isinstance(values.get(name, kind()), kind):
                raise InputError(f"{name} must be {wanted}, not {values[name]!r:.60}")
        if isinstance(prompt := values.get("prompt"), dict) or is_conversation(prompt):
            raise InputError("the prompt must be text or token ids; a conversation goes in messages")
        sources = [name for name in ("prompt", "messages") if name in values]
        if self.template and sources:
            raise InputError(
                f"the row has {sources[0]}, which the template would replace; to carry it, --keep {sources[0]}"
            )
        if len(sources) == 2:
            raise InputError("the row has both prompt and messages; remove one, or carry one through with --keep")
        if not sources and not self.template:
            raise InputError(
                f"the row has no {' or '.join(self.prompt_fields)}, only {list_names(row.fields)}; to use another "
                "field, give --template '{field}'"
            )
        pieces = self.template.fill(row.fields) if self.template else None
        values |= {"prompt": "".join(pieces)} if pieces else {}
        values.pop("id", None)
        sampling = {name: values.pop(name) for name in list(values) if name in FIELD_NAMES}
        query = "".join(self.query.fill(row.fields)) if self.query else None
        return Record(sampling, pieces, query, **values)

    def _meaning(self, name: str) -> str | None:
        meaning = _MEANINGS.get(key := spelling(name))
        return meaning if meaning in self._known and key not in self._data else None

    def _report_near_miss(self, name: str) -> None:
        meant, certain = _near_miss(spelling(name))
        if spelling(name) == "lora":
            warn_once(
                f"{name!r} is carried through as data, since no adapter has a name; --lora NAME=ADAPTER gives one"
            )
        if meant not in self._known:
            return
        message = f"unknown field {name!r} (did you mean {meant!r}?)"
        if certain:
            raise InputError(f"{message}; if it is data to carry through, give --keep {name!r}")
        if meant and len(self._warned) < MAX_WARNINGS:
            self._warned.add(name)
            warn_once(f"{message} is carried through as data; --keep {name!r} says that this is meant")


@lru_cache(maxsize=4096)
def _near_miss(key: str) -> tuple[str | None, bool]:
    """The setting that a name resembles, and whether it is too close to be a column of data, as `speed` may be."""
    if key in _MISTAKES:
        return _MISTAKES[key], len(key) > 4
    settings = [known for known, name in _MEANINGS.items() if name not in ("id", "prompt", "messages", "n")]
    swapped = [known for known in settings if sorted(known) == sorted(key)]
    if close := swapped or difflib.get_close_matches(key, settings, n=1, cutoff=0.75):
        ratio = difflib.SequenceMatcher(None, key, close[0]).ratio()
        if len(close[0]) >= 8 and (swapped or ratio >= 0.85):
            return _MEANINGS[close[0]], True
        return _MEANINGS[close[0]], False
    return None, False


def _from_text(name: str, value: Any) -> Any:
    """A setting as a table's cell spells it. What does not parse is left for the setting's own check."""
    if not isinstance(value, str) or name in _TEXT_FIELDS:
        return value
    text = value.strip()
    with suppress(InputError, ValueError):
        if text.startswith(("[", "{")):
            parsed = parse_value(text)
            are_texts = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
            return parsed if name != "stop" or are_texts else value
        if name not in ("stop", "tool_choice", "choices"):
            if text.lower() in ("true", "false"):
                return text.lower() == "true"
            text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
            if re.fullmatch(r"[1-9]\d{0,2}\.000", text) and name.endswith(("tokens", "budget", "seed", "window", "_k")):
                return value  # one, or a thousand
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value


def is_openai(fields: Mapping[str, Any]) -> bool:
    """Whether a row is a line of an OpenAI batch file."""
    return isinstance(fields.get("body"), dict) and ("custom_id" in fields or str(fields.get("url")).startswith("/v1/"))
