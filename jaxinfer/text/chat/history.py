"""Earlier replies, calls and results, rewritten into what a template reads and accepts."""

import json
import re
from collections.abc import Iterator
from itertools import combinations, pairwise, takewhile
from typing import Any

from jaxinfer.text.chat.messages import Message
from jaxinfer.text.reply.markup import DEFAULT_MARKUP, ThinkFormat, ToolFormat
from jaxinfer.text.reply.tool_calls import call_id, dumps, write_calls

_READS_THINKING_PART = re.compile(r"""==\s*['"]thinking['"]""")
_READS_THINKING_FIELD = re.compile(r"""message(\.|\[['"]|\.get\(['"])thinking\b""")
_READS_REASONING = re.compile(r"""reasoning_content|[.'"](reasoning|thinking)\b""")
_NAMES_TOOL_ROLE = re.compile(r"""role['"\])]*\s*[=!]=\s*['"]tool['"]""")


def loses_instructions(messages: list[Message], text: str) -> bool:
    """Whether the rendered `text` lacks a system message that is not the first message."""
    return any(message["role"] == "system" and message["content"].strip() not in text for message in messages[1:])


def as_the_template_reads(
    messages: list[Message], source: str, form: ToolFormat | None, think: ThinkFormat | None
) -> list[Message]:
    """Puts earlier calls and reasoning where the template looks. After the shield, so that markers become tokens."""
    if form and form.short_ids:
        messages = _with_short_ids(messages)
    if form and "tool_calls" not in source:
        messages = _with_calls_in_content(messages, form)
    if "tool_responses" in source and not _NAMES_TOOL_ROLE.search(source):
        messages = _with_results_beside_calls(messages)
    if think and think.is_content_part and _READS_THINKING_PART.search(source):
        messages = _with_thinking_parts(messages)
    return _with_thinking_field(messages) if _READS_THINKING_FIELD.search(source) else messages


def reads_replies_as_text(source: str, think: ThinkFormat) -> bool:
    """Whether a template that knows reasoning has no field for it or for calls."""
    return think.close in source and "tool_calls" not in source and not _READS_REASONING.search(source)


def with_reasons_for_calls(messages: list[Message], source: str, think: ThinkFormat) -> list[Message]:
    """Starts the text of each call with its think block. Without one, SmolLM3 calls again and never answers.

    An empty block serves where the client has dropped the reasoning, unless the model may be one that never reasons.
    """

    def written(message: Message) -> Message:
        reasoning, content = str(message.get("reasoning_content", "")), message["content"]
        if think.close in content or not (reasoning or "enable_thinking" in source):
            return message
        block = think.after_open.join([think.open, reasoning, think.close])
        return message | {"content": think.after_open.join(filter(None, [block, content]))}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_model_turns(text: str, add_generation_prompt: bool) -> str:
    """Gemma 4's templates end the turn after a message with both text and calls, and open none for what follows."""
    last = "" if add_generation_prompt else r"|\Z"
    return re.sub(rf"<turn\|>\n(?!<\|turn>{last})", r"\g<0><|turn>model\n", text)


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Rewrites other services' call ids in the form that Mistral's templates demand."""

    def short(given: Any) -> str:
        return given if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given) else call_id(str(given))

    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = short(call.get("id"))
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))
    return messages


def _with_thinking_parts(messages: list[Message]) -> list[Message]:
    """Mistral's templates read earlier reasoning from a part of the content."""

    def parts(message: Message) -> list[dict[str, str]]:
        return [
            {"type": "thinking", "thinking": message["reasoning_content"]},
            {"type": "text", "text": message["content"]},
        ]

    return [
        m | {"content": parts(m)} if m["role"] == "assistant" and m.get("reasoning_content") else m for m in messages
    ]


def _with_thinking_field(messages: list[Message]) -> list[Message]:
    """LFM2.5's and gpt-oss's templates read earlier reasoning from `thinking`."""
    return [m | {"thinking": m["reasoning_content"]} if m.get("reasoning_content") else m for m in messages]


