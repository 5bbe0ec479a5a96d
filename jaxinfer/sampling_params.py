"""What a request asks of the sampler."""

import dataclasses
import difflib
import json
import math
import numbers
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, get_args

from jaxinfer import vllm_names
from jaxinfer.errors import InputError

Check = Callable[[str, Any], Any]  # from a setting's name and value to the value's one stored form

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_STOP_STRINGS = 256
MAX_CHOICES = 1024
MAX_SCHEMA_BYTES = 1 << 20
TOOL_MODES = ("auto", "none", "required")
_MAX_TOOLS = 4096
_MAX_BIAS = 1e9
_INT32_MAX = 2**31 - 1
_ANSWER_FORMS = ("json_schema", "regex", "choices")

# What an unset value becomes when the model recommends none.
FALLBACKS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}

OTHER_ENGINES_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "tfs_z": "tail_free_z",
    "num_return_sequences": "n",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}


def _tool_name(name: str, tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else {"name": tool}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{name} must name a function, not {tool!r:.80}")
    return str(function["name"])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _integer(name: str, value: Any, lowest: int = 0, highest: int = _INT32_MAX) -> int:
    if not (_is_number(value) and lowest <= value <= highest and value == int(value)):
        span = f"of at least {lowest}" if highest == _INT32_MAX else f"from {lowest} to {highest}"
        if highest == _INT32_MAX and _is_number(value) and value > highest:
            span = f"of at most {highest}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r:.60}")
    return int(value)


def _real(name: str, value: Any, lowest: float, highest: float, closed: bool) -> float:
    if not (_is_number(value) and lowest <= value <= highest and (closed or value > lowest)):
        span = f"from {lowest} to {highest}" if closed else f"above {lowest} and at most {highest}"
        raise InputError(f"{name} must be a number {span}, not {value!r:.60}")
    return float(value)


def _whole(lowest: int, highest: int = _INT32_MAX) -> Check:
    return partial(_integer, lowest=lowest, highest=highest)


def _number(lowest: float, highest: float, or_lowest: bool = True) -> Check:
    return partial(_real, lowest=lowest, highest=highest, closed=or_lowest)


def _flag(name: str, value: Any) -> bool:
    if not (isinstance(value, int) and value in (0, 1)):
        raise InputError(f"{name} must be true or false, not {value!r:.60}")
    return bool(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} takes text that is not empty, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode: {value!a:.60}") from None
    return value


def _items(name: str, value: Any, limit: int) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list, not {value!r:.60}")
    items = tuple(value)
    if len(items) > limit:
        raise InputError(f"{name} has {len(items)} entries; the limit is {limit}")
    return items


