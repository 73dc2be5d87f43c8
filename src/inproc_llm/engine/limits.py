"""Sizes that the scheduler and the runner must agree on."""

from __future__ import annotations

from dataclasses import dataclass

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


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
