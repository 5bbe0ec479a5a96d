"""Flags that several commands share.

A command takes a whole group through one parameter annotated with its class, such as `loading: ModelFlags`.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from jaxinfer.config import BACKENDS
from jaxinfer.errors import InputError, warn_once
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.sources.files import MAX_TEXT_BYTES, decode_text, parse_json

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

ModelArgument = Annotated[str, Argument(help="A GGUF file, a model's folder, owner/repo or owner/repo:Q4_K_M.")]
JsonFlag = Annotated[bool, Option("--json", help="Print machine-readable output.")]
# Each makes an option that `--help` lists under this heading.
_prompt = functools.partial(Option, rich_help_panel="Prompt")
_length = functools.partial(Option, rich_help_panel="Length of the answer")
_sampling = functools.partial(Option, rich_help_panel="Sampling")
_penalty = functools.partial(Option, rich_help_panel="Penalties")
_output = functools.partial(Option, rich_help_panel="Structured output and logprobs")
_loading = functools.partial(Option, rich_help_panel="Loading")
_hardware = functools.partial(Option, rich_help_panel="Hardware and speed")
_memory = functools.partial(Option, rich_help_panel="Memory")


def _tokens(text: str) -> int:
    """k is 1000 and K is 1024, as in vLLM."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kK])", text.strip()):
        return int(Decimal(match[1]) * (1000 if match[2] == "k" else 1024))
    try:
        return int(text)
    except ValueError:
        raise BadParameter(f"{text!r:.40} is not a number of tokens, such as 8192, 100k or 32K") from None


def _adapters(flags: list[str]) -> str | dict[str, str]:
    """`LLM`'s `lora`. A path that exists is a path, even with an equals sign in it, as a run's folder often has."""
    named: dict[str, str] = {}
    for flag in flags:
        name, equals, adapter = flag.partition("=")
        if not equals or os.path.exists(os.path.expanduser(flag)):
            if len(flags) > 1:
                raise InputError(f"several adapters need names, as in --lora NAME={flag:.100}; they are never added up")
            return flag
        if name in named:
            raise InputError(f"--lora gives the name {name!r:.60} twice")
        named[name] = adapter
    return named


@dataclass(frozen=True)
class FlagGroup:
    def given(self) -> dict[str, Any]:
        """The flags that were set, as keyword arguments for the library."""
        return {name: value for name, value in vars(self).items() if value is not None and value != []}


@dataclass(frozen=True)
class WeightFlags(FlagGroup):
    """Which weights to load, and what runs them."""

    quantize: Annotated[str | None, _loading(help="Quantize float weights while loading: q4_k_m, iq4_xs, ...")] = None
    tokenizer: Annotated[str | None, _loading(help="Take the tokenizer and template from another model.")] = None
    revision: Annotated[str | None, _loading(help="Pin a hub revision.")] = None
    backend: Annotated[str | None, _hardware(help=f"One of {', '.join(BACKENDS)}.")] = None
    threads: Annotated[int | None, _hardware(help="CPU threads. Default: all cores.")] = None
    progress: Annotated[bool | None, _loading(help="Show progress bars. Default: on a terminal.")] = None


