"""How a chat model marks up its reply, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

ToolFormatName = Literal["xml", "json", "llama", "mistral"]


@dataclass(frozen=True)
class ThinkMarkers:
    open: str
    close: str
    open_ids: tuple[int, ...]
    close_ids: tuple[int, ...]


@dataclass(frozen=True)
class ToolFormat:
    """A call stands between `open` and `close`, either of which may be empty or a control token. Between them is

    xml:      \\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n  (strings raw, the rest JSON)
    json:     \\n{"name": NAME, "arguments": {...}}\\n
    llama:    {"name": NAME, "parameters": {...}}  (the whole reply)
    mistral:  [{"name": NAME, "arguments": {...}}, ...]
    """

    name: ToolFormatName
    open: str
    close: str
    arguments_key: str
    open_ids: tuple[int, ...] = ()
    close_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class ReplyFormat:
    think: ThinkMarkers | None = None  # None: the model does not reason
    starts_in_reasoning: bool = False  # the prompt has opened the think block
    may_open_reasoning: bool = False  # the prompt has neither opened nor closed it
    tools: tuple[dict[str, Any], ...] = ()  # the functions on offer: name, description, parameters
    tool_format: ToolFormat | None = None  # None without tools
    drops_leading_space: bool = False  # the reply's first space is SentencePiece's prefix


TOOL_FORMATS = {
    "xml": ToolFormat("xml", "<tool_call>", "</tool_call>", "arguments"),
    "json": ToolFormat("json", "<tool_call>", "</tool_call>", "arguments"),
    "llama": ToolFormat("llama", "", "", "parameters"),
    "mistral": ToolFormat("mistral", "[TOOL_CALLS]", "", "arguments"),
}
