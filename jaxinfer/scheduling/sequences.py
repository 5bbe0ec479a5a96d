"""A sequence, its span in a step, and the pages that it holds or shares through the prefix cache."""

import heapq
import sys
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxinfer.config import PAGE_TOKENS, CacheFormat

PageKey = tuple["CachedPage | int", tuple[int, ...]]  # the page before, or else the adapter; and the page's own tokens


@dataclass(eq=False)
class CachedPage:
    """A whole page in the prefix cache. Any sequence with the same adapter and tokens up to its end may read it."""

    key: PageKey
    pages: list[int]  # its id; a sequence's first page brings its sink page too
    users: int = 0
    window: "WindowPage | None" = None


@dataclass(eq=False)
class WindowPage:
    """The same tokens' page in the pools whose pages are freed behind their window."""

    pages: list[int]
    users: int = 0  # running sequences that still see it
    holds: int = 0  # snapshots
    entry: CachedPage | None = None


class Mark(IntEnum):
    """Why a page end deserves a snapshot. A later one in the same conversation supersedes its equals and lessers."""

    ANSWER = 0  # the latest page of an answer: the next turn goes on from here if the template repeats the answer
    TOOL_RESULT = 1  # near the end of a prompt, and of use only until the user's next message
    PROMPT = 2  # before an answer: the next turn goes on from here if the template drops reasoning
    SHARED = 3  # where prompts are known to part


@dataclass(eq=False)
class Fork:
    """Other ways for a sequence to go on from its first `stem` tokens. It computes one branch after another.

    The prefix cache shares only whole pages, so a sequence for each branch would compute most of a page again.
    """

    stem: int
    branches: deque[list[int]]  # those that are yet to begin
    start: int = field(init=False)  # the tokens that it goes back to; the stem's last predicts a branch's first
    row: int = -1  # which keeps its recurrent state from there

    def __post_init__(self) -> None:
        self.start = self.stem - 1


@dataclass(eq=False)
class Sequence:
    """Tokens on their way through the model. Those from `computed` on have no keys and values yet."""

    tokens: list[int]
    limit: int = 0  # it samples until it has this many tokens; 0: it only reads its own
    wanted: range = range(0)  # positions whose scores, logits or states are still to be reported
    interactive: bool = False  # somebody watches its tokens arrive
    settled: int | None = None  # leading tokens that a later prompt is likely to repeat; by default all `reusable`
    ending: Mark = Mark.PROMPT  # what they end with
    fork: Fork | None = None  # set if it only reads, and has several branches
    adapter: int = 0  # its number among the named ones, from 1. 0: the model as it is loaded

    computed: int = 0
    pages: list[int] = field(default_factory=list)  # its page table
    tail: int = -1  # which buffer holds its unfinished page; -1 unless it is running
    shared: list[CachedPage] = field(default_factory=list)  # its leading pages that are in the prefix cache
    # The rest is for `SnapshotStore`.
    window: dict[int, WindowPage] = field(default_factory=dict)  # the pages that it still sees, by their index
    marks: dict[int, Mark] = field(default_factory=dict)  # snapshots to take, by their depth in pages
    backup: int = -1  # the row that has its recurrent state from before a draft

    def page_tokens(self, index: int) -> list[int]:
        return self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.limit > 0 and self.pending == 1

    @property
    def reusable(self) -> int:
        """Leading tokens whose logits nobody needs."""
        return self.lasting(self.wanted.start if self.wanted else len(self.tokens) - 1)

    def lasting(self, tokens: int) -> int:
        """How many of its first `tokens` no later branch computes again."""
        return min(tokens, self.fork.start) if self.fork else tokens


