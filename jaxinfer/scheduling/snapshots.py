"""The prefix cache for state that cannot be cut back: recurrent rows, and windows whose older pages are freed.

With such state, cached pages are not enough to go on from. A snapshot keeps the rest at one page end: a copy of the
sequence's row, and a hold on the window pages that the next token sees.
"""

from dataclasses import dataclass

from jaxinfer.config import PAGE_TOKENS, CacheFormat
from jaxinfer.scheduling.room import Places, Room
from jaxinfer.scheduling.sequences import CachedPage, Fork, Mark, PageStore, Sequence, WindowPage

QUESTION_PAGES = 4  # a long prompt gets a snapshot this far before its end, for another question on the same text
WATCHED_ROWS = 8  # in a larger batch, stopping at each answer's page ends would leave little of the device's loop
# Snapshots give way in this order. The last two do so only for a running sequence or a shared prefix.
_SUPERSEDED, _IDLE, _IN_USE, _PROTECTED = range(4)


@dataclass(eq=False)
class Snapshot:
    entry: CachedPage  # it stands at this page's end
    depth: int  # in pages
    mark: Mark
    row: int  # -1 without recurrent state
    window: list[WindowPage]
    superseded: bool = False  # its conversation has a deeper one that serves the same purpose

    def lies_in(self, sequence: Sequence) -> bool:
        return self.depth <= len(sequence.shared) and sequence.shared[self.depth - 1] is self.entry


