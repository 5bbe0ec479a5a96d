"""Greedy requests of random tokens, which may start deep in a cache of random pages."""

from collections.abc import Sequence
from typing import Any

from jaxinfer import LLM, Result, SamplingParams
from jaxinfer.results import throughput
from jaxinfer.tools.bench.rows import Row, random_prompts
from jaxinfer.tools.bench.synthetic import run_from_depth

QUIET: dict[str, Any] = {"speculate": False, "prefix_cache": False, "progress": False}
_LEAST_VOCABULARY = 256


def prompts_of(*lengths: int) -> list[list[int]]:
    prompts = random_prompts(len(lengths), max(lengths), _LEAST_VOCABULARY)
    return [prompt[:length] for prompt, length in zip(prompts, lengths, strict=True)]


def generate(
    llm: LLM, prompts: list[list[int]], tokens: int, depths: Sequence[int] = (), logprobs: int | None = 0
) -> list[Result]:
    """`depths` gives, for the first prompts, the tokens of random cache that come before each."""
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=logprobs)
    depths = [*depths, *[0] * (len(prompts) - len(depths))]
    pairs = zip(prompts, depths, strict=True)
    requests = {llm.engine.prompts.completion([1] * depth + prompt, params): depth for prompt, depth in pairs}
    return run_from_depth(llm, requests)


def bits(result: Result) -> list[tuple[int, float]]:
    """Equal for two results only if their logits were; a NaN equals nothing."""
    return [(entry.token, float(entry.logprob)) for entry in result.logprobs]


def tokens_per_second(llm: LLM, row: Row, steps: int) -> float:
    prompts = prompts_of(*[row.prompt] * row.sequences)
    if row.kind == "prefill":
        return row.prompt / generate(llm, prompts, 1, logprobs=None)[0].timings.prefill
    tokens, seconds = throughput(generate(llm, prompts, 1 + steps, [row.depth], logprobs=None))["decode"]
    return tokens / seconds