@dataclass(frozen=True)
class ModelFlags(WeightFlags):
    """`LLM(model, **flags.given())`."""

    lora: Annotated[
        list[str] | None,
        _loading(metavar="[NAME=]ADAPTER", help="A LoRA adapter for every request; or, repeatable, a named one."),
    ] = None
    chat_template: Annotated[str | None, _loading(help="A Jinja file to use as the chat template.")] = None
    context: Annotated[
        int | None,
        _memory(parser=_tokens, metavar="TOKENS", help="Longest sequence, such as 100k. Default: the most that fits."),
    ] = None
    kv_cache: Annotated[str | None, _memory(help="The KV cache's type: auto, f16, q8, q4 or q3.")] = None
    memory: Annotated[str | None, _memory(help="Budget per device, such as 8GiB. Default: what is free.")] = None
    kv_placement: Annotated[str | None, _memory(help="Where the cache lives: auto, device or host.")] = None
    device_layers: Annotated[int | None, _memory(help="How many layers' weights stay on the device.")] = None
    expert_placement: Annotated[str | None, _memory(help="Where experts live: auto, device or host.")] = None
    devices: Annotated[int | None, _hardware(help="Split the model over this many devices. Default: 1.")] = None
    replicas: Annotated[int | None, _hardware(help="Copies of the model that share the prompts. Default: 1.")] = None
    max_batch: Annotated[int | None, _memory(help="Most sequences that run at once.")] = None
    prefix_cache: Annotated[bool | None, _hardware(help="Compute shared prefixes once. Default: on.")] = None
    speculate: Annotated[str | None, _hardware(help="Speculation: auto, lookup, off, or a draft.")] = None

    def given(self) -> dict[str, Any]:
        return super().given() | ({"lora": _adapters(self.lora)} if self.lora else {})

    def find_text_model(self, model: str) -> Any:
        """What to give `LLM` in a command that takes only text, once it is known to have a tokenizer."""
        from jaxinfer.sources.resolve import resolve
        from jaxinfer.text.tokenizer import require_tokenizer

        source = resolve(model, revision=self.revision, weights=False)
        require_tokenizer(source if self.tokenizer is None else resolve(self.tokenizer, weights=False))
        return source


@dataclass(frozen=True)
class PrefixFlags(FlagGroup):
    """Files that `LLM.save_prefix` wrote."""

    prefix: Annotated[
        list[Path] | None,
        _loading(exists=True, dir_okay=False, metavar="FILE", help="Load a saved prefix into the cache. Repeatable."),
    ] = None

    def check(self, loading: ModelFlags) -> None:
        if self.prefix and loading.prefix_cache is False:
            raise InputError("--prefix loads into the prefix cache, which --no-prefix-cache switches off; drop one")

    def load(self, llm: "LLM") -> None:
        for path in self.prefix or ():
            print(f"loaded a prefix of {llm.load_prefix(path):,} tokens from {path}", file=sys.stderr)