class SnapshotStore(PageStore):
    """A sequence's `tail` is its row of recurrent state too, and snapshots take the rows that no sequence has.

    Window pages have ids of their own. One that no sequence sees and no snapshot holds is `loose`: it still serves a
    prompt that starts the same, and is the first to be reused.
    """

    def __init__(
        self,
        format: CacheFormat,
        pages: int,
        preferred: int,
        idle_limit: int,
        sharing: bool,
        recurrent: Room | None,
        window: Room | None,
        reach: int,
    ) -> None:
        """`reach` is how many pages before its own a query can see through the widest window."""
        super().__init__(format, pages, preferred, idle_limit, sharing)
        self.recurrent, self.windowed, self.reach = recurrent is not None, window is not None, reach
        self.rows, self.window_ids = (Places(room or Room(0, 0)) for room in (recurrent, window))
        self.snapshots: dict[CachedPage, Snapshot] = {}  # least recently used first
        self.loose: dict[WindowPage, None] = {}  # oldest first

    def resumable(self, entries: list[CachedPage]) -> list[CachedPage]:
        for depth in range(len(entries), 0, -1):
            if entries[depth - 1] in self.snapshots or (
                not self.recurrent and all(entries[index].window for index in self._seen_at(depth))
            ):
                return entries[:depth]
        return []

    def attach(self, sequence: Sequence, entries: list[CachedPage]) -> None:
        matched, depth = len(self.match(sequence, sequence.reusable)), len(entries)
        super().attach(sequence, entries)
        for index in self._seen_at(depth):
            self._see(sequence, index, entries[index].window)
        self._keep_row_at_fork(sequence)
        sequence.marks = {}
        if not self.sharing:
            return
        settled = max(0, sequence.reusable if sequence.settled is None else sequence.settled) // PAGE_TOKENS
        if settled - QUESTION_PAGES >= depth + QUESTION_PAGES:
            self.mark(sequence, settled - QUESTION_PAGES, Mark.TOOL_RESULT)
        self.mark(sequence, settled, sequence.ending)
        # Another prompt went further the same way. One page further is only a conversation's own previous turn.
        kept = max((index + 1 for index, entry in enumerate(entries) if entry in self.snapshots), default=0)
        if matched > kept + bool(kept):
            self.mark(sequence, matched, Mark.SHARED)

    def seats(self, sequence: Sequence) -> int:
        return 2 if self.recurrent and sequence.fork else 1

    def take_next_branch(self, sequence: Sequence, fork: Fork) -> None:
        super().take_next_branch(sequence, fork)
        if fork.row >= 0:
            self.copies.append((fork.row, sequence.tail))

    def mark(self, sequence: Sequence, depth: int, mark: Mark) -> None:
        """Asks for a snapshot after the running sequence's first `depth` pages."""
        depth = sequence.lasting(depth * PAGE_TOKENS) // PAGE_TOKENS
        if depth > len(sequence.shared):
            sequence.marks[depth] = max(mark, sequence.marks.get(depth, mark))
        elif depth and (snapshot := self.snapshots.get(sequence.shared[depth - 1])):
            snapshot.mark = max(mark, snapshot.mark)
        elif depth and sequence.computed == depth * PAGE_TOKENS:
            self._take_snapshot(sequence, depth, mark)

    def share_with(self, sequence: Sequence, follower: Sequence) -> None:
        depth, most = len(sequence.shared), follower.reusable // PAGE_TOKENS
        if not self.sharing or sequence.adapter != follower.adapter:
            return
        if sequence.tokens[: depth * PAGE_TOKENS] != follower.tokens[: depth * PAGE_TOKENS]:
            return
        while depth < most and sequence.page_tokens(depth) == follower.page_tokens(depth):
            depth += 1
        self.mark(sequence, min(depth, most), Mark.SHARED)

    def until_stop(self, sequence: Sequence, running: int) -> int:
        most = self._until_snapshot(sequence, running)
        if self.recurrent and sequence.fork and sequence.computed < sequence.fork.start:
            return min(most, sequence.fork.start - sequence.computed)
        return most

    def _until_snapshot(self, sequence: Sequence, running: int) -> int:
        if not (self.recurrent and self.sharing):  # window pages are still there when the step has ended
            return super().until_stop(sequence, running)
        if sequence.decoding and (sequence.interactive or running <= WATCHED_ROWS):
            return PAGE_TOKENS - sequence.computed % PAGE_TOKENS
        if sequence.marks:
            return min(sequence.marks) * PAGE_TOKENS - sequence.computed
        return super().until_stop(sequence, running)

    def open_window(self, sequence: Sequence, end: int) -> None:
        first = self._seen_at(sequence.computed // PAGE_TOKENS).start
        for index in range(first, -(-end // PAGE_TOKENS)) if self.windowed else ():
            if index not in sequence.window:
                page = WindowPage([], users=1)
                for _ in range(1 if index else 1 + self.format.sink_pages):
                    page.pages.append(self._hold_one(self.window_ids))
                sequence.window[index] = page

    def skip(self, sequence: Sequence, computed: int) -> None:
        super().skip(sequence, computed)
        self._close_window(sequence, self._seen_at(computed // PAGE_TOKENS).start)
        self.open_window(sequence, computed)

    def draft_room(self, sequence: Sequence) -> int:
        if not self.recurrent:
            return super().draft_room(sequence)
        # After a wrong guess the span's first token is computed again, so its page must not be left either.
        return -(sequence.computed + 1) % PAGE_TOKENS

    def back_up(self, sequence: Sequence) -> bool:
        if self.recurrent:
            sequence.backup = self._copy_row(sequence, _IDLE)
        return not self.recurrent or sequence.backup >= 0

    def advance(self, sequence: Sequence, computed: int, reached: int) -> None:
        if sequence.backup >= 0 and reached > computed:
            self.copies.append((sequence.backup, sequence.tail))
            computed = reached = sequence.computed
        self._drop_backup(sequence)
        before = len(sequence.shared)
        super().advance(sequence, computed, reached)
        depth = len(sequence.shared)
        for index in range(before, depth):
            self._publish_window(sequence, index)
        if depth > before and sequence.decoding:  # any page end may turn out to be the answer's last
            sequence.marks.setdefault(depth, Mark.ANSWER)
        for passed in sorted(marked for marked in sequence.marks if marked <= depth):
            mark = sequence.marks.pop(passed)
            if not self.recurrent or passed * PAGE_TOKENS == reached:
                self._take_snapshot(sequence, passed, mark)
        self._keep_row_at_fork(sequence)
        self._close_window(sequence, self._seen_at(sequence.lasting(computed) // PAGE_TOKENS).start)

    def keep(self, sequence: Sequence) -> None:
        self.rows.warm += 1
        self.window_ids.warm += sum(len(page.pages) for page in sequence.window.values())
        sequence.marks = {}
        self.mark(sequence, sequence.computed // PAGE_TOKENS, Mark.SHARED)
        super().keep(sequence)

    def release(self, sequence: Sequence) -> None:
        self._drop_backup(sequence)
        if (fork := sequence.fork) and fork.row >= 0:
            self._free_tail(fork.row)
            fork.row = -1
        self._close_window(sequence, len(sequence.pages))
        super().release(sequence)

    def _keep_row_at_fork(self, sequence: Sequence) -> None:
        """It is sure to get the row, which is its second seat. Before the first token there is no state to keep."""
        if self.recurrent and (fork := sequence.fork) and fork.row < 0 and sequence.computed == fork.start > 0:
            fork.row = self._hold_one(self.rows)
            self.copies.append((sequence.tail, fork.row))

    def _take_tail(self, sequence: Sequence) -> int:
        source = self.snapshots.get(sequence.shared[-1]) if sequence.shared else None
        if source:
            self._refresh(source)
        if not self.recurrent:
            return super()._take_tail(sequence)
        # If the source itself gives way, its row is the only one available, and holds the right state already.
        row = self._hold_one(self.rows)
        if source and source.row != row:
            self.copies.append((source.row, row))
        return row

    def _free_tail(self, tail: int) -> None:
        if not self.recurrent:
            return super()._free_tail(tail)
        self.rows.hold(-1)
        self.rows.give_back(tail)

    def _evict(self) -> None:
        entry = next(iter(self.idle))
        if entry in self.snapshots:
            self._drop(self.snapshots[entry])
        if entry.window:  # it is loose, since deeper pages and their snapshots went first
            self._discard(entry.window)
        super()._evict()

    def _take_snapshot(self, sequence: Sequence, depth: int, mark: Mark) -> None:
        entry = sequence.shared[depth - 1]
        earlier = [each for each in self.snapshots.values() if each.depth < depth and each.lies_in(sequence)]
        for older in earlier:
            if older.superseded or older.mark is Mark.SHARED:
                continue
            if older.mark is mark is Mark.ANSWER:
                self._drop(older)
            elif older.mark <= mark < Mark.SHARED:
                older.superseded = True
            else:
                self._refresh(older)
        if known := self.snapshots.get(entry):
            known.mark = max(mark, known.mark)
            return self._refresh(known)
        row = self._copy_row(sequence, _PROTECTED if mark is Mark.SHARED else _IDLE) if self.recurrent else -1
        if row >= 0 or not self.recurrent:
            window = [sequence.window[index] for index in self._seen_at(depth)]
            for page in window:
                page.holds += 1
            self.snapshots[entry] = Snapshot(entry, depth, mark, row, window)

    def _refresh(self, snapshot: Snapshot) -> None:
        snapshot.superseded = False
        self.snapshots[snapshot.entry] = self.snapshots.pop(snapshot.entry)

    def _drop(self, snapshot: Snapshot) -> None:
        del self.snapshots[snapshot.entry]
        if snapshot.row >= 0:
            self.rows.give_back(snapshot.row)
        for page in snapshot.window:
            page.holds -= 1
            self._loosen(page)

    def _make_room(self, places: Places, up_to: int) -> bool:
        """Frees one of the `places`, at the cost of snapshots whose standing is at most `up_to`."""
        while not places.available:
            if places is self.window_ids and self.loose:
                self._discard(next(iter(self.loose)))
                continue
            standings = self._standings()
            victim = min(standings, key=standings.__getitem__, default=None)
            if victim is None or standings[victim] > up_to:
                return False
            self._drop(victim)
        return True

    def _standings(self) -> dict[Snapshot, int]:
        """The latest shared prefixes are protected, in up to half of the snapshots, so that a batch keeps its own."""
        shared = [snapshot for snapshot in self.snapshots.values() if snapshot.mark is Mark.SHARED]
        protected = set(shared[-max(1, len(self.snapshots) // 2) :])

        def standing(snapshot: Snapshot) -> int:
            if snapshot.mark is Mark.SHARED and (snapshot.entry.users or snapshot in protected):
                return _PROTECTED
            return _SUPERSEDED if snapshot.superseded else _IN_USE if snapshot.entry.users else _IDLE

        return {snapshot: standing(snapshot) for snapshot in self.snapshots.values()}

    def _hold_one(self, places: Places) -> int:
        places.hold(1)
        if not self._make_room(places, _PROTECTED):
            raise AssertionError(f"running sequences need more than the plan's {places.total} places")
        return places.take()

    def _copy_row(self, sequence: Sequence, up_to: int) -> int:
        """A row that will hold the sequence's present state, or -1 if none can be had."""
        if not self._make_room(self.rows, up_to):
            return -1
        row = self.rows.take()
        self.copies.append((sequence.tail, row))
        return row

    def _drop_backup(self, sequence: Sequence) -> None:
        if sequence.backup >= 0:
            self.rows.give_back(sequence.backup)
            sequence.backup = -1

    def _seen_at(self, depth: int) -> range:
        """The whole pages that a token in page `depth` can see through the window."""
        return range(max(0, depth - self.reach), depth)

    def _see(self, sequence: Sequence, index: int, page: WindowPage | None) -> None:
        assert page is not None
        if not page.users:
            self.loose.pop(page, None)
            self.window_ids.hold(len(page.pages))
        page.users += 1
        sequence.window[index] = page

    def _unsee(self, sequence: Sequence, index: int) -> None:
        page = sequence.window.pop(index)
        page.users -= 1
        if not page.users:
            self.window_ids.hold(-len(page.pages))
            self._loosen(page)

    def _close_window(self, sequence: Sequence, first: int) -> None:
        """Lets go of its window pages before `first`."""
        for index in sorted(index for index in sequence.window if index < first):
            self._unsee(sequence, index)

    def _publish_window(self, sequence: Sequence, index: int) -> None:
        entry, own = sequence.shared[index], sequence.window.get(index)
        if own and entry.window:
            self._unsee(sequence, index)
            self._see(sequence, index, entry.window)
        elif own:
            entry.window, own.entry = own, entry

    def _loosen(self, page: WindowPage) -> None:
        if page.users or page.holds:
            return
        if page.entry:
            self.loose[page] = None
        else:
            self.window_ids.give_back(*page.pages)

    def _discard(self, page: WindowPage) -> None:
        assert page.entry is not None
        del self.loose[page]
        page.entry.window = None
        self.window_ids.give_back(*page.pages)
