"""The benchmark's rows on jaxinfer's own engine."""

import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.cpu import limits
from jaxinfer.errors import CapacityError, InputError, warn_once
from jaxinfer.llm import LLM
from jaxinfer.loaders.held import held_tensors
from jaxinfer.loaders.open import describe
from jaxinfer.results import Result, throughput
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.tools.bench.process import START_PROMPT, cpu_name, first_line, peak_memory_gib
from jaxinfer.tools.bench.report import spread
from jaxinfer.tools.bench.rows import (
    RANDOM_WEIGHTS,
    TEXT_TOKENS,
    TEXTS,
    USUAL_ROWS,
    Row,
    in_running_order,
    parse_row,
    random_prompts,
)
from jaxinfer.tools.bench.synthetic import run_from_depth
from jaxinfer.tools.bench.work import work_per_token

_FIRST_TOKEN = """
from jaxinfer import LLM, SamplingParams
llm = LLM({model!r}, **{options!r})
[result] = llm.generate({prompt!r}, SamplingParams(max_tokens=1, temperature=0))
assert not result.error, result.error
print(result.tokens)
"""


class Runner:
    """Holds one LLM at a time, and opens another when a row needs other settings. `options` go to each."""

    def __init__(self, model: str, steps: int, options: Mapping[str, Any]) -> None:
        self.model, self.steps, self.options = model, steps, {**options, "progress": False}
        self.backend = choose_backend(options.get("backend", "auto"), options.get("threads"))
        self.header = describe(model, quantize=options.get("quantize"), revision=options.get("revision"))
        self.random_weights = RANDOM_WEIGHTS in str(self.header.source.metadata.get("general.name"))
        self._limits: dict[Row, list[tuple[float, float]]] = {}  # as `machine_limits` gives them, for each round
        self._llm: LLM | None = None
        self._settings: dict[str, Any] = {}
        self._warm_batches: set[int] = set()
        self._longest_prefill = 0
        self._compile_cache: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        self._unload()
        if self._compile_cache:
            self._compile_cache.cleanup()

    def choose(self, rows: Sequence[Row], strict: bool) -> list[Row]:
        """The rows that this model can run. With `strict`, any other is an error."""
        reasons = {row: reason for row in rows if (reason := self._obstacle(row))}
        if reasons and strict:
            raise InputError("; ".join(f"row {row.name} {reason}" for row, reason in reasons.items()))
        if reasons:
            warn_once("Left out: " + "; ".join(f"{row.name} {reason}" for row, reason in reasons.items()))
        return [row for row in rows if row not in reasons]

    def _obstacle(self, row: Row) -> str | None:
        if row.length(self.steps) > self.header.config.context:
            return f"passes the model's context of {self.header.config.context} tokens"
        if row.needs_text and (self.random_weights or not self._template().available):
            return "needs a trained model with a chat template"
        return None

    def describe(self) -> dict[str, Any]:
        """What is measured, and on what. The limits are medians over the rounds so far, for the CPU kernels only."""
        platform = self.backend.platform
        medians = [statistics.median(each) for each in zip(*chain(*self._limits.values()), strict=True)]
        return {
            "model": Path(self.model).name if os.path.exists(self.model) else self.model,
            "quantize": self.options.get("quantize"),
            "random_weights": self.random_weights,
            "device": cpu_name() if platform == "cpu" else jax.devices(platform)[0].device_kind,
            "backend": str(self.backend),
            "threads": self.backend.threads,
            "limits": dict(zip(("bytes_per_s", "macs_per_s"), medians, strict=True)) if medians else None,
        }

    def record(self, row: Row, samples: Sequence[float]) -> dict[str, Any]:
        fields = asdict(row)
        record = {"row": fields.pop("name"), **fields, "unit": row.unit, "jaxinfer": spread(samples)}
        held = held_tensors(self.header.tensors, self.backend)
        if row in self._limits and (work := work_per_token(row, self.header.config, held)):
            rounds = zip(*self._limits[row][-len(samples) :], strict=True)
            for key, cost, bounds in zip(("of_read_bandwidth", "of_integer_peak"), work, rounds, strict=True):
                shares = (speed * cost / bound for speed, bound in zip(samples, bounds, strict=True))
                record[key] = statistics.median(shares)
        return record

    def text_prompt(self, row: Row) -> list[int]:
        return self._template().prompt([{"role": "user", "content": TEXTS[row.kind]}]).ids

    def _template(self) -> ChatTemplate:
        return ChatTemplate(Tokenizer.load(self.options.get("tokenizer") or self.header.source))

    def measure(self, row: Row) -> float:
        """One round of a row, in its unit."""
        if row.kind == "start":
            return self._time_start(row.cold)
        if row.kind == "memory":
            if self._longest_prefill < row.prompt:
                self.time_row(replace(row, kind="prefill"))
            return peak_memory_gib()
        llm, threads = self._open(row), self.backend.threads
        if self.backend.name != "cpu" or llm.plan.sizes.offloads or llm.plan.replicas > 1:  # no one model to read
            return self.time_row(row)
        # A shared machine's limits drift within seconds, so each round has its own.
        before, speed, after = machine_limits(llm, threads), self.time_row(row), machine_limits(llm, threads)
        self._limits.setdefault(row, []).append((max(before[0], after[0]), max(before[1], after[1])))
        return speed

    def time_row(self, row: Row) -> float:
        """Tokens a second."""
        llm = self._open(row)
        if row.needs_text:
            prompts, new_tokens = [self.text_prompt(row)], TEXT_TOKENS
        else:
            prompts = random_prompts(row.sequences, row.depth + row.prompt, self.header.config.vocab_size)
            new_tokens = 1 if row.kind == "prefill" else 1 + self.steps
        results = _generate(llm, prompts, new_tokens, row.depth)
        if row.kind == "prefill":
            self._longest_prefill = max(self._longest_prefill, row.prompt)
            return row.prompt / results[0].timings.prefill
        tokens, seconds = throughput(results)["decode"]
        return tokens / seconds

    def _open(self, row: Row) -> LLM:
        settings = dict[str, Any](kv_cache=row.kv_cache, speculate=row.speculate, max_batch=max(32, row.sequences))
        if self._llm is None or settings != self._settings:
            self._unload()
            self._settings = settings
            self._llm = LLM(self.model, prefix_cache=False, **settings, **self.options)
        if row.sequences not in self._warm_batches:
            _generate(self._llm, [[0, 0]] * row.sequences, 3, 0)
            self._warm_batches.add(row.sequences)
        return self._llm

    def _unload(self) -> None:
        if self._llm:
            self._llm.close()
        self._llm = None
        self._warm_batches.clear()

    def _time_start(self, cold: bool) -> float:
        """The compile cache is a private one: a cold start fills it, and warm starts read it."""
        self._unload()
        if not cold and self._compile_cache is None:
            self._time_start(cold=True)
        if cold or self._compile_cache is None:
            self.close()
            self._compile_cache = tempfile.TemporaryDirectory()
        code = _FIRST_TOKEN.format(model=self.model, options=self.options, prompt=START_PROMPT)
        return first_line(code, {"JAXINFER_CACHE_DIR": self._compile_cache.name})[1]