def _stop(name: str, value: Any) -> tuple[str, ...]:
    """An empty string is how many clients say "none"."""
    stops = _items(name, [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)
    return tuple(_text(name, stop) for stop in stops if stop != "")


def _stop_token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(_integer(f"each of {name}", token) for token in _items(name, value, MAX_STOP_TOKENS))


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not (choices := _items(name, value, 100_000)):
        raise InputError("choices is empty; list at least one answer")
    return tuple(_text(name, choice) for choice in choices)


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    """From a mapping or from llama.cpp's list of pairs, in which false bans a token and repeats add up."""
    pairs = value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    if pairs is None or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError(f"logit_bias must map token ids to numbers, or list [id, number] pairs, not {value!r:.60}")
    biases: dict[int, float] = {}
    for key, bias in _items(name, pairs, MAX_LOGIT_BIASES):
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # JSON keys are text
        token = _integer("each logit_bias key (a token id)", token)
        banned = bias is False or (_is_number(bias) and bias == -math.inf)
        checked = -math.inf if banned else _real("each logit_bias value", bias, -_MAX_BIAS, _MAX_BIAS, True)
        total = biases.get(token, 0) + checked
        biases[token] = total if total == -math.inf else max(-_MAX_BIAS, min(total, _MAX_BIAS))
    return biases or None


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    try:
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        text = value.removeprefix("\ufeff") if isinstance(value, str) else json.dumps(value, allow_nan=False)
        schema = json.loads(text)  # a copy, so that the caller's later changes do not reach it
    except (TypeError, ValueError, RuntimeError) as error:  # the last is deep nesting, or Pydantic's refusal
        raise InputError(f"json_schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"json_schema must be a JSON object or a Pydantic class, not {value!r:.60}")
    if isinstance(schema.get("schema"), dict) and "type" not in schema:  # as a schema, it would allow any JSON
        raise InputError('json_schema takes the schema itself: pass what this object has under "schema"')
    if len(text) > MAX_SCHEMA_BYTES:
        raise InputError(f"json_schema has {len(text)} characters; the limit is {MAX_SCHEMA_BYTES}")
    return schema


def _adapter_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} takes the name that LLM(lora={{name: adapter}}) gave an adapter, not {value!r:.60}")
    return value


def _tool_choice(name: str, value: Any) -> Any:
    """One of TOOL_MODES, or OpenAI's object that names a function."""
    if isinstance(value, str) and value in TOOL_MODES:
        return value
    if isinstance(value, Mapping) and value.get("type") == "allowed_tools":
        raise InputError("a tool_choice of allowed_tools goes beside the tools: pass it to chat or stream")
    tool = _tool_name("a tool_choice other than 'auto', 'none' and 'required'", value)
    return {"type": "function", "function": {"name": _text(name, tool)}}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. docs/reference/sampling.md gives each rule and the order in which they apply.

    Of the values that default to None, `temperature`, `top_k`, `top_p`, `min_p`, `typical_p` and `repetition_penalty`
    take the model's own recommendation, else 0.8, 40, 0.95, 0.05, 1 and 1.
    """

    max_tokens: Annotated[int | None, _whole(1)] = None  # None: to the end of the turn or the context
    min_tokens: Annotated[int, _whole(0)] = 0
    temperature: Annotated[float | None, _number(0, 100)] = None  # 0: always the likeliest token
    top_k: Annotated[int | None, _whole(-1)] = None  # 0 or -1: no limit
    top_p: Annotated[float | None, _number(0, 1)] = None
    min_p: Annotated[float | None, _number(0, 1)] = None
    typical_p: Annotated[float | None, _number(0, 1, or_lowest=False)] = None
    tail_free_z: Annotated[float, _number(0, 1, or_lowest=False)] = 1.0
    temperature_last: Annotated[bool, _flag] = False  # llama.cpp's order: the filters, then the temperature
    mirostat: Annotated[int, _whole(0, 2)] = 0  # version 1 or 2, which replaces the filters
    mirostat_tau: Annotated[float, _number(0, 100, or_lowest=False)] = 5.0
    mirostat_eta: Annotated[float, _number(0, 1)] = 0.1
    seed: Annotated[int | None, _whole(-(2**63), 2**64 - 1)] = None  # None: drawn per prompt, and on the result
    n: Annotated[int, _whole(1, MAX_CHOICES)] = 1
    stop: Annotated[Sequence[str], _stop] = ()  # one string is accepted too
    stop_token_ids: Annotated[Sequence[int], _stop_token_ids] = ()
    ignore_eos: Annotated[bool, _flag] = False
    repetition_penalty: Annotated[float | None, _number(0, 100, or_lowest=False)] = None
    presence_penalty: Annotated[float, _number(-100, 100)] = 0.0
    frequency_penalty: Annotated[float, _number(-100, 100)] = 0.0
    penalty_window: Annotated[int | None, _whole(-1)] = None  # latest tokens that the penalties see; None or -1: all
    logit_bias: Annotated[Mapping[int, float] | None, _logit_bias] = field(default=None, hash=False)
    logprobs: Annotated[int | None, _whole(0, MAX_TOP_LOGPROBS)] = None  # alternatives to report beside each token
    prompt_logprobs: Annotated[int | None, _whole(0, MAX_TOP_LOGPROBS)] = None
    json_schema: Annotated[Any, _json_schema] = field(default=None, hash=False)  # dict, JSON or Pydantic class
    strict_schema: Annotated[bool, _flag] = False  # refuse a schema that can be enforced only in part
    regex: Annotated[str | None, _text] = None
    choices: Annotated[Sequence[str] | None, _choices] = None
    tool_choice: Annotated[Any, _tool_choice] = field(default="auto", hash=False)  # a mode, or a tool or its name
    thinking_budget: Annotated[int | None, _whole(0)] = None
    lora: Annotated[str | None, _adapter_name] = None  # one of the names in `LLM(lora={...})`

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(SamplingParams):
            value, check = getattr(self, spec.name), get_args(spec.type)[1]
            object.__setattr__(self, spec.name, spec.default if value is None else check(spec.name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}")
        if len(given := answer_forms(self)) > 1:
            raise InputError(f"{' and '.join(given)} each fix the form of the answer; set only one")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], base: "SamplingParams | None" = None) -> "SamplingParams":
        """`base` with the given fields changed. A null changes nothing, and an unknown name is an error.

        A form for the answer, or a forced tool call, replaces the form that `base` has.
        """
        if not isinstance(values, Mapping):
            raise InputError(f"sampling settings must be an object of names and values, not {values!r:.60}")
        if unknown := [name for name in values if name not in FIELD_NAMES]:
            raise InputError("; ".join(map(describe_unknown_field, unknown[:5])))
        changes = {name: value for name, value in values.items() if value is not None}
        if changes.keys() & _ANSWER_FORMS or changes.get("tool_choice", "auto") not in ("auto", "none"):
            changes = dict.fromkeys(_ANSWER_FORMS) | changes
        return dataclasses.replace(base or cls(), **changes)

    def to_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults, which `json.dumps` and `from_dict` both accept."""
        values = ((spec, getattr(self, spec.name)) for spec in dataclasses.fields(self))
        return {spec.name: value for spec, value in values if value != spec.default}

    def resolved(self, model_defaults: Mapping[str, Any] | None = None) -> "SamplingParams":
        """These settings with every unset sampling value filled in, and a seed drawn if there is none."""
        defaults = {**FALLBACKS, **(model_defaults or {}), "seed": secrets.randbits(31)}
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset) if unset else self

    @property
    def forces_tool_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


