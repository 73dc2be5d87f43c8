"""Which tokens' logprobs go with each piece of streamed text, and with an echoed prompt."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..openai_shapes import Placed, answer_tokens, token_bytes
from ..results import Choice, Delta, Logprob, text_of_token
from ..utils.alignment import Part, parts_of_text


class LogprobFollower:
    """Hands out a choice's `answer_tokens` as its text arrives, each once it is certain.

    From a token that does not plainly spell the next text, such as a marker, all wait for the end.
    """

    def __init__(self) -> None:
        self._entries: list[Logprob] = []
        self._reasoning = ""
        self._unmatched = b""
        self._next: int | None = None
        self._characters = self._handed_out = 0

    def add(self, delta: Delta) -> list[Placed]:
        if delta.logprobs is None:
            return []
        self._entries += delta.logprobs
        self._reasoning += delta.reasoning
        self._unmatched += delta.text.encode()
        if self._next is None and delta.text:
            self._find_start()
        placed = []
        while self._next is not None and self._next < len(self._entries):
            entry = self._entries[self._next]
            data = token_bytes(entry)
            if not data or not self._unmatched.startswith(data):
                break
            placed.append((entry, self._characters - _continues_character(data[0])))
            self._characters += sum(not _continues_character(byte) for byte in data)
            self._unmatched = self._unmatched[len(data) :]
            self._next += 1
        self._handed_out += len(placed)
        return placed

    def rest(self, choice: Choice) -> list[Placed]:
        return answer_tokens(choice)[self._handed_out :]

    def _find_start(self) -> None:
        """Find the text's first token, unless the text so far is in the tokens twice."""
        tokens, text = list(map(token_bytes, self._entries)), self._unmatched.decode()
        first, last = (_parts(tokens, text, self._reasoning, is_last) for is_last in (False, True))
        if first and first == last and tokens[first[0].token].endswith(first[0].data):
            self._next, data, _ = first[0]
            entry = self._entries[self._next]
            self._entries[self._next] = dataclasses.replace(entry, token=text_of_token(data))


def every_token(entries: Sequence[Logprob], text: str, start: int) -> list[Placed]:
    """All `entries`, with their offsets from `start`. One that is not in the text has no width."""
    parts = _parts(list(map(token_bytes, entries)), text, "", is_last=False)
    offsets = {part.token: part.offset for part in reversed(parts)}
    placed, offset = [], len(text)
    for place in reversed(range(len(entries))):
        # Tokens that do not spell the text, as after truncation, are counted back from its end.
        offset = offsets.get(place, offset) if parts else max(offset - len(entries[place].token), 0)
        placed.append((entries[place], start + offset))
    return placed[::-1]


def _parts(tokens: list[bytes], text: str, after: str, is_last: bool) -> list[Part]:
    found = parts_of_text(
        tokens, text, after=after, before="", has_end_token=False, is_last=is_last
    )
    return found or []


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80
