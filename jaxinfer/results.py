"""What the calls of `LLM` return."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token under the model's own distribution, before temperature, penalties and filters."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens and their logprobs, best first


@dataclass(frozen=True)
class Choice:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the token that ended the turn included
    finish_reason: FinishReason = "error"
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    logprobs: list[TokenLogprob] | None = None

    @property
    def token_ids(self) -> list[int]:
        """vLLM's name for `tokens`."""
        return self.tokens


@dataclass(frozen=True)
class Timings:
    """Seconds on the clock. Prompts in one batch share that time, and compiling is not part of it."""

    started: float = 0.0  # `time.perf_counter()` when its prefill began
    queued: float = 0.0  # waiting for a place in the batch
    prefill: float = 0.0  # up to the first token
    decode: float = 0.0  # from the first token to the last


@dataclass(frozen=True)
class Result:
    """One prompt's outcome. `text`, `tokens` and the like are those of its first choice."""

    prompt_tokens: list[int]
    choices: list[Choice]
    error: str | None = None
    seed: int | None = None
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    prompt_logprobs: list[TokenLogprob | None] | None = None  # None for the first token, which nothing predicts
    timings: Timings = field(default_factory=Timings, compare=False)
    steps: int = field(default=0, compare=False)  # of the model, that drew the tokens of all choices

    @property
    def tokens_per_step(self) -> float:
        """1 without speculation, and more for every guess that was right."""
        return tokens_per_step([self])

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].tokens

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.choices[0].tool_calls

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        return self.choices[0].logprobs

    @property
    def outputs(self) -> list[Choice]:
        """vLLM's name for `choices`."""
        return self.choices

    @property
    def prompt_token_ids(self) -> list[int]:
        """vLLM's name for `prompt_tokens`."""
        return self.prompt_tokens

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `json.dumps`."""
        return {
            "text": self.text,
            "finish_reason": self.finish_reason,
            "tokens_per_step": self.tokens_per_step,
            **asdict(self),
        }


@dataclass(frozen=True)
class Chunk:
    """The next piece of one choice. A choice's chunks add up to exactly its unstreamed form."""

    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    index: int = 0  # of the choice
    finish_reason: FinishReason | None = None  # on a choice's last chunk
    result: Result | None = None  # on the request's last chunk


@dataclass(frozen=True)
class Score:
    """How likely a continuation is. A pair that cannot run has an `error` and a `logprob` of NaN."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool  # greedy decoding would have written it
    tokens: list[int]
    error: str | None = None


@dataclass(frozen=True)
class Classification:
    """One item's likeliest label. An item that cannot run has an `error`, no `label` and no `probabilities`."""

    label: str | None
    probabilities: dict[str, float]  # in the order of the labels, adding up to 1
    error: str | None = None


def tokens_per_step(results: Sequence[Result]) -> float:
    tokens = sum(len(choice.tokens) for result in results for choice in result.choices)
    return max(1.0, tokens / max(1, sum(result.steps for result in results)))


def throughput(results: Sequence[Result]) -> dict[str, tuple[int, float]]:
    """For "prefill" and "decode": the tokens computed, and the seconds in which any prompt was in that phase."""
    ran = [result for result in results if result.timings.started]

    def covered(spans: list[tuple[float, float]]) -> float:
        total, reached = 0.0, 0.0
        for begin, length in sorted(spans):
            total += max(0.0, begin + length - max(begin, reached))
            reached = max(reached, begin + length)
        return total

    return {
        "prefill": (
            sum(len(result.prompt_tokens) - result.cached_tokens for result in ran),
            covered([(result.timings.started, result.timings.prefill) for result in ran]),
        ),
        "decode": (
            sum(max(0, len(choice.tokens) - 1) for result in ran for choice in result.choices),
            covered([(r.timings.started + r.timings.prefill, r.timings.decode) for r in ran]),
        ),
    }