def _with_calls_in_content(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Some templates teach calls but read no `tool_calls`. They expect earlier ones in the text."""

    def written(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        content = form.between.join(filter(None, [message["content"], write_calls(calls, form)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    return [written(message) if "tool_calls" in message else message for message in messages]


def _with_results_beside_calls(messages: list[Message]) -> list[Message]:
    """Gemma 4's first templates have no tool role. They read `tool_responses` from the message that made the calls."""
    rewritten: list[Message] = []
    for message in messages:
        caller = rewritten[-1] if rewritten and "tool_calls" in rewritten[-1] else None
        if caller and message["role"] == "tool":
            calls, results = caller["tool_calls"], caller.get("tool_responses", [])
            by_id = [call for call in calls if "id" in call and call["id"] == message.get("tool_call_id")]
            call = by_id[0] if by_id else calls[min(len(results), len(calls) - 1)]
            caller["tool_responses"] = [*results, {"name": call["function"]["name"], "response": message["content"]}]
        elif caller and message["role"] == "assistant" and not caller["content"] and "tool_calls" not in message:
            caller["content"] = message["content"]  # the answer goes on in the same turn
        else:
            rewritten.append(dict(message))
    return rewritten


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Writes tools, calls and results into ordinary messages, for a template that knows none of them."""
    written: list[Message] = []
    messages = _with_calls_in_content(messages, DEFAULT_MARKUP.calls)
    for previous, message in zip([{"role": ""}, *messages], messages, strict=False):
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if role == "user" and previous["role"] == "tool":
            content = f"{written.pop()['content']}\n{content}"
        written.append(message | {"role": role, "content": content})
    if tools:
        written[0]["content"] = (
            "You can call these functions:\n"
            + "\n".join(dumps(tool["function"]) for tool in tools)
            + '\n\nTo call one, answer in this form:\n<tool_call>\n{"name": "NAME", "arguments": {"KEY": VALUE}}\n'
            + f"</tool_call>\n\n{written[0]['content']}"
        )
    return written


def rewritings(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation in other forms, least changed first, for templates that refuse their own model's replies."""
    repairs = (one_call_a_turn, _with_answers_to_calls, _without_empty_turns, _with_reasoning, _arguments_as_text)
    seen = [messages]
    for count in range(1, len(repairs) + 1):
        for chosen in combinations(repairs, count):
            rewritten = messages
            for repair in chosen:
                rewritten = repair(rewritten)
            if rewritten not in seen:
                seen.append(rewritten)
                yield rewritten


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's templates take one call in a message. Each is followed by its result: by id, or else in order."""
    rewritten: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            rewritten.append(message)
            continue
        following = (messages[index] for index in range(at, len(messages)))
        results = list(takewhile(lambda result: result["role"] == "tool", following))
        at += len(results)
        place_of_id = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        if len(place_of_id) < len(calls):
            place_of_id = {}
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        for place, result in enumerate(results):
            turns[place_of_id.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        rewritten += [part for turn in turns for part in turn]
    return rewritten


def _with_answers_to_calls(messages: list[Message]) -> list[Message]:
    """Mistral's templates want an answer between a call, or its result, and the user's next message."""
    rewritten = messages[:1]
    for previous, message in pairwise(messages):
        if message["role"] == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            rewritten.append({"role": "assistant", "content": ""})
        rewritten.append(message)
    return rewritten


def _without_empty_turns(messages: list[Message]) -> list[Message]:
    """A reply is empty if it was cut off while reasoning, or if the model ended its turn at once."""
    return [
        message | {"content": " "}
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        else message
        for message in messages
    ]


def _with_reasoning(messages: list[Message]) -> list[Message]:
    """Some templates insist on the field, which a reply without reasoning lacks."""
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    """Some templates were written for OpenAI's form, in which the arguments are JSON text."""

    def as_text(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
