"""Numbered places that running sequences are sure to get, and that snapshots borrow meanwhile."""

import heapq
from typing import NamedTuple


class Room(NamedTuple):
    """What the plan sets aside, in rows of recurrent state or in window pages."""

    total: int
    warm: int  # the ones that may be used however few sequences run: all on a card, whose memory is taken whole


class Places:
    """Hands out the lowest free id, but only the warm ones and twice as many more as were ever held at once.

    A CPU commits a place's memory at its first use and keeps it, so this bounds what snapshots cost there.
    """

    def __init__(self, room: Room) -> None:
        self.total, self.warm = room
        self.free = list(range(room.total))  # a heap
        self.held = self.most_held = 0  # by running sequences

    @property
    def available(self) -> bool:
        return bool(self.free) and self.free[0] < self.warm + 2 * self.most_held

    def hold(self, change: int) -> None:
        self.held += change
        self.most_held = max(self.most_held, self.held)

    def take(self) -> int:
        return heapq.heappop(self.free)

    def give_back(self, *ids: int) -> None:
        for place in ids:
            heapq.heappush(self.free, place)
