"""How the text layer steers a sample, without the engine knowing about text.

The engine makes one object per sample and calls it on its own thread. It reports accepted tokens
only, once each and in order, so nothing here ever has to roll back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol


class Guide(Protocol):
    """Restricts what may be sampled next: a grammar, a thinking budget."""

    def mask(self) -> bytes | None:
        """The allowed tokens, or None if all are allowed.

        Token `t` is bit `t % 8` of byte `t // 8`. The mask is `4 * ceil(logits / 32)` bytes long.
        """

    def forced(self) -> Sequence[int]:
        """The tokens that are expected next because only one continuation is legal."""

    def advance(self, token: int) -> None:
        """Take the next token of the output."""


class StopWatcher(Protocol):
    """Looks for stop strings in a sample's output."""

    def advance(self, token: int) -> str | None:
        """Take the next token, and return the stop string that it completes, if any."""
