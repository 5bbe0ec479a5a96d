"""Serves a trained reasoning model on loopback, and checks that it reasons, answers and uses a tool.

    python scripts/check/reasoning.py SmolLM3-3B-Q4_K_M.gguf [--only CHECK...] [SERVE FLAGS]

Decoding is greedy. It prints every reply, and exits with 1 if a check fails. It needs the `openai` package.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai

Message = dict[str, Any]

SUM = {"role": "user", "content": "What is 17 + 26?"}
LOCKER = {"role": "user", "content": "What is the code of Greta's locker?"}
CODE = "7391"  # only the tool knows it
OWNER = {"type": "object", "properties": {"owner": {"type": "string"}}, "required": ["owner"]}
TOOL = {"name": "locker_code", "description": "Looks up the code of a person's locker.", "parameters": OWNER}
TOOLS = [{"type": "function", "function": TOOL}]
MARKUP = re.compile(r"</?think>|\[/?THINK\]|tool_call|<\||\|>")


class Failed(Exception):
    pass


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise Failed(claim)


def ask(client: openai.OpenAI, messages: list[Message], *, thinks: bool, **options: Any) -> Message:
    """The reply as a message. The request is sent plainly and as a stream, and the two must agree."""
    request: Any = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 1500, **options}
    request["reasoning_effort"] = "medium" if thinks else "none"
    response = client.chat.completions.create(**request)
    reply, reason = response.choices[0].message.model_dump(exclude_none=True), response.choices[0].finish_reason
    print(json.dumps(reply, ensure_ascii=False), response.usage.model_dump_json(exclude_none=True), flush=True)
    expect(reason == ("tool_calls" if reply.get("tool_calls") else "stop"), f"the model ends its turn, not by {reason}")
    expect(not MARKUP.search(reply.get("content", "")), "the answer holds no markup")
    expect(thinks or not reply.get("reasoning_content"), "there is no reasoning while it is off")

    chunks = client.chat.completions.create(**request, stream=True)
    deltas = [choice.delta.model_dump(exclude_none=True) for chunk in chunks for choice in chunk.choices]
    for field in "content", "reasoning_content":
        expect("".join(delta.get(field, "") for delta in deltas) == reply.get(field, ""), f"a stream has that {field}")
    streamed = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    expect(streamed == [call["function"] for call in reply.get("tool_calls", [])], "a stream has those calls")
    return reply


def reasons(client: openai.OpenAI) -> None:
    reply = ask(client, [SUM], thinks=True)
    expect(reply.get("reasoning_content") and "43" in reply.get("content", ""), "it reasons, and then says 43")
    again = ask(client, [SUM, reply, {"role": "user", "content": "Double that."}], thinks=False)
    expect("86" in again.get("content", ""), "it goes on from its own reply")


def keeps_a_budget(client: openai.OpenAI) -> None:
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    reply = ask(client, [SUM], thinks=True, response_format=form, extra_body={"thinking_budget": 24})
    expect(0 < len(reply.get("reasoning_content", "").split()) <= 24, "it reasons within the budget")
    expect(json.loads(reply["content"]) == {"sum": 43}, "the answer follows the schema")


def round_trip(client: openai.OpenAI, thinks: bool, tool_choice: str, keeps_reasoning: bool = True) -> None:
    reply = ask(client, [LOCKER], thinks=thinks, tools=TOOLS, tool_choice=tool_choice)
    calls = reply.get("tool_calls", [])
    expect([json.loads(call["function"]["arguments"]) for call in calls] == [{"owner": "Greta"}], "it calls the tool")
    if not keeps_reasoning:  # as many clients send a reply back
        reply.pop("reasoning_content", None)
    result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": json.dumps({"code": CODE})}
    answer = ask(client, [LOCKER, reply, result], thinks=thinks, tools=TOOLS)
    expect(CODE in answer.get("content", "") and not answer.get("tool_calls"), "it answers from the tool's result")


CHECKS = {
    "reasoning": reasons,
    "budget": keeps_a_budget,
    "tool": lambda client: round_trip(client, thinks=False, tool_choice="auto"),
    "reasoned-tool": lambda client: round_trip(client, thinks=True, tool_choice="auto"),
    "dropped-reasoning": lambda client: round_trip(client, thinks=True, tool_choice="required", keeps_reasoning=False),
    "forced-tool": lambda client: round_trip(client, thinks=False, tool_choice="required"),
}


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "jaxinfer", "serve", model, "--port", "0", "--context", "4096", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout is not None
        try:
            for line in server.stdout:
                sys.stderr.write(line)
                if address := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(server.stdout,), daemon=True).start()
            direct = openai.DefaultHttpxClient(trust_env=False)  # whatever proxy the environment names
            yield openai.OpenAI(base_url=f"{address[0]}/v1", api_key="-", timeout=None, http_client=direct)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args, flags = parser.parse_known_args()
    failed = []
    with serving(args.model, flags) as client:
        for name in args.only:
            try:
                CHECKS[name](client)
            except Failed as claim:
                failed.append(name)
                print(f"{name}: FAILED. Expected: {claim}", flush=True)
            else:
                print(f"{name}: passed", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
