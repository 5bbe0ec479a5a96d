"""Rows that share an instruction, on llama.cpp. Each way returns the seconds for the instruction, and for the rows."""

import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

from peer import CHUNK, PeerContext, PeerModel, lc


class PeerJob:
    def __init__(self, path: Path, threads: int, shared: int) -> None:
        self.path, self.threads, self.shared = path, threads, shared
        self.answers: list[list[int]] = []  # of the latest call

    def loop(self, prompts: list[list[int]], tokens: int, flash: bool, repack: bool) -> tuple[float, float]:
        """One row after another. `Llama.generate` keeps the cache for whatever a row shares with the one before."""
        options = {"n_threads": self.threads, "n_threads_batch": self.threads, "flash_attn": flash, "verbose": False}
        params = lc.llama_model_default_params()
        params.use_extra_bufts = repack  # `Llama` has no argument for it
        with mock.patch.object(lc.llama_cpp, "llama_model_default_params", return_value=params):
            llama = lc.Llama(str(self.path), n_ctx=len(prompts[0]) + tokens, **options)
        with closing(llama):
            llama.eval(prompts[0][:1])  # warms up
            llama.reset()
            began = time.perf_counter()
            llama.eval(prompts[0][: self.shared])
            between = time.perf_counter()
            self.answers = [list(islice(llama.generate(ids, temp=0, repeat_penalty=1), tokens)) for ids in prompts]
            return between - began, time.perf_counter() - between

    def batched(
        self, prompts: list[list[int]], tokens: int, flash: bool, unified: bool, repack: bool
    ) -> tuple[float, float]:
        """All rows at once. A unified cache holds the instruction once; separate caches each get a copy of it."""
        count, length = len(prompts), len(prompts[0])
        cells = self.shared + count * (length - self.shared + tokens)
        with closing(PeerModel(self.path, mmap=False, repack=repack)) as model:
            options = {"threads": self.threads, "sequences": count, "flash": flash, "unified": unified}
            room = -(-cells // count) if unified else length + tokens
            with closing(PeerContext(model, length=room, **options)) as context:
                context.prefill(prompts[0][:1])  # warms up
                context.clear()
                return self._run_batched(context, prompts, tokens)

    def _run_batched(self, context: PeerContext, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        began = time.perf_counter()
        context.prefill(prompts[0][: self.shared])
        for sequence in range(1, len(prompts)):
            lc.llama_memory_seq_cp(lc.llama_get_memory(context.handle), 0, sequence, -1, -1)
        # Separate caches are copied at the start of the next call, which belongs to the instruction's time.
        context.forward([(prompts[0][self.shared], self.shared, 0)], 0)
        context.truncate(self.shared)
        between, last = time.perf_counter(), len(prompts[0]) - 1
        rows = [(ids[at], at, sequence) for sequence, ids in enumerate(prompts) for at in range(self.shared, last)]
        for first in range(0, len(rows), CHUNK):
            context.forward(rows[first : first + CHUNK], 0)
        steps = [[ids[-1] for ids in prompts]]
        for position in range(last, last + tokens):
            logits = context.forward([(token, position, row) for row, token in enumerate(steps[-1])], len(prompts))
            steps.append(logits.argmax(-1).tolist())
        self.answers = [list(answer) for answer in zip(*steps[1:], strict=True)]
        return between - began, time.perf_counter() - between
