"""Drafts from a grammar: where only one continuation is legal, it is the draft."""

from __future__ import annotations

from collections.abc import Sequence

from ..engine.drafter import Draftable
from .base import Draft, DraftBudget, draft_limit

# The text is certain, but the model may split it into other tokens.
_CHANCE = 0.95


class JumpForwardProposer:
    is_cheap = True

    def propose(self, samples: Sequence[Draftable], budget: DraftBudget) -> list[Draft | None]:
        return [None if sample.guide is None else _forced(sample, budget) for sample in samples]

    def release(self, sample: Draftable) -> None:
        pass

    def free_memory(self) -> None:
        pass


def _forced(sample: Draftable, budget: DraftBudget) -> Draft:
    assert sample.guide is not None
    tokens = list(sample.guide.forced()[: max(draft_limit(sample, budget), 0)])
    return Draft(tokens, [_CHANCE**count for count in range(1, len(tokens) + 1)])
