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
    """A call stands between `open` and `close`. Any marker may be empty or a control token. Between them is

    xml:      \\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n  (strings raw, the rest JSON)
    json:     \\n{"name": NAME, "arguments": {...}}\\n
    llama:    {"name": NAME, "parameters": {...}}  (the whole reply)
    mistral:  [{"name": NAME, "arguments": {...}}, ...]
              or, if there is a `before_arguments`, one call: NAME[CALL_ID]ID[ARGS]{...}, with or without the id
    """

    name: ToolFormatName
    open: str
    close: str
    arguments_key: str = "arguments"
    before_id: str = ""
    before_arguments: str = ""


@dataclass(frozen=True)
class ReplyFormat:
    think: ThinkMarkers | None = None  # None: the model does not reason
    starts_in_reasoning: bool = False  # the prompt has opened the think block
    may_open_reasoning: bool = False  # the prompt has neither opened nor closed it
    tools: tuple[dict[str, Any], ...] = ()  # the functions on offer: name, description, parameters
    tool_format: ToolFormat | None = None  # None without tools
    drops_leading_space: bool = False  # the reply's first space is SentencePiece's prefix
    begun: str = ""  # the start of the answer, where the prompt ends with it
    continues_reasoning: bool = False  # the prompt ends with the start of the reasoning

    @property
    def markers(self) -> set[str]:
        """The markup that the parser looks for."""
        think, form = self.think, self.tool_format
        markers = [think.open, think.close] if think else []
        markers += [form.open, form.close, form.before_id, form.before_arguments] if form else []
        return set(markers) - {""}


THINK_FORMATS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
TOOL_FORMATS = {
    "xml": ToolFormat("xml", "<tool_call>", "</tool_call>"),
    "json": ToolFormat("json", "<tool_call>", "</tool_call>"),
    "llama": ToolFormat("llama", "", "", arguments_key="parameters"),
    "mistral": ToolFormat("mistral", "[TOOL_CALLS]", ""),
    "mistral-args": ToolFormat("mistral", "[TOOL_CALLS]", "", before_arguments="[ARGS]"),
    "mistral-call-id": ToolFormat("mistral", "[TOOL_CALLS]", "", before_id="[CALL_ID]", before_arguments="[ARGS]"),
}
