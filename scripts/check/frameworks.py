"""Agent frameworks complete a tool round trip through a server on loopback, with their default model classes.

    pip install "pydantic-ai-slim[openai,anthropic]" openai-agents
    python scripts/check/frameworks.py

The weights are tiny and random, so masks force what the model writes: reasoning and a call, then an answer. The check
is that the framework runs the tool, that the next prompt holds the reasoning, the call and its result, and that the
answer arrives. Run it from a checkout, whose test data it uses.
"""

import asyncio
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

# Before any client is imported: no traces, no telemetry, no check for updates, and no proxy.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "ANTHROPIC_OPEN_TELEMETRY": "false", "OTEL_SDK_DISABLED": "true"}
os.environ |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
sys.path.append(str(Path(__file__).resolve().parents[2]))

import pydantic

from jaxinfer import LLM
from jaxinfer.grammar import masks
from jaxinfer.grammar.choice import ChoiceSampler
from tests.server.serving import serving
from tests.text.vocabularies import TEMPLATES
from tests.tiny_models import write_folder

QUESTION, ANSWER = "What is the weather in Cork?", '{"sky": "rain"}'
THOUGHT = "<think>\nI need data.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Cork"}}\n</tool_call>'
RESULT = "<tool_response>\nRain in Cork\n</tool_response>"


class Weather(pydantic.BaseModel):
    sky: str


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}"


async def openai_agents(stream: bool, typed: bool) -> Any:
    import agents

    agents.set_tracing_disabled(True)
    tools, output_type = [agents.function_tool(weather)], Weather if typed else None
    # The typed run names a model. Without a name, the framework sends its own model's settings, with reasoning off.
    agent = agents.Agent("forecaster", tools=tools, output_type=output_type, model="tiny" if typed else None)
    if not stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


def pydantic_ai_with(model: str) -> Callable[[bool, bool], Awaitable[Any]]:
    async def run(stream: bool, typed: bool) -> Any:
        import pydantic_ai

        output_type = pydantic_ai.PromptedOutput(Weather) if typed else str
        agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather], output_type=output_type)
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    return run


FRAMEWORKS = [
    ("openai-agents", "/v1/responses", openai_agents),
    ("pydantic-ai, openai:", "/v1/responses", pydantic_ai_with("openai:tiny")),
    ("pydantic-ai, anthropic:", "/v1/messages", pydantic_ai_with("anthropic:tiny")),
]


@contextmanager
def scripted(llm: LLM) -> Iterator[list[str]]:
    """The model calls the tool until it has seen the result, and then answers. Yields the prompts that it meets."""
    prompts: list[str] = []

    def mask(sampler: ChoiceSampler, drafted: int = 0) -> Any:
        prompt = b"".join(map(llm.tokenizer.token_bytes, sampler.prompt_ids)).decode()
        if not sampler.generated:
            prompts.append(prompt)
        thought = "" if prompt.rstrip().endswith("</think>") else THOUGHT
        script = llm.tokenizer.encode(f"{thought}{ANSWER if RESULT in prompt else CALL}<|im_end|>", special=True)
        return masks.only([script[len(sampler.generated)]], llm.engine.prompts.vocab_size)

    with patch.multiple(ChoiceSampler, mask=mask, lookahead=1, can_speculate=False):
        yield prompts


async def check_all(server: Any, prompts: list[str]) -> None:
    def served(route: str) -> str:
        lines = server.send("/metrics", headers={"x-api-key": "k"}, method="GET")[1].splitlines()
        return next((line for line in lines if f'_total{{route="{route}",status="200"}}' in line), "")

    for name, route, run in FRAMEWORKS:
        for stream, typed in (False, False), (True, False), (False, True), (True, True):
            prompts.clear()
            before, output = served(route), await run(stream, typed)
            assert output == (Weather(sky="rain") if typed else ANSWER), output
            first, second = prompts
            thought = "" if first.rstrip().endswith("</think>") else THOUGHT
            assert thought + CALL in second and RESULT in second, second
            assert served(route) != before, f"{name} did not call {route}"
            print(f"{name} {route}, {stream=}, {typed=}, reasoning={bool(thought)}: passed", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_folder(folder, max_position_embeddings=4096)
        with (
            LLM(model, chat_template=TEMPLATES["qwen3"], progress=False) as llm,
            serving(llm, api_key="k") as server,
            scripted(llm) as prompts,
        ):
            url = f"http://127.0.0.1:{server.port}"
            os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="k")
            os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="k")
            asyncio.run(check_all(server, prompts))


if __name__ == "__main__":
    main()
