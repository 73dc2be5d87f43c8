"""Drafts from a user's proposer, of which nothing is trusted."""

from __future__ import annotations

import itertools
import logging
import numbers
from collections import abc
from collections.abc import Iterable
from typing import Any

from ..drafts import DraftRequest, Proposer
from ..engine.scheduler.sequence import Sequence
from .acceptance import AcceptanceStats
from .base import Draft, DraftBudget, Waiting, draft_limit

logger = logging.getLogger(__name__)

# The first token of a draft, and those that follow a right one.
_PRIORS = (0.8, 0.85)


class CustomProposer:
    waiting: Waiting = "required"

    def __init__(self, proposer: Proposer, vocab_size: int) -> None:
        self._proposer = proposer
        self._vocab_size = vocab_size
        self._records: dict[int, AcceptanceStats] = {}
        self._has_warned = False

    def propose(self, seqs: abc.Sequence[Sequence], budget: DraftBudget) -> list[Draft]:
        requests = []
        for seq in seqs:
            record = self._records.setdefault(seq.id, AcceptanceStats(_PRIORS))
            record.begin(seq.tokens)
            limit = _worthwhile(record, draft_limit(seq, budget), budget.min_accept_prob)
            if limit:
                requests.append(DraftRequest(seq.id, seq.tokens[:], limit))
            else:
                record.fade()
        drafts = self._proposer.propose(requests) if requests else ()
        # One draft too many is enough to see the mistake, and an endless iterator cannot hang us.
        for request, draft in zip(
            requests, itertools.islice(drafts, len(requests) + 1), strict=True
        ):
            for place, token in enumerate(self._clipped(draft, request.limit)):
                self._records[request.id].add(token, min(place, 1))
        return [self._records[seq.id].latest for seq in seqs]

    def release(self, seq: Sequence) -> None:
        self._records.pop(seq.id, None)
        if (release := getattr(self._proposer, "release", None)) is not None:
            release(seq.id)

    def free_memory(self) -> None:
        pass

    def _clipped(self, draft: Any, limit: int) -> list[int]:
        """The valid ids at the start of a draft."""
        draft = draft.tolist() if hasattr(draft, "tolist") else draft
        tokens = []
        for token in itertools.islice(draft if isinstance(draft, Iterable) else [draft], limit):
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < self._vocab_size:
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("A draft was cut at %r, which is not a token id.", token)
                break
            tokens.append(int(token))
        return tokens


def _worthwhile(record: AcceptanceStats, limit: int, min_accept_prob: float) -> int:
    """How many tokens are likely enough to pay for their rows."""
    length, chance = 0, record.rates[0]
    while length < limit and chance >= min_accept_prob:
        length, chance = length + 1, chance * record.rates[1]
    return length
