"""The scheduler's sequences that have images: who may start, and what they add to a step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from .images import ImageRows, RequestImages
from .output import ScheduledSeq
from .sequence import Sequence


class VectorSource(Protocol):
    def must_wait(self, seq: Sequence, cached_tokens: Callable[[Sequence], int]) -> bool:
        """Give a request the vectors for what follows its prefix hit, or else start on them."""

    def is_waiting(self, seq: Sequence) -> bool:
        """Whether it had to wait, and nothing has changed since."""


class ImageSequences:
    """A sequence that waits for the tower holds no page or slot, and lets others pass."""

    def __init__(self, source: VectorSource | None, cached_tokens: Callable[[Sequence], int]):
        self._source, self._cached_tokens = source, cached_tokens
        self._running: dict[Sequence, RequestImages] = {}

    def must_wait(self, seq: Sequence) -> bool:
        """Asked just before an admission, so that the hit on which it counts is still there."""
        if seq.group.images is None or self._source is None:
            return False
        return self._source.must_wait(seq, self._cached_tokens)

    def is_waiting(self, seq: Sequence) -> bool:
        return self._source is not None and self._source.is_waiting(seq)

    def add(self, seq: Sequence) -> None:
        if seq.group.images is not None:
            self._running[seq] = seq.group.images

    def remove(self, seq: Sequence) -> None:
        self._running.pop(seq, None)

    def rows(
        self, decodes: Collection[Sequence], others: Mapping[Sequence, ScheduledSeq]
    ) -> ImageRows | None:
        if not self._running:
            return None
        rows = ImageRows(len(decodes) + sum(one.num_tokens for one in others.values()))
        row, is_needed = 0, False
        for seq in (*decodes, *others):
            start, count = others[seq][1:3] if seq in others else (None, 1)
            images = self._running.get(seq)
            if images and start is None and images.rope_offset:
                rows.shift(row, count, images.rope_offset)
                is_needed = True
            elif images and start is not None and images.matters_to(range(start, start + count)):
                images.write_chunk(rows, row, range(start, start + count))
                is_needed = True
            row += count
        return rows if is_needed else None
