"""The benchmark's rows on llama.cpp. A setting is a cache type and flags, such as "f16+flash+unified"."""

import time
from dataclasses import replace
from pathlib import Path

from jaxinfer.errors import InputError
from jaxinfer.tools.bench.process import START_PROMPT, first_line, peak_memory_gib
from jaxinfer.tools.bench.rows import TEXT_TOKENS, Row, random_prompts
from peer import CACHE_TYPES, CHUNK, PeerContext, PeerModel
from peer.state import fill_randomly

FLAGS = ("flash", "unified", "mmap", "norepack")
DRIFT = 1.4  # settings this close to the best are tried again, since the machine's speed may have changed between them


def candidate_settings(row: Row) -> list[str]:
    """Those without repacking come together, since that flag reloads the model."""
    if row.kind == "memory":  # a process's peak never falls, so only one setting can be measured
        return ["f16+flash"]
    settings = _cache_settings(row)
    return settings + [f"{setting}+norepack" for setting in settings]


def _cache_settings(row: Row) -> list[str]:
    """A mapped file stays resident beside the repacked weights, so it is tried only where it can save time."""
    if row.kind == "start":
        return ["f16+flash+mmap", "f16+flash"]
    settings = ["f16", "f16+flash"]
    if row.sequences > 1:
        settings += [f"{setting}+unified" for setting in settings]
    if row.kind == "depth":
        settings += ["q8_0", "q4_0", "q8_0+flash", "q4_0+flash"]
    return settings


def parse_setting(setting: str) -> tuple[str, list[str]]:
    cache, *flags = setting.lower().split("+")
    if cache not in CACHE_TYPES or not set(flags) <= set(FLAGS):
        raise InputError(f"{setting!r} is not one of {', '.join(CACHE_TYPES)} with any of +{', +'.join(FLAGS)}")
    return cache, flags


class PeerRunner:
    """Keeps the last row's context, so that later rounds repeat only the timed part."""

    def __init__(self, path: Path, threads: int, steps: int) -> None:
        self.path, self.threads, self.steps = path, threads, steps
        self._model: tuple[tuple[bool, bool], PeerModel] | None = None
        self._context: PeerContext | None = None
        self._prepared: tuple[Row, str] | None = None
        self._next_tokens: list[int] = []
        self._prompt_length = 0
        self._has_prefilled = 0

    def check_settings(self, settings: list[str]) -> None:
        for setting in settings:
            parse_setting(setting)

    def release(self) -> None:
        if self._context:
            self._context.close()
        self._context = self._prepared = None

    def fastest_setting(self, row: Row, prompt: list[int] | None) -> dict[str, float]:
        """Tries each setting on a cut-down row. Returns their figures, best first."""
        probe = row
        if row.kind == "prefill" and row.prompt > CHUNK:  # the cost of a chunk grows linearly with its depth
            probe = replace(row, prompt=CHUNK, depth=row.depth + (row.prompt - CHUNK) // 2)
        steps = min(self.steps, 4) if row.depth else self.steps
        figures = {setting: self.measure(probe, setting, prompt, steps) for setting in candidate_settings(row)}
        best = max if row.unit == "tokens/s" else min
        leader = best(figures.values())
        rivals = [setting for setting, figure in figures.items() if 1 / DRIFT < figure / leader < DRIFT]
        for setting in rivals if len(rivals) > 1 else ():
            figures[setting] = best(figures[setting], self.measure(probe, setting, prompt, steps))
        return dict(sorted(figures.items(), key=lambda item: item[1], reverse=best is max))

    def measure(self, row: Row, setting: str, prompt: list[int] | None = None, steps: int | None = None) -> float:
        """`prompt` replaces the random one in text rows."""
        if row.kind == "start":
            flags = parse_setting(setting)[1]
            arguments = (str(self.path), START_PROMPT, self.threads, "mmap" in flags, "norepack" not in flags)
            here = str(Path(__file__).parents[1])
            code = f"import sys; sys.path.insert(0, {here!r}); import peer; print(peer.first_token(*{arguments!r}))"
            return first_line(code)[1]
        if row.kind == "memory":
            if self._has_prefilled < row.prompt:
                self.measure(replace(row, kind="prefill"), setting)
            return peak_memory_gib()

        context = self._prepare(row, setting, prompt)
        if row.kind == "prefill":
            context.truncate(row.depth)
            [prompt] = random_prompts(1, row.prompt, context.model.vocab_size)
            started = time.perf_counter()
            context.prefill(prompt, row.depth)
            self._has_prefilled = max(self._has_prefilled, row.prompt)
            return row.prompt / (time.perf_counter() - started)

        steps = steps or (TEXT_TOKENS - 1 if prompt else self.steps)
        start = row.depth + self._prompt_length
        if context.model.is_recurrent:
            self._prepared = None  # its state cannot be cut back, so the next round starts afresh
        else:
            context.truncate(start)
        tokens = self._next_tokens
        started = time.perf_counter()
        for position in range(start, start + steps):
            logits = context.forward([(token, position, i) for i, token in enumerate(tokens)], len(tokens))
            tokens = logits.argmax(-1).tolist()
        return steps * row.sequences / (time.perf_counter() - started)

    def _prepare(self, row: Row, setting: str, prompt: list[int] | None) -> PeerContext:
        if self._context and self._prepared == (row, setting):
            return self._context
        self.release()
        cache, flags = parse_setting(setting)
        model = self._load(mmap="mmap" in flags, repack="norepack" not in flags)
        context = PeerContext(
            model,
            length=row.length(self.steps) - (row.kind == "prefill"),
            threads=self.threads,
            sequences=row.sequences,
            cache=cache,
            flash="flash" in flags,
            unified="unified" in flags,
        )
        if row.depth:
            fill_randomly(context, row.depth)
        if row.kind == "prefill":
            context.prefill([0], row.depth)  # warms up
        else:
            prompts = [prompt] if prompt else random_prompts(row.sequences, row.prompt, model.vocab_size)
            self._prompt_length = len(prompts[0])
            rows = [(token, row.depth + at, i) for i, ids in enumerate(prompts) for at, token in enumerate(ids[:-1])]
            for first in range(0, len(rows), CHUNK):
                context.forward(rows[first : first + CHUNK], 0)
            last = [(ids[-1], row.depth + len(ids) - 1, i) for i, ids in enumerate(prompts)]
            self._next_tokens = context.forward(last, len(last)).argmax(-1).tolist()  # a decode step, so it warms up
        self._context, self._prepared = context, (row, setting)
        return context

    def _load(self, mmap: bool, repack: bool) -> PeerModel:
        if self._model and self._model[0] != (mmap, repack):
            self._model[1].close()
            self._model = None
        self._model = self._model or ((mmap, repack), PeerModel(self.path, mmap=mmap, repack=repack))
        return self._model[1]
