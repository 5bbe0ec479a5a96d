"""Continuous batching: which tokens of which sequences go into the next step."""

import heapq
from collections import deque

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.scheduling.pages import PageStore
from jaxinfer.scheduling.plan import Sequence, Span

INTERACTIVE_CHUNK = 128  # a step's tokens while somebody watches a row, which gets one token a step
MAX_DEFERRED = 256


class Scheduler:
    """Every decoding sequence is in every step, and prompts fill the rest of it, oldest first.

    When pages run out the youngest sequence is preempted: it gives up its pages and later computes them again.
    Several sequences together hold at most `store.preferred` pages, and one alone may hold them all.
    """

    def __init__(self, store: PageStore, rows: int, chunk: int) -> None:
        self.store, self.chunk = store, chunk
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.arrived: dict[Sequence, None] = {}  # they queue together once `waiting` is empty
        self.free_tails = list(range(rows))  # a heap
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.arrived)

    def add(self, sequence: Sequence) -> None:
        self.arrived[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence, wherever it is."""
        if sequence.tail >= 0:
            self.running.remove(sequence)
            self.store.release(sequence)
            heapq.heappush(self.free_tails, sequence.tail)
            sequence.tail = -1
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self.arrived.pop(sequence, None)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def schedule(self) -> list[Span]:
        """The next step. Every span's pages are in its sequence's table."""
        for sequence in list(self.running):
            while sequence.tail >= 0 and not self._grow(sequence, len(sequence.tokens)):
                self._preempt_youngest()
        spans = [_next_span(sequence, 1) for sequence in self.running if sequence.decoding]
        watched = any(span.sequence.interactive for span in spans)
        room = min(self.chunk, len(spans) + INTERACTIVE_CHUNK) if watched else self.chunk
        room -= len(spans)
        prompts = deque(sequence for sequence in self.running if not sequence.decoding)
        deferred: list[Sequence] = []
        while room and (prompt := prompts.popleft() if prompts else self._admit(deferred)):
            spans.append(_next_span(prompt, room))
            room -= len(spans[-1].tokens)
        self.waiting.extendleft(reversed(deferred))
        return spans

    def reserve_steps(self, spans: list[Span], wanted: int) -> int:
        """How many tokens, up to `wanted`, every one of these decoding spans can sample in one go."""
        steps = min(wanted, *(span.sequence.limit - span.end for span in spans))
        for span in spans:
            if not self._grow(span.sequence, span.past + steps):
                steps = min(steps, self._capacity(span.sequence) - span.past)
        return steps

    def with_draft(self, span: Span, draft: list[int]) -> Span:
        """A decoding span with as much of `draft` as can be verified and taken back."""
        sequence = span.sequence
        # Tokens past the end of a page would overwrite the f16 rows from which it has to be packed again.
        draft = draft[: min(PAGE_TOKENS - span.end % PAGE_TOKENS, sequence.limit - span.end - 1)]
        if not self._grow(sequence, span.end + len(draft)):
            return span
        return Span(sequence, span.past, span.tokens + draft, len(draft))

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the cache is right for the sequence's first `computed` tokens."""
        sequence.computed = computed
        self.store.publish(sequence)

    def _capacity(self, sequence: Sequence) -> int:
        return (len(sequence.pages) - self.store.format.sink_pages) * PAGE_TOKENS

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        return self.store.grow(sequence, tokens, self.store.preferred if len(self.running) > 1 else self.store.total)

    def _preempt_youngest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self, deferred: list[Sequence]) -> Sequence | None:
        """Starts the next sequence if it fits. Those that should wait a step for a shared page go to `deferred`."""
        store = self.store
        while self.free_tails and len(deferred) < MAX_DEFERRED and (self.waiting or self._queue_arrivals()):
            sequence = self.waiting[0]
            entries = store.match(sequence, sequence.reusable)
            if self._is_being_computed(sequence, (len(entries) + 1) * PAGE_TOKENS):
                deferred.append(self.waiting.popleft())
                continue
            # A spare page for each running sequence, or the newcomer would soon be preempted.
            needed = store.cost(entries, len(sequence.tokens)) + len(self.running)
            if self.running and store.held + needed > store.preferred:
                return None
            self.running.append(self.waiting.popleft())
            sequence.tail = heapq.heappop(self.free_tails)
            store.attach(sequence, entries)
            if not self._grow(sequence, len(sequence.tokens)):
                raise AssertionError(f"a sequence of {len(sequence.tokens)} tokens is longer than the pool")
            sequence.computed += sequence.synthetic
            return sequence
        return None

    def _is_being_computed(self, sequence: Sequence, end: int) -> bool:
        """Whether a running sequence is about to publish this one's first `end` tokens."""
        return (
            end <= sequence.reusable
            and self.store.shares(sequence)
            and any(
                other.computed < end and self.store.shares(other) and other.tokens[:end] == sequence.tokens[:end]
                for other in self.running
            )
        )

    def _queue_arrivals(self) -> bool:
        """Sequences with a common prefix become neighbours, so that it is still cached when their turn comes."""
        groups: dict[object, list[Sequence]] = {}
        for sequence in self.arrived:
            shares = self.store.shares(sequence) and len(sequence.tokens) > PAGE_TOKENS
            groups.setdefault(tuple(sequence.tokens[:PAGE_TOKENS]) if shares else sequence, []).append(sequence)
        for group in groups.values():
            self.waiting += sorted(group, key=lambda sequence: sequence.tokens)
        self.arrived.clear()
        return bool(self.waiting)


def _next_span(sequence: Sequence, room: int) -> Span:
    return Span(sequence, sequence.computed, sequence.tokens[sequence.computed : sequence.computed + room])
