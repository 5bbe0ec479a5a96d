"""jaxinfer as a model of lm-evaluation-harness. `python -m jaxinfer.harness` is `lm_eval` with it registered."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxinfer.errors import InputError, JaxinferError, ModelError, UnsupportedError, warn_once
from jaxinfer.llm import LLM
from jaxinfer.protocol.other_engines import SYNONYMS, UNSUPPORTED, refuse_unsupported
from jaxinfer.results import Result, Score
from jaxinfer.sampling_params import FIELD_NAMES, SamplingParams

try:
    import lm_eval.models  # noqa: F401 - registers the harness's own models, which it skips once there is one
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    _missing = f"evaluation needs {error.name}; in jaxinfer's checkout, run `pip install '.[eval]'`"
    raise (SystemExit if __name__ == "__main__" else UnsupportedError)(_missing) from None
from tqdm import tqdm

__all__ = ["JaxinferLM"]

GROUP = 512  # requests between two writes to the harness's cache
# A task's settings are the whole rule, so that a score does not depend on what a model's authors recommend.
_UNFILTERED = SamplingParams(top_k=0, top_p=1, min_p=0, typical_p=1, repetition_penalty=1)


@register_model("jaxinfer")
class JaxinferLM(TemplateLM):
    """`pretrained` is a model's name or an `LLM`, and `options` are those of `LLM`. See docs/guide/evaluation.md."""

    def __init__(
        self,
        pretrained: Any = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        seed: int = 0,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        batch_size: Any = None,  # the harness always passes these three; jaxinfer batches and places by itself
        max_batch_size: Any = None,
        device: Any = None,
        trust_remote_code: Any = None,  # some datasets need the flag; jaxinfer never runs a model's code
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise InputError("name the model, as in --model_args pretrained=model.gguf")
        if isinstance(pretrained, LLM) and options:
            raise InputError(f"{next(iter(options))} cannot be set for an LLM that is loaded already")
        self._progress = options.get("progress")
        self.llm = pretrained if isinstance(pretrained, LLM) else _load(pretrained, max_length, options)
        self.max_length = self.llm.plan.max_context if max_length is None else max_length
        if type(self.max_length) is not int or not 2 <= self.max_length <= self.llm.plan.max_context:
            raise InputError(f"max_length must be from 2 to the context, {self.llm.plan.max_context:,}")
        self.max_gen_toks, self._seed, self._think_end = max_gen_toks, seed, think_end_token
        self._template = self.llm.engine.prompts.template
        self._template_args = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @property
    def eot_token_id(self) -> int:
        end = self.llm.tokenizer.vocabulary.eos_id
        if end is None:
            raise ModelError(f"{self.llm.tokenizer.name} has no end-of-text token for an empty context")
        return end

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.llm.tokenizer.bos_id is None else self.llm.tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of rendered requests by it."""
        return "jaxinfer-" + _digest([self._template.sources, self._template_args]).hex()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """Goes into the harness's results."""
        return {"kv_cache": self.llm.plan.kv_cache, "max_length": self.max_length}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._template.sources.get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of the answer and stays open."""
        messages, start = chat_history, ""
        if not add_generation_prompt:
            messages, start = chat_history[:-1], chat_history[-1]["content"]
        return self._template.prompt(messages, None, self._template_args).text + start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.llm.tokenizer.encode(string, add_bos=False if add_special_tokens is False else None, special=True)

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        answers = []
        for group in self._groups(requests, disable_tqdm):
            scores = _checked(self.llm.score([self._fitted(context, rest) for _, context, rest in group]))
            for (key, *_), score in zip(group, scores, strict=True):
                answers.append((score.logprob, score.is_greedy))
                self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        answers = []
        for group in self._groups(requests, disable_tqdm):
            texts = [self._windows(request.args[0]) for request in group]
            scores = iter(_checked(self.llm.score([window for windows in texts for window in windows])))
            for request, windows in zip(group, texts, strict=True):
                answers.append(math.fsum(next(scores).logprob for _ in windows))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, answers[-1])
        return answers

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers, repeats = [], dict[bytes, int]()
        for group in self._groups(requests, disable_tqdm):
            prompts, params, stops = [], [], []
            for request in group:
                context, settings = request.args
                key = _digest(context)
                repeats[key] = repeats.get(key, -1) + 1  # a task that repeats a request wants other samples
                each = self._params(settings, int.from_bytes(_digest([self._seed, context, repeats[key]])[:6]))
                prompts.append(self._prompt(context, each.max_tokens or 0))
                params.append(replace(each, stop=()) if self._think_end else each)
                stops.append(each.stop)
            for request, result, stop in zip(group, _checked(self.llm.generate(prompts, params)), stops, strict=True):
                answers.append(self._after_thinking(result.text, stop))
                self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def _groups(self, requests: list[Any], hidden: bool) -> Iterator[list[Any]]:
        with tqdm(total=len(requests), unit="request", disable=hidden or self._progress is False or None) as bar:
            for start in range(0, len(requests), GROUP):
                yield (group := requests[start : start + GROUP])
                bar.update(len(group))

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        """The last token is only predicted, so it takes no room."""
        if len(continuation) > self.max_length:
            raise InputError(f"a continuation of {len(continuation):,} tokens is longer than max_length")
        return self._cut(context or [self.prefix_token_id], self.max_length + 1 - len(continuation)), continuation

    def _prompt(self, context: str, new_tokens: int) -> list[int]:
        if new_tokens >= self.max_length:
            raise InputError(f"max_gen_toks={new_tokens} leaves no room for a prompt in {self.max_length:,} tokens")
        return self._cut(self.tok_encode(context) or [self.prefix_token_id], self.max_length - new_tokens)

    def _cut(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            warn_once(f"some requests pass max_length={self.max_length:,}, and lose the start of their context")
        return ids[-room:]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        ids = self.tok_encode(text, add_special_tokens=False)
        return list(map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)))

    def _params(self, settings: dict[str, Any], seed: int) -> SamplingParams:
        values = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        values |= {"max_tokens": values.pop("max_gen_toks"), "stop": [stop for stop in values.pop("until") if stop]}
        values.setdefault("temperature", 1.0 if values.pop("do_sample") else 0.0)
        values = {SYNONYMS.get(name, name): value for name, value in values.items()}
        for name in values.keys() - {*FIELD_NAMES, "do_sample"}:
            if name in UNSUPPORTED:
                refuse_unsupported(name, values[name])
            else:
                warn_once(f"the generation setting {name!r} is not one of jaxinfer's, and is ignored")
        known = {name: value for name, value in values.items() if name in FIELD_NAMES}
        return SamplingParams.from_dict({"seed": seed, **known}, _UNFILTERED)

    def _after_thinking(self, text: str, stops: Sequence[str]) -> str:
        """A task's stop strings are meant for the answer, so they must not end the reasoning."""
        if self._think_end:
            text = text.rpartition(self._think_end)[2].lstrip()
            for stop in stops:
                text = text.partition(stop)[0]
        return text


def _load(model: Any, max_length: int | None, options: dict[str, Any]) -> LLM:
    try:
        return LLM(model, **{"context": max_length, **options})
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise InputError(f"model_args has {str(error).partition('got ')[2]}; it takes the options of LLM") from None


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _checked(outcomes: list[Score] | list[Result]) -> list[Any]:
    """A metric that silently left out some requests would be wrong."""
    for outcome in outcomes:
        if outcome.error:
            raise JaxinferError(f"a request of the evaluation failed: {outcome.error}")
    return outcomes


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except JaxinferError as failure:
        raise SystemExit(f"error: {failure}") from None
