"""Where a reply starts, read from the end of its prompt."""

from __future__ import annotations

from collections.abc import Sequence

from ..formats import harmony
from ..formats.base import ChatFormat
from ..tokenizer.vocabulary import Vocabulary
from .parser import Phase

# Enough for any marker spelled out byte by byte, with the whitespace after it.
_TAIL_TOKENS = 48


def starting_phase(ids: Sequence[int], format_: ChatFormat, vocabulary: Vocabulary) -> Phase:
    thinking = format_.thinking
    if thinking is None:
        return Phase.OPENING
    if format_.channels:
        return _harmony_phase(ids, vocabulary)
    tail = _text(ids[-_TAIL_TOKENS:], vocabulary).rstrip()
    if tail.endswith(thinking.close):
        return Phase.AFTER_REASONING
    if tail.endswith(thinking.open + thinking.label):
        return Phase.REASONING
    # A prompt may also end in the midst of either. Any other special token starts a new turn.
    opening, closing = vocabulary.marker_id(thinking.open), vocabulary.marker_id(thinking.close)
    for token in reversed(ids):
        if token in (opening, closing):
            return Phase.REASONING if token == opening else Phase.ANSWER
        if token in vocabulary.special_ids:
            break
    return Phase.OPENING


def _harmony_phase(ids: Sequence[int], vocabulary: Vocabulary) -> Phase:
    markers = {vocabulary.marker_id(marker): marker for marker in harmony.MARKERS}
    last = next((n for n in reversed(range(len(ids))) if ids[n] in markers), None)
    if last is None or markers[ids[last]] != harmony.MESSAGE:
        return Phase.OPENING
    header = _text(ids[max(last - _TAIL_TOKENS, 0) : last + 1], vocabulary)
    return Phase.REASONING if header.endswith(harmony.ANALYSIS) else Phase.ANSWER


def _text(ids: Sequence[int], vocabulary: Vocabulary) -> str:
    return b"".join(map(vocabulary.token_bytes, ids)).decode(errors="replace")
