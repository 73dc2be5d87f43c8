"""Asks a user's proposer for drafts, and trusts nothing that it returns."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Sequence

from ..drafts import Draftable, DraftRequest, Proposer

logger = logging.getLogger(__name__)


class CustomDrafter:
    def __init__(self, proposer: Proposer, length: int | None, vocab_size: int) -> None:
        self._proposer = proposer
        self._length = 8 if length is None else length
        self._vocab_size = vocab_size

    def draft(self, decoding: Sequence[Draftable], room: int, prompt_rows: int) -> None:
        requests = [DraftRequest(s.id, s.tokens[:], self._length) for s in decoding]
        for sample, draft in zip(decoding, self._proposer.propose(requests), strict=True):
            ids = map(operator.index, itertools.islice(draft, self._length))
            sample.draft = list(itertools.takewhile(lambda t: 0 <= t < self._vocab_size, ids))

    def observe(self, rows: int, outputs: int, seconds: float) -> None:
        pass

    def release(self, sample: Draftable) -> None:
        if hasattr(self._proposer, "release"):
            self._proposer.release(sample.id)

    def free_memory(self) -> None:
        pass
