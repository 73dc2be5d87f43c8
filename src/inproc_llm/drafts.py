"""The public protocol for a user's own proposer of draft tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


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
