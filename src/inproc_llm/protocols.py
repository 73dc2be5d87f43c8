"""How the text layer steers a sample, without the engine knowing about text.

The engine makes one object for each sample, and calls it on its own thread. It reports accepted
tokens only, once each and in order, so nothing here ever has to roll back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Guide(Protocol):
    """Restricts what may be sampled next: a grammar, a thinking budget, bad words."""

    @property
    def mask_writer(self) -> MaskWriter:
        """The same for all guides of one engine."""

    def mask(self) -> bytes | None:
        """The tokens that may come next, as `MaskWriter` lays them out. None allows them all."""

    def forced(self) -> Sequence[int]:
        """The tokens that are expected next because only one continuation is legal."""

    def advance(self, token: int) -> None:
        """Take the next token of the output."""

    def next_mask_was_right(self) -> bool:
        """Call once after advancing by each draft token, to check the mask of the row after it.

        Masks after a draft token are predictions: the token may turn out to end the reasoning or
        to begin a call. The engine then drops the tokens that were sampled after it.
        """


class MaskRequest(NamedTuple):
    guide: Guide
    draft: Sequence[int]


class MaskWriter(Protocol):
    def write(
        self, requests: Sequence[MaskRequest], out: memoryview
    ) -> tuple[list[Sequence[int | None] | Exception], int]:
        """Write masks end to end into `out`, and return which are whose, and how many there are.

        A request gets the index of the mask for its next token and for the token after each of its
        draft, with None where all tokens are allowed; or the error that its guide raised. A mask
        has `4 * ceil(vocab_size / 32)` bytes, and token `t` is bit `t % 8` of byte `t // 8`.
        """


class StopWatcher(Protocol):
    """Looks for stop strings in a sample's output."""

    def advance(self, token: int) -> str | None:
        """Take the next token, and return the stop string that it completes, if any."""