SamplingParams.__init__ = vllm_names.in_sampling_params(SamplingParams.__init__)  # type: ignore[method-assign]
FIELD_NAMES = tuple(spec.name for spec in dataclasses.fields(SamplingParams))


def answer_forms(params: SamplingParams) -> list[str]:
    """The settings that fix the form of the answer, of which valid `params` have at most one."""
    given = [name for name in _ANSWER_FORMS if getattr(params, name) is not None]
    return [*given, "tool_choice"] if params.forces_tool_call else given


def describe_unknown_field(name: object, known: Iterable[str] = FIELD_NAMES) -> str:
    """Says that a field is unknown, and which one was probably meant."""
    spelling = str(name)[:60].strip().lower().replace("-", "_")
    close = difflib.get_close_matches(spelling, list(known), n=1, cutoff=0.7)
    meant = OTHER_ENGINES_NAMES.get(spelling, close[0] if close else None)
    return f"unknown field {name!r:.60}" + (f" (did you mean {meant!r}?)" if meant else "")


def narrow_tools(tools: Any, tool_choice: Any) -> tuple[Any, Any]:
    """OpenAI's `allowed_tools` choice as fewer tools and a plain mode. With any other choice, both stay as they are."""
    if not isinstance(tool_choice, Mapping) or tool_choice.get("type") != "allowed_tools":
        return tools, tool_choice
    allowed = tool_choice.get("allowed_tools", tool_choice)  # the Responses API does not nest it
    if not isinstance(allowed, Mapping) or (mode := allowed.get("mode", "auto")) not in ("auto", "required"):
        raise InputError('allowed_tools must be {"mode": "auto" or "required", "tools": [...]}')
    offered = {_tool_name("tools", tool) for tool in _items("tools", tools or (), _MAX_TOOLS)}
    names = {_tool_name("allowed_tools", tool) for tool in _items("allowed_tools", allowed.get("tools"), _MAX_TOOLS)}
    if missing := sorted(names - offered):
        raise InputError(f"allowed_tools names {missing[0]!r:.80}, which is not among the tools")
    return [tool for tool in tools or () if _tool_name("tools", tool) in names], mode
