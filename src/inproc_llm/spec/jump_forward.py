"""Drafts from a grammar: where only one continuation is legal, it is the draft."""

from __future__ import annotations

from collections import abc

from ..engine.scheduler.sequence import Sequence
from .base import Draft, DraftBudget, Waiting, draft_limit

# The text is certain, but the model may split it into other tokens.
_CHANCE = 0.95


class JumpForwardProposer:
    waiting: Waiting = "useless"

    def propose(self, seqs: abc.Sequence[Sequence], budget: DraftBudget) -> list[Draft | None]:
        return [None if seq.guide is None else _forced(seq, budget) for seq in seqs]

    def release(self, seq: Sequence) -> None:
        pass

    def free_memory(self) -> None:
        pass


def _forced(seq: Sequence, budget: DraftBudget) -> Draft:
    assert seq.guide is not None
    tokens = list(seq.guide.forced()[: max(draft_limit(seq, budget), 0)])
    return Draft(tokens, [_CHANCE**count for count in range(1, len(tokens) + 1)])
