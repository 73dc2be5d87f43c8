"""Where draft tokens come from: the protocols between the engine, the policy and proposers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from .options import Sampling
from .steering import Guide

if TYPE_CHECKING:
    from .engine.runner import Runner


@dataclass(frozen=True, slots=True)
class DraftRequest:
    """A sample that is about to decode. `tokens` is its prompt and output so far."""

    id: int
    tokens: Sequence[int]
    limit: int


@runtime_checkable
class Proposer(Protocol):
    """Guesses the next tokens. The model checks them, so a bad guess costs only time.

    It is called on the engine's thread. An optional `release(id)` is called when a sample ends.
    """

    def propose(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int]]:
        """A draft of at most `limit` tokens for each request, in order. It may be empty."""


class Draftable(Protocol):
    """What a `Drafter` sees of a sample. It changes nothing but `draft`."""

    id: int
    tokens: list[int]
    prompt_length: int
    max_length: int
    guide: Guide | None
    draft: list[int]
    sampling: Sampling
    seed: int


class Drafter(Protocol):
    """Decides each step's drafts. Called on the engine's thread only, and never raises."""

    runners: Sequence[Runner]
    """Of its own models, which sleep and wake with the target."""

    def draft(self, decoding: Sequence[Draftable], room: int, prompt_rows: int) -> None:
        """Set `draft` on some samples, to valid ids, about `room` in all.

        `prompt_rows` is how many prompt tokens are waiting to share the step.
        """

    def might_draft(self, decoding: Sequence[Draftable]) -> bool:
        """Where steps overlap: is it worth waiting for the token that each sample still lacks?

        If not, the next step is launched at once, and `draft` is not called for it.
        """

    def observe(self, rows: int, seconds: float) -> None:
        """Learn what a step cost."""

    def release(self, sample: Draftable) -> None: ...

    def free_memory(self) -> None:
        """Drop what can be rebuilt. No sample is running."""
