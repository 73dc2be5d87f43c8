"""Finding strings in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class StringMatcher:
    """Finds any of a set of strings in a text, and a partial match at the text's end."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(set(strings))
        self._initials = {string[0] for string in self._strings}
        self._longest = max(map(len, self._strings), default=0)

    def mentions(self, text: str) -> bool:
        return any(text in string for string in self._strings)

    def find(self, text: str, start: int = 0, seen: int = 0) -> tuple[int, str] | None:
        """The first match from `start` on that ends after `seen`; the shortest, of several."""
        first = None
        for string in self._strings:
            place = text.find(string, max(start, seen - len(string) + 1))
            if place >= 0 and (first is None or place < first[0]):
                first = place, string
        return first

    def undecided_from(self, text: str, start: int = 0) -> int:
        """The start of the suffix of `text` that more text could turn into a match."""
        for place in range(max(start, len(text) - self._longest + 1), len(text)):
            if text[place] in self._initials:
                tail = text[place:]
                # The longer strings that begin with `tail` sort right after it.
                index = bisect_left(self._strings, tail + "\0")
                if index < len(self._strings) and self._strings[index].startswith(tail):
                    return place
        return len(text)


class StopCutter:
    """Passes text on up to the first stop string, withholding what may become one."""

    def __init__(self, stops: StringMatcher, *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._unseen: list[tuple[int, int]] = []
        """The spans of `_held` that count towards a stop string, and are otherwise left out."""
        self.matched: str | None = None

    def feed(self, new: str, *, armed: bool) -> str:
        """A stop string that is completed while not `armed` is ordinary text."""
        text = self._held + new
        if armed and (found := self._stops.find(text, seen=len(self._held))):
            place, self.matched = found
            return self._pass(text[:place], place) + (self.matched if self._include_stop else "")
        return self._pass(text, self._stops.undecided_from(text))

    def feed_unseen(self, new: str, *, armed: bool) -> str:
        """As `feed`, for a special token that shows only as a part of the stop string."""
        if not self._stops.mentions(new):
            return ""
        self._unseen.append((len(self._held), len(self._held) + len(new)))
        return self.feed(new, armed=armed)

    def release(self) -> str:
        return self._pass(self._held, len(self._held))

    def _pass(self, text: str, end: int) -> str:
        """Pass `text` on up to `end`, and hold the rest."""
        passed, self._held = text[:end], text[end:]
        for start, stop in reversed(self._unseen):
            passed = passed[:start] + passed[stop:]
        self._unseen = [(max(a - end, 0), b - end) for a, b in self._unseen if b > end]
        return passed
