"""What gpt-oss's harmony templates need beyond the others: their settings, their history and a prompt's ending."""

from typing import Any

from jaxinfer.errors import InputError
from jaxinfer.text.chat.history import loses_instructions, one_call_a_turn
from jaxinfer.text.chat.messages import Message
from jaxinfer.text.reply.markup import ANALYSIS, CHANNEL, FINAL, MESSAGE, NEXT_MESSAGE
from jaxinfer.text.reply.tool_calls import dumps

EFFORTS = ("low", "medium", "high")


def with_effort(arguments: dict[str, Any]) -> dict[str, Any]:
    """The template writes any effort into the prompt, but the model knows three. "none" switches thinking off."""
    effort = arguments.get("reasoning_effort")
    if effort not in (*EFFORTS, "none", None):
        raise InputError(f"reasoning_effort must be {', '.join(EFFORTS)} or none for this model, not {effort!r:.40}")
    thinks = arguments.get("enable_thinking", effort != "none")
    if effort == "none" or (effort is None and not thinks):
        effort = EFFORTS[0]
    others = {key: value for key, value in arguments.items() if key != "reasoning_effort"}
    return others | {"enable_thinking": thinks} | ({"reasoning_effort": effort} if effort else {})


def readable_messages(messages: list[Message]) -> list[Message]:
    """The template shows only a message's first call, and before it either text or reasoning."""

    def with_one_text(message: Message) -> Message:
        if "tool_calls" not in message or not (message["content"] and message.get("reasoning_content")):
            return message
        return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}"}

    return one_call_a_turn(list(map(with_one_text, messages)))


def readable_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template breaks on a tool without a description, and on a default of `enum` or `oneOf` that is no string."""

    def readable(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": dumps(schema["default"])}
        return schema

    functions = [tool["function"] | {"description": tool["function"].get("description") or ""} for tool in tools]
    for function in functions:
        if isinstance(properties := (function.get("parameters") or {}).get("properties"), dict):
            properties = {name: readable(schema) for name, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": properties}
    return [tool | {"function": function} for tool, function in zip(tools, functions, strict=True)]


def refuse_lost_instructions(messages: list[Message], text: str) -> None:
    if loses_instructions(messages, text):
        raise InputError("this chat template leaves out later system messages. Keep one system message, at the start.")


def without_thinking(has_tools: bool) -> tuple[str, str]:
    """An empty analysis to end the prompt with, since the template has no switch, and the header that this opens."""
    answer = "" if has_tools else FINAL + MESSAGE  # with tools, the channel is the model's choice
    return CHANNEL + ANALYSIS + MESSAGE + NEXT_MESSAGE + answer, CHANNEL + answer
