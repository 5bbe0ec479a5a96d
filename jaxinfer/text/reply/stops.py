"""Finding the first of some strings in text that arrives in pieces."""

from collections.abc import Iterable


class Scanner:
    """Passes on the text before the marker that is completed first; of two that end together, the longer wins.

    Text that may yet turn out to start a marker is held back, so the result does not depend on how the text was cut.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._held = ""
        self.found = False
        self.rest = ""  # what followed the marker in its piece

    def feed(self, text: str, *, search: bool = True) -> str:
        """With `search=False`, a marker that ends within `text` counts as ordinary text."""
        if self.found:
            return ""
        if not self._markers or not text:
            return text
        seen, text = len(self._held), self._held + text
        starts = [(marker, text.find(marker, max(0, seen - len(marker) + 1))) for marker in self._markers]
        if search and (hits := [(start + len(marker), start) for marker, start in starts if start >= 0]):
            end, start = min(hits)
            self.found, self.rest, self._held = True, text[end:], ""
            return text[:start]
        safe = min(_partial_start(text, marker) for marker in self._markers)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that is an unfinished `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
