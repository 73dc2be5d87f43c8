"""Sizes that the scheduler and the runner must agree on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

PAGE_SIZE = 16

CacheGroup = Literal["page", "window", "slot", "saved"]
"""What a cache tensor has an entry for: a page of full attention, a page of the sliding windows,
a running sequence's recurrent state, or a saved copy of one."""
PAGED_GROUPS: tuple[CacheGroup, ...] = ("page", "window")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_window_page(position: int, window: int) -> int:
    """The index of the first page that the token at `position` sees through a sliding window."""
    return max(position - window + 1, 0) // PAGE_SIZE


class PoolSize(NamedTuple):
    ceiling: int
    idle_allowance: int
    """The most pages that it grows for only to keep finished requests' prefixes."""
    prefix_ceiling: int
    """Past this size it grows only for live requests."""


class CacheLimits(NamedTuple):
    """The most entries in each cache group, beside a slot for each running sequence."""

    pages: PoolSize
    window: int = 0
    """The target's widest sliding window, or 0 if its layers all use the one page table."""
    window_pages: PoolSize = PoolSize(0, 0, 0)
    saved_states: int | None = None
    """None if the target has no recurrent layers."""


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    max_num_batched_tokens: int
    max_num_seqs: int
    max_num_logits: int
    """Rows that are projected to the vocabulary and sampled."""
    max_model_len: int
    """Tokens in one sequence."""

    def __post_init__(self) -> None:
        # Every running sequence must be able to decode in every step.
        assert 0 < self.max_num_seqs <= self.max_num_logits <= self.max_num_batched_tokens
