"""Finds which parts of a sequence of tokens spell a reply's text."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

_REPLACEMENT = "\ufffd"
_MARKER = re.compile(rb"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")


class Part(NamedTuple):
    """The bytes of token number `token` that are in the text, and their place in it."""

    token: int
    data: bytes
    offset: int


def parts_of_text(
    tokens: Sequence[bytes],
    text: str,
    *,
    after: str,
    before: str,
    has_end_token: bool,
    is_last: bool,
) -> list[Part] | None:
    """The parts of `tokens` that join to `text`, or None if they do not hold it.

    `after` is the reasoning that precedes the text, and `before` the stop string that ended it.
    `is_last` says that no tool call follows, so that of several matches the last is the right one.
    """
    # A special token that was skipped may stand anywhere, even inside a character.
    kept = (after + text + before).encode(errors="replace")
    stopped_in = tokens[-1:] if before else ()  # The token that ends a stop was not skipped.
    tokens = [
        b"" if _MARKER.fullmatch(token) and token not in kept and token not in stopped_in else token
        for token in tokens
    ]
    data = b"".join(tokens)
    decoded, starts = _decode(data)
    edges = list(itertools.accumulate(map(len, tokens), initial=0))
    # For each token, and for the end, the first character that starts at or after it.
    firsts = [bisect_left(starts, edge) for edge in edges]
    begin = decoded.find(after) + len(after) if after in decoded else 0
    spans = None
    # An end token or a stop string is in the text only if the caller asked to keep it.
    limit = firsts[-2 if has_end_token and tokens else -1]
    if before and before in decoded:
        limit = decoded.rfind(before)
    for end in (limit, len(decoded)):
        if (place := _find(decoded, text, begin, end, set(firsts), is_last)) >= 0:
            spans = [(place, place + len(text))]
            break
    spans = spans or _scattered(decoded, text, [first for first in firsts if first >= begin])
    if spans is None:
        return None
    parts, offset = [], 0
    for first, last in spans:
        low, high = starts[first], starts[last]
        for token in range(bisect_left(edges, low + 1) - 1, bisect_left(edges, high)):
            start, stop = max(edges[token], low), min(edges[token + 1], high)
            if start < stop:
                character = bisect_left(starts, start + 1) - 1
                parts.append(Part(token, data[start:stop], offset + character - first))
        offset += last - first
    return parts


def _decode(data: bytes) -> tuple[str, list[int]]:
    """The text, and the byte at which each of its characters starts, and the number of bytes."""
    decoded, starts = data.decode(errors="replace"), [0]
    for character in decoded:
        size = len(character.encode())
        if character == _REPLACEMENT:  # It stands for one to three bytes.
            rest = data[starts[-1] : starts[-1] + size]
            size = max(n for n in range(1, len(rest) + 1) if _is_one_character(rest[:n]))
        starts.append(starts[-1] + size)
    return decoded, starts


def _is_one_character(data: bytes) -> bool:
    return len(data.decode(errors="replace")) == 1


def _find(decoded: str, text: str, begin: int, end: int, firsts: set[int], is_last: bool) -> int:
    """Where the text is. A match that starts a token or a word beats one inside a marker."""
    places = []
    while (place := decoded.find(text, begin, end)) >= 0 and text:
        places.append(place)
        begin = place + 1
    ordered = places[::-1] if is_last else places
    whole = (place for place in ordered if place in firsts or decoded[place - 1].isspace())
    return next(itertools.chain(whole, ordered), -1 if text else 0)


def _scattered(decoded: str, text: str, firsts: Sequence[int]) -> list[tuple[int, int]] | None:
    """The spans of a text that is in pieces, such as around tool calls."""
    spans: list[tuple[int, int]] = []
    done = 0
    for first, last in itertools.pairwise(firsts):
        piece = decoded[first:last]
        # White space around a marker is dropped, and a stop string may end inside a token.
        for kept in (piece, piece.lstrip(), piece.rstrip(), text[done : done + len(piece)]):
            is_whole = kept.strip() == piece.strip() or done + len(kept) == len(text)
            found = re.match(rf"\s*?({re.escape(kept)})", piece) if is_whole and kept else None
            if found and text.startswith(kept, done):
                start = first + found.start(1)
                if spans and spans[-1][1] == start:
                    start = spans.pop()[0]
                spans.append((start, first + found.end(1)))
                done += len(kept)
                break
    return spans if done == len(text) else None
