"""What all kinds of job share: making a row's prompt, and writing its line of output."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jaxinfer.batch.inputs import Item
from jaxinfer.batch.job import VERSION, Settings
from jaxinfer.batch.records import Record, Schema
from jaxinfer.batch.state import Done
from jaxinfer.engine.requests import Prompts
from jaxinfer.errors import InputError
from jaxinfer.protocol.calls import Call

Json = dict[str, Any]
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split lines at these


@dataclass(frozen=True)
class Work:
    item: Item
    task: Any  # the engine's, with a `result` and a `limit` on the length of its sequences
    text: Callable[[], str]  # the prompt as the model sees it
    call: Call | None = None  # for a row in OpenAI's format


class Answers(ABC):
    """`date` is what a chat template that reads the clock takes for today, and `round` the redo under way.

    `openai` says that the input has rows in OpenAI's format, and `version` is that of the job's state. Such a row
    chooses the model without an adapter by any of the `base_names`.
    """

    pooling: str | None = None  # as `Job` stores it
    uses_prefix_cache = True  # whether a row may start from tokens that are in the cache

    def __init__(
        self,
        settings: Settings,
        prompts: Prompts,
        date: str | None,
        openai: bool,
        round: int = 0,
        version: int = VERSION,
        base_names: tuple[str, ...] = (),
    ) -> None:
        self.settings, self.prompts, self.openai = settings, prompts, openai
        self._round, self._version, self._base_names = round, version, base_names
        self.schema = Schema.of(settings)
        self._template_args = ({"date": date} if date else {}) | settings.template_args
        if (settings.system is not None or settings.template_args) and not prompts.template.available:
            prompts.render([], None, None)  # raises with the remedy, once for the whole job
        prompts.adapter(settings.sampling.get("lora"))  # so does a name that no adapter has
        self._prepare()

    def _prepare(self) -> None:  # noqa: B027
        """Raises a JaxinferError if no row could run."""

    @abstractmethod
    def start(self, item: Item) -> Work:
        """Raises a JaxinferError for a row that cannot run."""

    @abstractmethod
    def finished(self, work: Work) -> tuple[Done, bytes]: ...

    @abstractmethod
    def _error_row(self, item: Item, error: str) -> Json: ...

    def failed(self, item: Item, error: str) -> tuple[Done, bytes]:
        return self._saved(item, self._error_row(item, f"line {item.row.line}: {error}"), "error")

    def _saved(
        self, item: Item, row: Json, status: str, prompt_tokens: int = 0, completion_tokens: int = 0
    ) -> tuple[Done, bytes]:
        return Done(item.position, item.digest, self._round, status, prompt_tokens, completion_tokens), _encoded(row)

    def _with_extras(self, item: Item, row: Json, reserved: Container[str]) -> Json:
        """Adds the fields that are carried through. One whose name is `reserved` gets a prefix."""
        extras = self.schema.extras(item.row)
        for name, value in extras.items():
            free = name
            while free in reserved or (free != name and (free in extras or free in row)):
                free = f"input_{free}"
            row[free] = value
        return row

    def _spelled(self, ids: list[int]) -> str:
        return b"".join(map(self.prompts.tokenizer.token_bytes, ids)).decode(errors="replace")

    def _messages(self, record: Record) -> Any:
        """None if the prompt goes in as it is."""
        system = self.settings.system if record.system is None else record.system
        messages = record.messages
        if messages is None:
            wants_chat = system is not None or bool(record.tools or record.template_args)
            if self.settings.raw or not isinstance(record.prompt, str):
                if wants_chat and isinstance(record.prompt, str | list):
                    raise InputError(
                        "a raw prompt or token ids skip the chat template, so system and tools cannot apply"
                    )
                return None
            if not wants_chat and not self.prompts.template.available:
                return None
            messages = [{"role": "user", "content": record.prompt}]
        return self._with_system(messages, system)

    @staticmethod
    def _with_system(messages: Any, system: str | None) -> Any:
        """A conversation's own system message stands."""
        if system is None or not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
            return messages
        has_own = str(messages[0].get("role")).strip().lower() in ("system", "developer")
        return messages if has_own else [{"role": "system", "content": system}, *messages]

    def _raw_ids(self, pieces: list[str]) -> list[int]:
        """Control tokens count in the template's own text, and stay text in the row's values."""
        tokenizer = self.prompts.tokenizer
        parts: list[Any] = []
        for place, piece in enumerate(pieces):
            parts += [piece] if place % 2 else tokenizer.controls.split(piece)
        runs = groupby(parts, lambda part: isinstance(part, str))
        return tokenizer.encode_parts([p for is_text, run in runs for p in (["".join(run)] if is_text else run)], None)


def _encoded(row: Json) -> bytes:
    try:
        text = json.dumps(row, ensure_ascii=False, allow_nan=False)
    except ValueError:  # an infinity among the fields that are carried through
        text = json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None), ensure_ascii=False)
    return (text if text.isascii() else text.translate(_LINE_BREAKS)).encode(errors="backslashreplace")