def machine_limits(llm: LLM, threads: int) -> tuple[float, float]:
    """Bytes read and integer multiply-adds a second. It reads the model's own weights, which takes no more memory."""
    weights = [np.asarray(leaf) for leaf in jax.tree.leaves(llm.engine.runner.model)]  # type: ignore[attr-defined]
    return limits.read_rate(weights, threads), limits.multiply_add_rate(threads)


def _generate(llm: LLM, prompts: list[list[int]], new_tokens: int, depth: int) -> list[Result]:
    """The first `depth` tokens of each prompt are not computed: they get random pages."""
    if (length := len(prompts[0]) + new_tokens) > llm.plan.max_context:
        raise CapacityError(f"it needs {length:,} tokens, and {llm.plan.max_context:,} fit in memory")
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    return run_from_depth(llm, {llm.engine.prompts.completion(prompt, params): depth for prompt in prompts})


def run_suite(
    model: str, rows: Sequence[Row], *, rounds: int, steps: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Without `rows`, runs the usual ones that suit the model. A row that does not fit in memory is reported."""
    with closing(Runner(model, steps, options)) as runner:
        rows = runner.choose(rows or [parse_row(name) for name in USUAL_ROWS], strict=bool(rows))
        records, skipped = [], {}
        hidden = None if options.get("progress") is None else not options["progress"]
        for row in (bar := tqdm(in_running_order(rows), unit="row", leave=False, disable=hidden)):
            bar.set_description(row.name)
            try:
                records.append(runner.record(row, [runner.measure(row) for _ in range(row.rounds(rounds))]))
            except CapacityError as error:
                skipped[row.name] = str(error)
                warn_once(f"{row.name} is left out: {error}")
        if not records:
            raise CapacityError("no row fits in memory; try a smaller model or shallower rows")
    return {**runner.describe(), "rows": records, "skipped": skipped}
