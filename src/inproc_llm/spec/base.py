"""What the policy asks of a source of drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..engine.drafter import Draftable
from ..engine.models.base import Model


class Draft(NamedTuple):
    """A draft, with each token's chance of being accepted together with all before it."""

    tokens: list[int]
    accept_probs: list[float]


class DraftBudget(NamedTuple):
    """What the next step can use. With a fixed draft length, rows and time count as free."""

    longest: int
    min_accept_prob: float
    """A token that is less likely than this does not pay for its row."""
    tokens_per_second: float
    """What the engine would make without drafts, and so loses while a source thinks."""


class DraftSource(Protocol):
    is_cheap: bool
    """It can be asked just to see what it would say."""

    def propose(
        self, samples: Sequence[Draftable], budget: DraftBudget
    ) -> Sequence[Draft | None]: ...

    def release(self, sample: Draftable) -> None: ...

    def free_memory(self) -> None: ...


def draft_limit(sample: Draftable, budget: DraftBudget) -> int:
    """Checking a draft gives one token more, which must fit too."""
    return min(budget.longest, sample.max_length - len(sample.tokens) - 1)


def can_rewind(model: Model) -> bool:
    return all(part.per == "page" for part in model.cache_specs)