@dataclass(frozen=True)
class SamplingFlags(FlagGroup):
    """The fields of `SamplingParams`."""

    max_tokens: Annotated[int | None, _length(help="Most tokens to generate.")] = None
    min_tokens: Annotated[int | None, _length(help="Do not end the turn before this many tokens.")] = None
    temperature: Annotated[float | None, _sampling(help="0 is greedy. Default: the model's own, else 0.8.")] = None
    top_k: Annotated[int | None, _sampling(help="Keep the k likeliest tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling(help="Keep the likeliest tokens up to this total probability.")] = None
    min_p: Annotated[float | None, _sampling(help="Drop tokens below this share of the best one's probability.")] = None
    typical_p: Annotated[float | None, _sampling(help="Locally typical sampling.")] = None
    tail_free_z: Annotated[float | None, _sampling(help="Tail-free sampling.")] = None
    temperature_last: Annotated[bool | None, _sampling("--temperature-last", help="Filter first, like llama.cpp.")] = (
        None
    )
    mirostat: Annotated[int | None, _sampling(help="Mirostat version 1 or 2, in place of the filters.")] = None
    mirostat_tau: Annotated[float | None, _sampling(help="Mirostat's target surprise.")] = None
    mirostat_eta: Annotated[float | None, _sampling(help="Mirostat's learning rate.")] = None
    seed: Annotated[int | None, _sampling(help="Makes sampling repeatable.")] = None
    n: Annotated[int | None, _sampling("--n", "-n", help="Choices per prompt.")] = None
    stop: Annotated[list[str] | None, _length(help="End at this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, _length(help="End at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool | None, _length("--ignore-eos", help="Go on past the end of the turn.")] = None
    repetition_penalty: Annotated[float | None, _penalty(help="Above 1 discourages tokens already seen.")] = None
    presence_penalty: Annotated[float | None, _penalty(help="Subtracted once for a token already generated.")] = None
    frequency_penalty: Annotated[float | None, _penalty(help="Subtracted for each time it was generated.")] = None
    penalty_window: Annotated[int | None, _penalty(help="The penalties see this many latest tokens.")] = None
    logit_bias: Annotated[str | None, _penalty(help='JSON such as {"42": -5}, or a file that holds it.')] = None
    logprobs: Annotated[int | None, _output(help="Report each token's logprob and this many alternatives.")] = None
    prompt_logprobs: Annotated[int | None, _output(help="The same for the prompt's tokens.")] = None
    json_schema: Annotated[str | None, _output(help="A JSON schema for the answer, or a file that holds it.")] = None
    strict_schema: Annotated[
        bool | None, _output("--strict-schema", help="Refuse a schema that can be enforced only in part.")
    ] = None
    regex: Annotated[str | None, _output(help="A pattern that the answer must match.")] = None
    choices: Annotated[list[str] | None, _output(help="One allowed answer. Repeatable.")] = None
    thinking_budget: Annotated[int | None, _length(help="Most tokens of reasoning.")] = None
    use_lora: Annotated[str | None, _sampling(metavar="NAME", help="Answer with this one of the named adapters.")] = (
        None
    )

    def params(self) -> SamplingParams:
        values = self.given()
        values["lora"] = values.pop("use_lora", None)
        values |= {name: json_value(name, values[name]) for name in ("logit_bias", "json_schema") if name in values}
        return SamplingParams(**values)

    def check_adapter(self, loading: ModelFlags) -> None:
        """For a command in which nothing else can choose a named adapter."""
        names = list(given) if isinstance(given := loading.given().get("lora"), dict) else []
        if self.use_lora is not None and self.use_lora not in names:
            raise InputError(f"--use-lora names no adapter; add --lora {self.use_lora:.60}=ADAPTER")
        if names and self.use_lora is None:
            warn_once(f"the base model answers, since no named adapter is chosen; add --use-lora {names[0]}")

    def refuse_logprobs(self, remedy: str) -> None:
        if self.logprobs is not None or self.prompt_logprobs is not None:
            raise InputError(f"--logprobs and --prompt-logprobs do not apply here; {remedy}")


@dataclass(frozen=True)
class PromptFlags(FlagGroup):
    """How plain text becomes a prompt."""

    raw: Annotated[bool, _prompt("--raw", help="Send the text as it is, without the chat template.")] = False
    system: Annotated[str | None, _prompt(help="A system message to put first.")] = None
    thinking: Annotated[bool | None, _prompt(help="Let a reasoning model think first. Default: its own.")] = None
    template_args: Annotated[str | None, _prompt(help="JSON of variables for the chat template.")] = None

    def as_chat(self, has_template: bool) -> bool:
        """Whether text goes in as a user turn. Asking for a chat setting without a template is left to fail."""
        wants_chat = self.system is not None or bool(self.arguments())
        if self.raw and wants_chat:
            raise InputError(
                "--raw skips the chat template, so --system, --no-thinking and --template-args cannot apply"
            )
        return not self.raw and (has_template or wants_chat)

    def messages(self, text: str) -> list[dict[str, Any]]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": text}]

    def arguments(self) -> dict[str, Any]:
        """The library's `template_args`."""
        arguments = {} if self.template_args is None else json_value("template_args", self.template_args)
        return arguments if self.thinking is None else arguments | {"enable_thinking": self.thinking}


def read_user_text(path: Path) -> str:
    """A file, a pipe or (for "-") stdin: UTF-8 or marked UTF-16, with every line ending turned into a newline."""
    name = "stdin" if path == Path("-") else path
    with contextlib.nullcontext(sys.stdin.buffer) if name == "stdin" else path.expanduser().open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} has more than {MAX_TEXT_BYTES:,} bytes; `jaxinfer batch` takes larger inputs")
    return decode_text(data, name, InputError)


def json_value(name: str, given: str) -> dict[str, Any]:
    """A JSON object written out in a flag, or in the file that the flag names."""
    flag = "--" + name.replace("_", "-")
    try:
        return parse_json(
            given if given.lstrip().startswith(("{", "[")) else read_user_text(Path(given)), flag, InputError
        )
    except OSError as error:
        raise InputError(f"{flag} takes a JSON object or a file with one; {given!r:.80}: {error.strerror}") from None


def expand_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command as Typer needs it, with a parameter for every flag of its groups."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, FlagGroup):
            groups[parameter.name] = kind
            parameters += inspect.signature(kind).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> Any:
        for name, kind in groups.items():
            values[name] = kind(**{field.name: values.pop(field.name) for field in dataclasses.fields(kind)})
        return command(**values)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return expanded