class Span(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    past: int  # its tokens that are in the cache already
    tokens: list[int]  # the last `drafted` of them are draft tokens
    drafted: int = 0

    @property
    def end(self) -> int:
        return self.past + len(self.tokens)

    @property
    def wanted(self) -> range:
        """Its positions that are to be reported."""
        return range(self.sequence.wanted.start, min(self.sequence.wanted.stop, self.end))

    @property
    def samples(self) -> bool:
        return self.sequence.limit > 0 and self.end >= len(self.sequence.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]


class DrawnToken(NamedTuple):
    """One sampled token, on the host. The fields are those of the sampler's `Sampled`."""

    token: int
    failed: bool
    logprob: float
    top_tokens: np.ndarray
    top_logprobs: np.ndarray
    mu: float


class PageStore:
    """Hands out the lowest free id, since a CPU commits a page's memory at its first use.

    `entries` is the prefix cache, and an entry is idle while no sequence reads it. A sequence releases its entries
    last to first, so evicting the oldest idle one never cuts a cached prefix in the middle.

    Pages are all the state here, and can be cut back to any token. `SnapshotStore` serves the models that have more.
    """

    def __init__(self, format: CacheFormat, pages: int, preferred: int, idle_limit: int, sharing: bool) -> None:
        """Ids below `preferred` are on the device. An idle page there is evicted before a higher id is used."""
        self.format, self.total, self.preferred = format, pages, preferred
        self.idle_limit, self.sharing = idle_limit, sharing
        self.free = list(range(pages))  # a heap
        self.entries: dict[PageKey, CachedPage] = {}
        self.idle: dict[CachedPage, None] = {}  # oldest first
        self.idle_pages = 0
        self.free_tails: list[int] = []  # a heap
        self.tails = 0  # the most that were in use at once
        # Rows of recurrent state to copy, (from, to), in this order and before the next step.
        self.copies: deque[tuple[int, int]] = deque()

    @property
    def held(self) -> int:
        """Distinct pages that sequences hold."""
        return self.total - len(self.free) - self.idle_pages

    def match(self, sequence: Sequence, tokens: int) -> list[CachedPage]:
        """The cached pages that lie within the sequence's first `tokens` tokens."""
        found: list[CachedPage] = []
        while self.sharing and len(found) < tokens // PAGE_TOKENS:
            entry = self.entries.get(_key(found, sequence))
            if entry is None:
                break
            found.append(entry)
        return found

    def resumable(self, entries: list[CachedPage]) -> list[CachedPage]:
        """The most of what `match` found that a sequence can start on."""
        return entries

    def cost(self, entries: list[CachedPage], tokens: int) -> int:
        """How many more pages would be held if a sequence of `tokens` tokens started on `entries`."""
        return self.format.pages_for(tokens) - sum(len(entry.pages) for entry in entries if entry.users)

    def attach(self, sequence: Sequence, entries: list[CachedPage]) -> None:
        """Starts a sequence that holds nothing on entries that are `resumable`."""
        for entry in entries:
            self._use(sequence, entry)
            sequence.pages += entry.pages
        sequence.computed = len(entries) * PAGE_TOKENS
        sequence.tail = self._take_tail(sequence)
        if (fork := sequence.fork) and self.format.quantized:
            # Once the next page begins, the f16 values needed to go back into this one are gone.
            page_start = fork.start // PAGE_TOKENS * PAGE_TOKENS
            if max([len(sequence.tokens), *(fork.stem + len(b) for b in fork.branches)]) > page_start + PAGE_TOKENS:
                fork.start = page_start

    def seats(self, sequence: Sequence) -> int:
        """How many of the batch's rows it takes while it runs."""
        return 1

    def take_next_branch(self, sequence: Sequence, fork: Fork) -> None:
        """Goes back from the end of one branch to begin the next."""
        sequence.tokens[fork.stem :] = fork.branches.popleft()
        sequence.computed, sequence.wanted = fork.start, range(fork.stem - 1, len(sequence.tokens))

    def share_with(self, sequence: Sequence, follower: Sequence) -> None:
        """Makes sure that a waiting sequence can start on the pages that it has in common with a running one."""

    def until_stop(self, sequence: Sequence, running: int) -> int:
        """The most tokens that it may compute in one step, among `running` sequences."""
        return sys.maxsize

    def open_window(self, sequence: Sequence, end: int) -> None:
        """Gives it the window pages to compute up to `end` tokens. The plan has room for them."""

    def skip(self, sequence: Sequence, computed: int) -> None:
        """Moves it on to `computed` tokens, whose state the caller is going to write."""
        sequence.computed = computed

    def draft_room(self, sequence: Sequence) -> int:
        """How long a draft may follow its next token.

        It stays within a page: once the next page begins, the f16 values needed to take it back are gone.
        """
        return PAGE_TOKENS - (sequence.computed + 1) % PAGE_TOKENS

    def back_up(self, sequence: Sequence) -> bool:
        """Prepares to take its next step back, and tells whether that is possible."""
        return True

    def grow(self, sequence: Sequence, tokens: int, capacity: int) -> bool:
        """Gives it pages for `tokens` tokens, unless more than `capacity` would then be held."""
        missing = self.format.pages_for(tokens) - len(sequence.pages)
        if missing > 0 and self.held + missing > capacity:
            return False
        for _ in range(missing):
            while self.idle and (not self.free or self.free[0] >= self.preferred > next(iter(self.idle)).pages[-1]):
                self._evict()
            sequence.pages.append(heapq.heappop(self.free))
        return True

    def advance(self, sequence: Sequence, computed: int, reached: int) -> None:
        """Records a step that took it to `reached` tokens, of which the first `computed` are its own."""
        sequence.computed = computed
        self._publish(sequence)

    def keep(self, sequence: Sequence) -> None:
        """Publishes a prefix that the user has asked for, on top of what the cache keeps by itself."""
        self.advance(sequence, sequence.computed, sequence.computed)
        self.idle_limit = max(self.idle_limit, self.idle_pages + len(sequence.pages))

    def release(self, sequence: Sequence) -> None:
        self._free(sequence.pages[self._shared_pages(sequence) :])
        for entry in reversed(sequence.shared):
            entry.users -= 1
            if not entry.users:
                self.idle[entry] = None
                self.idle_pages += len(entry.pages)
        if sequence.tail >= 0:
            self._free_tail(sequence.tail)
        sequence.pages, sequence.shared, sequence.computed, sequence.tail = [], [], 0, -1
        while self.idle_pages > self.idle_limit:
            self._evict()

    def _publish(self, sequence: Sequence) -> None:
        """Offers its whole, computed pages to others. It gives up its own copy of a page that is there already."""
        while self.sharing and len(sequence.shared) < sequence.lasting(sequence.computed) // PAGE_TOKENS:
            key = _key(sequence.shared, sequence)
            place = slice(self._shared_pages(sequence), self.format.sink_pages + len(sequence.shared) + 1)
            entry = self.entries.get(key)
            if entry is None:
                entry = self.entries[key] = CachedPage(key, sequence.pages[place])
            else:
                self._free(sequence.pages[place])
                sequence.pages[place] = entry.pages
            self._use(sequence, entry)

    def _take_tail(self, sequence: Sequence) -> int:
        if self.free_tails:
            return heapq.heappop(self.free_tails)
        self.tails += 1
        return self.tails - 1

    def _free_tail(self, tail: int) -> None:
        heapq.heappush(self.free_tails, tail)

    def _shared_pages(self, sequence: Sequence) -> int:
        return len(sequence.shared) + self.format.sink_pages if sequence.shared else 0

    def _use(self, sequence: Sequence, entry: CachedPage) -> None:
        if entry in self.idle:
            del self.idle[entry]
            self.idle_pages -= len(entry.pages)
        entry.users += 1
        sequence.shared.append(entry)

    def _evict(self) -> None:
        entry = next(iter(self.idle))
        del self.idle[entry], self.entries[entry.key]
        self.idle_pages -= len(entry.pages)
        self._free(entry.pages)

    def _free(self, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self.free, page)


def _key(before: list[CachedPage], sequence: Sequence) -> PageKey:
    return before[-1] if before else sequence.adapter, tuple(sequence.page_tokens(len(before)))
