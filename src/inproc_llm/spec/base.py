"""What the policy asks of a source of drafts."""

from __future__ import annotations

from collections import abc
from typing import Literal, NamedTuple, Protocol

from ..engine.scheduler.sequence import Sequence


class Draft(NamedTuple):
    """Tokens, each with the probability that it is accepted together with all before it."""

    tokens: list[int]
    accept_probs: list[float]


class DraftBudget(NamedTuple):
    """What the next step can use. With a fixed draft length, rows count as free."""

    longest: int
    min_accept_prob: float
    """A token that is less likely than this does not pay for its row."""


Waiting = Literal["useless", "helps", "required"]
"""What a source gains if the step in flight is finished before it is asked.

It "helps" a source that, after a wrong guess, soon finds another as good. It is "required" by one
that cannot be asked until the host has every token.
"""


class DraftSource(Protocol):
    """Drafts on the host, from the tokens that the host has."""

    @property
    def waiting(self) -> Waiting: ...

    def propose(
        self, seqs: abc.Sequence[Sequence], budget: DraftBudget
    ) -> abc.Sequence[Draft | None]: ...

    def release(self, seq: Sequence) -> None: ...

    def free_memory(self) -> None: ...


def draft_limit(seq: Sequence, budget: DraftBudget) -> int:
    """Checking a draft gives one token more, which must fit too."""
    return min(budget.longest, seq.max_length - len(seq.tokens) - 1)
