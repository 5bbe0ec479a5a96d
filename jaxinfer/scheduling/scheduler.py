"""Continuous batching: which tokens of which sequences go into the next step."""

from collections import deque

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.scheduling.sequences import PageStore, Sequence, Span

INTERACTIVE_CHUNK = 128  # a step's prompt tokens while an answer is streamed, so that its tokens keep coming
MAX_DEFERRED = 256  # sequences that one step passes over because a leader is computing their prefix


class Scheduler:
    """Every decoding sequence is in every step, and prompts share the rest of it.

    The oldest prompt gets at least half of that, so it cannot starve. The remainder goes to the prompts with the fewest
    tokens left, so a short prompt does not wait for a long one.

    When pages run out the youngest sequence is preempted: it gives up its pages and later computes them again.
    Several sequences together hold at most `store.preferred` pages, and one alone may hold them all.
    """

    def __init__(self, store: PageStore, rows: int, chunk: int) -> None:
        self.store, self.rows, self.chunk = store, rows, chunk
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.arrived: dict[Sequence, None] = {}  # grouped by prefix and moved to `waiting` once that is empty
        # A sequence waits if a running one, its leader, is computing a prefix that they share. With that prefix's end.
        self.leaders: dict[Sequence, tuple[Sequence, int]] = {}
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.arrived)

    def add(self, sequence: Sequence) -> None:
        self.arrived[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence, wherever it is."""
        self.leaders.pop(sequence, None)
        if sequence.tail >= 0:
            self.running.remove(sequence)
            self.store.release(sequence)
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
        prompts = [sequence for sequence in self.running if not sequence.decoding]
        deferred: list[Sequence] = []
        while admitted := self._admit(deferred):
            prompts.append(admitted)
        self.waiting.extendleft(reversed(deferred))
        chunks = self._divide_step(prompts, room - len(spans))
        spans += [_next_span(prompt, tokens) for prompt, tokens in chunks.items() if tokens > 0]
        for span in spans:
            self.store.open_window(span.sequence, span.end)
        return spans

    def reserve_steps(self, spans: list[Span], wanted: int) -> int:
        """How many tokens, up to `wanted`, every one of these decoding spans can sample in one go."""
        steps = min(wanted, *(span.sequence.limit - span.end for span in spans))
        steps = min(steps, *(self.store.until_stop(span.sequence, len(spans)) for span in spans))
        for span in spans:
            if not self._grow(span.sequence, span.past + steps):
                steps = min(steps, self._capacity(span.sequence) - span.past)
            self.store.open_window(span.sequence, span.past + steps)
        return steps

    def with_draft(self, span: Span, draft: list[int]) -> Span:
        """A decoding span with as much of `draft` as can be verified and taken back."""
        sequence = span.sequence
        draft = draft[: min(self.store.draft_room(sequence), sequence.limit - span.end - 1)]
        if not (draft and self._grow(sequence, span.end + len(draft)) and self.store.back_up(sequence)):
            return span
        self.store.open_window(sequence, span.end + len(draft))
        return Span(sequence, span.past, span.tokens + draft, len(draft))

    def advance(self, sequence: Sequence, computed: int, overshoot: int = 0) -> None:
        """Records a step that computed the sequence's first `computed` tokens, and `overshoot` that are not its own.

        Recurrent state goes back to before a wrong draft, and the tokens that were right are then pending again.
        """
        self.store.advance(sequence, computed, computed + overshoot)

    def _divide_step(self, prompts: list[Sequence], room: int) -> dict[Sequence, int]:
        """How many of a step's `room` tokens each prompt gets. The first is the oldest."""
        chunks = dict.fromkeys(prompts, 0)
        if not prompts:
            return chunks
        most = {prompt: min(prompt.pending, self.store.until_stop(prompt, len(self.running))) for prompt in prompts}
        chunks[prompts[0]] = min(most[prompts[0]], (room + 1) // 2)
        room -= chunks[prompts[0]]
        tokens_left = {prompt: prompt.pending for prompt in prompts}
        for follower, (leader, end) in self.leaders.items():  # a leader is as urgent as its nearest follower
            if leader in tokens_left and leader.computed < end:
                tokens_left[leader] = min(tokens_left[leader], len(follower.tokens) - leader.computed)
        for prompt in sorted(prompts, key=tokens_left.__getitem__):
            more = min(most[prompt] - chunks[prompt], room)
            chunks[prompt] += more
            room -= more
        return chunks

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
        """Starts the next sequence if it fits. Those that should wait for shared pages go to `deferred`."""
        store = self.store
        free_seats = self.rows - sum(map(store.seats, self.running))
        while free_seats > 0 and len(deferred) < MAX_DEFERRED and (self.waiting or self._queue_arrivals()):
            sequence = self.waiting[0]
            if self._follows_a_leader(sequence):
                deferred.append(self.waiting.popleft())
                continue
            entries = store.resumable(store.match(sequence, sequence.reusable))
            if self._find_leader(sequence, len(entries) * PAGE_TOKENS):
                continue
            # A spare page for each running sequence, or the newcomer would soon be preempted.
            needed = store.cost(entries, len(sequence.tokens)) + len(self.running)
            if self.running and (store.held + needed > store.preferred or store.seats(sequence) > free_seats):
                return None
            self.running.append(self.waiting.popleft())
            store.attach(sequence, entries)
            if self.waiting:  # its neighbour may not be looked at until this one has ended
                store.share_with(sequence, self.waiting[0])
            if not self._grow(sequence, len(sequence.tokens)):
                raise AssertionError(f"a sequence of {len(sequence.tokens)} tokens is longer than the pool")
            return sequence
        return None

    def _find_leader(self, sequence: Sequence, cached: int) -> bool:
        """Looks for a running sequence that is yet to compute a page of this one's, beyond its `cached` tokens."""
        for other in self.running if self.store.sharing else ():
            page = max(cached, other.computed) // PAGE_TOKENS
            end = (page + 1) * PAGE_TOKENS
            if end > sequence.reusable or other.page_tokens(page) != sequence.page_tokens(page):
                continue
            if other.adapter == sequence.adapter and other.tokens[:end] == sequence.tokens[:end]:
                while (further := end + PAGE_TOKENS) <= sequence.reusable and (
                    other.tokens[end:further] == sequence.tokens[end:further]
                ):
                    end = further
                self.leaders[sequence] = other, end
                self.store.share_with(other, sequence)
                return True
        return False

    def _follows_a_leader(self, sequence: Sequence) -> bool:
        """Whether it still waits for the leader found earlier. That spares comparing long prompts in every step."""
        if sequence in self.leaders:
            leader, end = self.leaders[sequence]
            if leader.tail >= 0 and leader.computed < end:
                return True
            del self.leaders[sequence]
        return False

    def _queue_arrivals(self) -> bool:
        """Sequences with a common prefix become neighbours, so that it is still cached when their turn comes."""
        groups: dict[object, list[Sequence]] = {}
        for sequence in self.arrived:
            can_share = self.store.sharing and len(sequence.tokens) > PAGE_TOKENS
            groups.setdefault((sequence.adapter, *sequence.page_tokens(0)) if can_share else sequence, []).append(
                sequence
            )
        for group in groups.values():
            self.waiting += sorted(group, key=lambda sequence: sequence.tokens)
        self.arrived.clear()
        return bool(self.waiting)


def _next_span(sequence: Sequence, room: int) -> Span:
    return Span(sequence, sequence.computed, sequence.tokens[sequence.computed : sequence.computed + room])
