"""`jaxinfer generate`: answers for prompts from arguments, a file or stdin."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from jaxinfer.cli.options import JsonFlag, ModelArgument, ModelFlags, PromptFlags, SamplingFlags, read_user_text
from jaxinfer.cli.terminal import Screen
from jaxinfer.errors import InputError
from jaxinfer.results import Result, throughput


def generate(
    model: ModelArgument,
    prompts: Annotated[list[str] | None, Argument(help="One or more prompts. With none, or -, stdin is one.")] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A file with a prompt on each line; - is stdin.")] = None,
    as_json: JsonFlag = False,
    *,
    prompting: PromptFlags,
    sampling: SamplingFlags,
    loading: ModelFlags,
) -> None:
    """Answer one or more prompts. A single answer is streamed."""

    params = sampling.params()
    sampling.check_adapter(loading)
    if not as_json:
        sampling.refuse_logprobs("add --json")
    prompting.as_chat(has_template=False)  # refuses contradictory flags before the model is loaded
    texts = _read_prompts(prompts or [], file)
    began = time.perf_counter()
    from jaxinfer.llm import LLM

    with LLM(loading.find_text_model(model), **loading.given()) as llm:
        loaded = time.perf_counter()
        as_chat, arguments = prompting.as_chat(llm.engine.prompts.template.available), prompting.arguments() or None
        if len(texts) == 1 and params.n == 1 and not as_json:
            stream = llm.stream(prompting.messages(texts[0]) if as_chat else texts[0], params, template_args=arguments)
            results, screen = [], Screen()
            for chunk in stream:
                screen.write(chunk.reasoning, chunk.text)
                results += [chunk.result] if chunk.result else []
            screen.end_answer()
        else:
            conversations = [prompting.messages(text) for text in texts]
            results = (
                llm.chat(conversations, params, template_args=arguments) if as_chat else llm.generate(texts, params)
            )
            _print_results(texts, results, as_json)
        print(_summary(loaded - began, results), file=sys.stderr)
    if any(result.error for result in results):
        raise Exit(1)


def _read_prompts(arguments: list[str], file: Path | None) -> list[str]:
    if not arguments and file is None:
        if sys.stdin.isatty():
            raise InputError("there is no prompt; give one as an argument, on stdin or with --file")
        arguments = ["-"]
    texts = [read_user_text(Path("-")).rstrip("\n") if text == "-" else text for text in arguments]
    if file is not None:
        lines = [line.rstrip() for line in read_user_text(file).split("\n") if line.strip()]
        if not lines:
            raise InputError(f"{file} has no prompts; put one on each line")
        texts += lines
    return texts


def _print_results(texts: list[str], results: list[Result], as_json: bool) -> None:
    for number, (text, result) in enumerate(zip(texts, results, strict=True), 1):
        if as_json:
            print(json.dumps({"prompt": text, **result.to_dict()}))
            continue
        for index, choice in enumerate(result.choices, 1):
            label = f"{number}.{index}" if len(result.choices) > 1 else f"{number}"
            answer = f"(error: {result.error})" if choice.finish_reason == "error" else choice.text
            Screen().write("", f"[{label}] {' '.join(text.split()):.100}\n{answer}\n\n")


def _summary(load_seconds: float, results: list[Result]) -> str:
    """Speeds over all prompts together, and how many answers were cut short."""

    parts = [f"load {load_seconds:.2f} s"]
    for phase, (tokens, seconds) in throughput(results).items():
        parts.append(f"{phase} {tokens} tokens" + (f", {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""))
    if cut := sum(choice.finish_reason == "length" for result in results for choice in result.choices):
        parts.append(f"{cut} cut short by --max-tokens or the context")
    return " | ".join(parts)
