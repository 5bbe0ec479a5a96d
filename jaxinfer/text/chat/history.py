"""Other ways to write a conversation, for templates that refuse what their own model can reply."""

import json
from collections.abc import Iterator
from itertools import combinations, pairwise, takewhile

from jaxinfer.text.chat.messages import Message


def rewritings(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation in other forms, the least changed first."""
    repairs = (_one_call_a_turn, _with_answers_to_calls, _without_empty_turns, _with_reasoning, _arguments_as_text)
    seen = [messages]
    for count in range(1, len(repairs) + 1):
        for chosen in combinations(repairs, count):
            rewritten = messages
            for repair in chosen:
                rewritten = repair(rewritten)
            if rewritten not in seen:
                seen.append(rewritten)
                yield rewritten


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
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
