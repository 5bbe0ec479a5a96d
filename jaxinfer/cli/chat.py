"""`jaxinfer chat`: a conversation in the terminal."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from typer import Exit

from jaxinfer.cli.options import ModelArgument, ModelFlags, PrefixFlags, PromptFlags, SamplingFlags
from jaxinfer.cli.terminal import Screen, read_turns
from jaxinfer.errors import CapacityError, InputError, JaxinferError
from jaxinfer.results import Result, throughput
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.engine.core import BaseEngine
    from jaxinfer.engine.requests import Request

HELP = (
    "Enter sends, Alt-Enter starts a new line, Ctrl-C stops an answer. "
    "/clear starts over, /forget drops the older half of the conversation, /exit or Ctrl-D leaves."
)
_CONTEXT_FULL = (
    "The context of {:,} tokens is full. /forget drops the older half of the conversation and /clear all of it; "
    "a larger --context or a smaller --kv-cache holds more."
)
_STOPPED = "stopped"


def chat(
    model: ModelArgument, *, prompting: PromptFlags, sampling: SamplingFlags, loading: ModelFlags, prefixes: PrefixFlags
) -> None:
    """Talk to a model. With --raw, each turn is a text to continue."""
    params = sampling.params()
    sampling.check_adapter(loading)
    if params.n != 1:
        raise InputError("chat shows one answer at a time; use `jaxinfer generate` for --n")
    sampling.refuse_logprobs("use `jaxinfer generate --json`")
    prefixes.check(loading)
    as_chat = prompting.as_chat(has_template=True)
    from jaxinfer.llm import LLM

    with LLM(loading.find_text_model(model), **loading.given()) as llm:
        prompts = llm.engine.prompts
        if as_chat:  # a missing template or a refused setting shows before anything is typed
            prompts.chat(prompting.messages("Hi"), params, None, prompting.arguments())
        prefixes.load(llm)
        conversation = Conversation(llm.engine, params, prompting, Screen())
        if sys.stdin.isatty():
            conversation.screen.note(HELP)
        for text in read_turns():
            if text.strip().lower() in ("/exit", "/quit", "/bye"):
                break
            conversation.take(text)
    if conversation.failed and not sys.stdin.isatty():
        raise Exit(1)


class Conversation:
    def __init__(self, engine: "BaseEngine", params: SamplingParams, prompting: PromptFlags, screen: Screen) -> None:
        self.engine, self.params, self.prompting, self.screen = engine, params, prompting, screen
        self.turns: list[tuple[dict[str, Any], dict[str, Any]]] = []  # question and answer
        self.failed = False

    def take(self, text: str) -> None:
        """One turn or command."""
        command = text.strip().lower()
        if command in ("/clear", "/forget"):
            del self.turns[: (len(self.turns) + 1) // 2 if command == "/forget" else None]
            self.screen.note(f"Turns kept: {len(self.turns)}.")
        elif re.fullmatch(r"/[a-z?]+", command):
            self.screen.note(HELP)
        elif command:
            try:
                self._answer(text)
            except JaxinferError as error:
                self.failed = True
                too_long = isinstance(error, CapacityError) and self.turns
                full = _CONTEXT_FULL.format(self.engine.prompts.context)
                self.screen.note(f"{full} That message was not sent." if too_long else f"error: {error}")

    def _answer(self, text: str) -> None:
        *system, question = self.prompting.messages(text)
        prompts = self.engine.prompts
        with _interrupts() as interrupted:
            if self.prompting.raw:
                request = prompts.completion(text, self.params, stream=True)
            else:
                messages = [*system, *(message for turn in self.turns for message in turn), question]
                request = prompts.chat(messages, self.params, None, self.prompting.arguments(), stream=True)
            result = self._show(request, interrupted)
        if result.error not in (None, _STOPPED):
            raise JaxinferError(result.error)
        if not self.prompting.raw and (result.text or not result.error):
            reasoning = {"reasoning_content": result.reasoning} if result.reasoning else {}
            self.turns.append((question, {"role": "assistant", "content": result.text, **reasoning}))
        self.screen.note(_summary(result, prompts.context))
        if len(result.prompt_tokens) + len(result.tokens) >= prompts.context:
            self.screen.note(_CONTEXT_FULL.format(prompts.context))

    def _show(self, request: "Request", interrupted: list[int]) -> Result:
        self.engine.add(request)
        while not request.done:
            self.engine.wait(lambda: request.chunks or request.done or interrupted)
            if interrupted:
                self.engine.cancel(request, _STOPPED)
            while request.chunks:
                chunk = request.chunks.popleft()
                self.screen.write(chunk.reasoning, chunk.text)
        self.screen.end_answer()
        assert request.result is not None
        return request.result


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Ctrl-C is noted and not raised, so that it lands between two steps and the cache survives. A third one leaves."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 2:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)


def _summary(result: Result, context: int) -> str:
    tokens, seconds = throughput([result])["decode"]
    prompt, written = len(result.prompt_tokens), len(result.tokens)
    parts = [
        f"{written} tokens" + (f", {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""),
        f"{result.tokens_per_step:.2f} tokens/step",
        f"prompt {prompt} tokens, {result.cached_tokens} cached",
        f"context {prompt + written:,} of {context:,}",
    ]
    ending = {"error": [_STOPPED], "length": ["cut short"]}.get(result.finish_reason, [])
    return f"[{' | '.join(parts + ending)}]"
