"""Pads the scheduler's spans to compiled shapes, runs them and reads the results."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import jax
import numpy as np

from jaxinfer.cache.pool import Unit
from jaxinfer.cache.ragged import RaggedBatch, WindowedBatch
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.loaders.layer_table import AnyLayerTable
from jaxinfer.models.decoder import Decoder
from jaxinfer.runtime.programs import (
    COPY_ROW,
    DECODE,
    DECODE_STEPS,
    END_TOKENS,
    FORWARD,
    GUESS,
    LOGITS,
    PICK,
    READ,
    SAMPLE,
    SCORE,
    STORE,
    WRITE,
    Programs,
)
from jaxinfer.sampling.sampler import Sampled
from jaxinfer.scheduling.sequences import DrawnToken, Span


def _padded(values: list[int], length: int, filler: int = 0) -> np.ndarray:
    return np.array(values + [filler] * (length - len(values)), np.int32)


def _to_host(tree: Any) -> Any:
    jax.tree.leaves(tree)[0].block_until_ready()  # unlike NumPy's wait, this one hears Ctrl-C
    return jax.tree.map(np.asarray, tree)


def _draws(drawn: Sampled, where: slice | tuple[slice, int]) -> list[DrawnToken]:
    tokens, failed, logprobs, top_tokens, top_logprobs, mu = (field[where] for field in drawn)
    columns = tokens.tolist(), failed.tolist(), logprobs.tolist(), top_tokens, top_logprobs, mu.tolist()
    return list(map(DrawnToken, *columns))


def _unread_tokens(span: Span) -> int:
    """How many of its first tokens yield nothing but their keys and values."""
    first_sampled = span.end - 1 - span.drafted
    return (min(span.wanted.start, first_sampled) if span.wanted else first_sampled) - span.past


def _trim_heap() -> None:
    """glibc keeps what the compiler and the loader have freed, unless it is asked to give it back."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class Runner:
    """A model and its page pool on one device, or on the mesh that its programs run over."""

    def __init__(
        self, programs: Programs, model: Decoder, layer_table: AnyLayerTable | None = None, shares_weights: bool = False
    ) -> None:
        """If it `shares_weights` with the caller's model, closing it leaves them alone."""
        self.programs, self.model, self.layer_table = programs, model, layer_table
        self.shares_weights = shares_weights
        self.max_steps = 1 if layer_table else DECODE_STEPS  # the host looks up each new token in that table
        self.config, self.sizes = programs.config, programs.sizes
        self.state = programs.new_state()
        _trim_heap()

    def forward(self, spans: list[Span]) -> jax.Array:
        """Starts a step, and returns its final hidden states [T, D] without waiting for it.

        Only the rows that are read are specified: each span's last, its draft's, and those that are wanted.
        """
        tokens = sum(len(span.tokens) for span in spans)
        length = self.programs.padded_length(tokens)
        if self.programs.skips_layers and length > self.programs.row_counts[-1]:
            unread = [_unread_tokens(span) for span in spans]
            if tokens >= 4 * (tokens - sum(unread)):
                return self._store_then_finish(spans, unread, length)
        return self.run_forward(*self._layout(spans, length))

    def _store_then_finish(self, spans: list[Span], unread: list[int], length: int) -> jax.Array:
        """Each span's first `unread` tokens pass only the layers that store. The rest follow, through every layer."""
        cuts = list(zip(spans, unread, strict=True))
        fronts = [Span(span.sequence, span.past, span.tokens[:cut]) for span, cut in cuts if cut]
        ends = [Span(span.sequence, span.past + cut, span.tokens[cut:]) for span, cut in cuts]
        tokens, batch = self._layout(fronts, length)
        self.state = self.programs[STORE, length](self.model, self.state, tokens, batch, self.layer_rows(tokens, batch))
        starts = [0, *accumulate(len(end.tokens) for end in ends)]
        hidden = self.run_forward(*self._layout(ends, self.programs.padded_length(starts.pop())))
        rows = [
            start + max(0, at - cut)
            for (span, cut), start in zip(cuts, starts, strict=True)
            for at in range(len(span.tokens))
        ]
        return self.programs[PICK, len(hidden), length](hidden, _padded(rows, length))[0]

    def run_forward(self, tokens: np.ndarray, batch: RaggedBatch) -> jax.Array:
        """`forward` on padded NumPy arrays with the scheduler's page ids."""
        step = tokens, self.locate(batch, 1), self.layer_rows(tokens, batch)
        hidden, self.state = self.programs[FORWARD, len(tokens)](self.model, self.state, *step)
        return hidden

    def layer_rows(self, tokens: np.ndarray, batch: RaggedBatch) -> np.ndarray | None:
        return self.layer_table.rows(tokens, int(batch.count)) if self.layer_table else None

    def locate(self, batch: RaggedBatch, steps: int) -> RaggedBatch:
        """Turns the scheduler's page ids into places in the pool, for a batch that will run `steps` times."""
        return batch

    def can_decode(self, spans: list[Span], steps: int) -> bool:
        """Whether `decode` suits these spans; if not, they go through `forward` and `sample`."""
        return True

    def decode(
        self, spans: list[Span], samplers: list[ChoiceSampler], end_tokens: list[list[int]], steps: int
    ) -> list[list[DrawnToken]]:
        """Up to `steps` tokens for each span of one token, and as many for one as for another."""
        padded_rows = self.programs.padded_rows(len(spans))
        tokens, batch = self._layout(spans, padded_rows)
        ends = np.full((padded_rows, END_TOKENS), -1, np.int32)
        for row, ids in enumerate(end_tokens):
            ends[row] = _padded(ids[:END_TOKENS], END_TOKENS, -1)
        step = tokens, self.locate(batch, steps), self.layer_rows(tokens, batch)
        program, settings = self.programs[DECODE, padded_rows], self.programs.packer.pack(samplers, padded_rows)
        drawn, done, self.state = program(self.model, self.state, *step, settings, ends, np.int32(steps))
        count, drawn = _to_host((done, drawn))
        return [_draws(drawn, np.s_[:count, row]) for row in range(len(spans))]

    def guess(self, spans: list[Span], steps: int) -> list[tuple[list[int], list[float]]]:
        """For each span of one token: the trained draft's next `steps` tokens, and its confidence in each."""
        rows = next(rows for rows in self.programs.guess_rows if rows >= len(spans))
        guesses = self.programs[GUESS, rows](self.model, self.state, *self._layout(spans, rows), np.int32(steps))
        tokens, confidence = (np.nan_to_num(field[: len(spans), :steps]).tolist() for field in _to_host(guesses))
        return list(zip(tokens, confidence, strict=True))

    def sample(
        self, hidden: jax.Array, rows: list[int], samplers: list[ChoiceSampler], drafts: list[list[int]]
    ) -> tuple[list[DrawnToken], np.ndarray]:
        """A token from each of the leading `rows` that has a sampler, and whether each row is finite.

        `drafts` has, for each sampler, the draft tokens that come before its row.
        """
        picked, finite = self._pick(hidden, rows)
        if not samplers:
            return [], _to_host(finite)
        settings = self.programs.packer.pack(samplers, len(picked), drafts)  # grammar masks, while the step runs
        drawn = self.programs[SAMPLE, len(picked)](self.model, picked, np.int32(len(samplers)), settings)
        drawn, finite = _to_host((drawn, finite))
        return _draws(drawn, np.s_[: len(samplers)]), np.asarray(finite)

    def states(self, hidden: jax.Array, rows: Sequence[int]) -> np.ndarray:
        """Those rows of the stream, float32 [rows, D]."""
        return _to_host(hidden)[list(rows)]

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Float32 [rows, V], a few rows at a time."""
        for picked, _, count in self._pick_in_batches(hidden, rows):
            yield np.asarray(self.programs[LOGITS, len(picked)](self.model, picked, np.int32(count)))[:count]

    def score(
        self, hidden: jax.Array, rows: Sequence[int], targets: list[int]
    ) -> Iterator[tuple[float, list[int], list[float]]]:
        """For each row: its target's logprob, its likeliest tokens, and their logprobs."""
        for picked, start, count in self._pick_in_batches(hidden, rows):
            program = self.programs[SCORE, len(picked)]
            scores = program(self.model, picked, np.int32(count), _padded(targets[start : start + count], len(picked)))
            yield from zip(*(np.asarray(field)[:count].tolist() for field in scores), strict=True)

    def read(self, unit: Unit, place: int) -> list[np.ndarray]:
        """A page's or a row's part of each plane of the state."""
        return _to_host(self.programs[READ[unit],](self.state, np.int32(place)))

    def write(self, unit: Unit, place: int, contents: list[np.ndarray]) -> None:
        self.state = self.programs[WRITE[unit],](self.state, np.int32(place), contents)

    def copy_row(self, source: int, target: int) -> None:
        self.state = self.programs[COPY_ROW,](self.state, np.int32(source), np.int32(target))

    def recover(self) -> bool:
        """After an exception: whether the pages survived it. If they did not, the pool is replaced by an empty one."""
        keys: Any = self.state.pools[0].keys
        try:
            if keys.is_deleted() or keys.is_ready():  # Ctrl-C does not wait for a running step
                jax.block_until_ready(self.state)
        except RuntimeError:  # it was donated to a step whose result was lost, or the step failed
            del self.state
            self.state = self.programs.new_state()
            return False
        return True

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(self.state)  # an interrupted step may still be using the memory
        for array in jax.tree.leaves((None if self.shares_weights else self.model, self.state)):
            if isinstance(array, jax.Array):
                array.delete()
        if self.layer_table:
            self.layer_table.close()
        del self.model, self.state, self.programs
        gc.collect(0)  # JAX lets go of the host memory under a deleted array only when the collector runs
        _trim_heap()

    def _layout(self, spans: list[Span], length: int) -> tuple[np.ndarray, RaggedBatch]:
        rows = self.programs.rows_beside(length)
        starts = [0, *accumulate(len(span.tokens) for span in spans)]
        pages = np.full((rows, self.sizes.table_pages), -1, np.int32)
        for row, span in enumerate(spans):
            pages[row, : len(span.sequence.pages)] = span.sequence.pages
        arrays: list[Any] = [
            _padded(starts, rows + 1, starts[-1]),
            _padded([span.past for span in spans], rows),
            pages,
            _padded([span.sequence.tail for span in spans], rows),
        ]
        if self.sizes.window:
            arrays.append(self._window_table(spans, rows))
        batch = (WindowedBatch if self.sizes.window else RaggedBatch)(*arrays)
        if self.sizes.named_adapters:
            batch = batch.replace(adapters=_padded([span.sequence.adapter - 1 for span in spans], rows, -1))
        return _padded(list(chain.from_iterable(span.tokens for span in spans)), length), batch

    def _window_table(self, spans: list[Span], rows: int) -> Any:
        table = np.full((rows, self.sizes.table_pages), -1, np.int32)
        for row, span in enumerate(spans):
            for index, page in span.sequence.window.items():
                end = self.sizes.format.sink_pages + index + 1
                table[row, end - len(page.pages) : end] = page.pages
        return table

    def _pick(self, hidden: jax.Array, rows: list[int]) -> tuple[jax.Array, jax.Array]:
        padded_rows = self.programs.padded_rows(len(rows))
        return self.programs[PICK, len(hidden), padded_rows](hidden, _padded(rows, padded_rows))

    def _pick_in_batches(self, hidden: jax.Array, rows: Sequence[int]) -> Iterator[tuple[jax.Array, int, int]]:
        """As many rows at a time as have room for logits: their hidden states, where they start, and how many."""
        most = self.programs.row_counts[-1]
        for start in range(0, len(rows), most):
            some = list(rows[start : start + most])
            yield self._pick(hidden, some)[0], start, len(some)
