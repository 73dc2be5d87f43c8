"""Telling a marker token from the same characters spelled out by ordinary tokens.

Output is decoded with each marker token *folded* into one lone surrogate, which real text cannot
hold. Parsers fold their markers the same way and then work on plain strings. A marker that the
vocabulary has no token for stays as it is, and is matched as text.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse

from .stop_strings import StringMatcher
from .vocabulary import Vocabulary


class Markers:
    """The marker tokens of one request's output format, and the folding of them into characters."""

    def __init__(self, vocabulary: Vocabulary, texts: Iterable[str] = ()) -> None:
        ids = {text: id_ for text in texts if (id_ := vocabulary.marker_id(text)) is not None}
        self.texts = tuple(ids)
        self._chars = {text: chr(0xD800 + place) for place, text in enumerate(ids)}
        self._texts = {ord(char): text for text, char in self._chars.items()}
        longest_first = sorted(ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.char_of = {ids[text]: char for text, char in self._chars.items()}
        self.id_of = {char: id_ for id_, char in self.char_of.items()}
        self._folded: dict[str, str] = {}
        self._matchers: dict[tuple[str, ...], StringMatcher] = {}

    def fold(self, text: str) -> str:
        """A format's own literal, as it appears in decoded output."""
        if text not in self._folded:
            self._folded[text] = self._pattern.sub(lambda found: self._chars[found[0]], text)
        return self._folded[text]

    def string_matcher(self, texts: tuple[str, ...]) -> StringMatcher:
        if texts not in self._matchers:
            self._matchers[texts] = StringMatcher(map(self.fold, texts))
        return self._matchers[texts]

    def unfold(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._texts)

    def split(self, folded: str) -> list[str | int]:
        """The runs of text, and the ids of the marker tokens between them."""
        parts = re.split("([\ud800-\udfff])", folded)
        return [self.id_of.get(part, part) for part in parts if part]


class Detokenizer:
    """Turns tokens into folded text one at a time. A split character appears once it is whole."""

    def __init__(self, vocabulary: Vocabulary, markers: Markers, *, skip_special: bool) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._char_of = markers.char_of
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        self.pending = b""

    def add(self, token_id: int) -> str:
        if marker := self._char_of.get(token_id):
            return self.flush() + marker
        if token_id in self._skipped:
            return ""
        return self._decode(self._token_bytes(token_id))

    def add_all(self, token_ids: Sequence[int]) -> str:
        if not self._char_of.keys().isdisjoint(token_ids):
            return "".join(map(self.add, token_ids))
        kept = filterfalse(self._skipped.__contains__, token_ids)
        return self._decode(b"".join(map(self._token_bytes, kept)))

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped and token_id not in self._char_of

    def flush(self) -> str:
        pending, self.pending = self.pending, b""
        return pending.decode(errors="replace")

    def _decode(self, data: bytes) -> str:
        data = self.pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text
