"""What the engine asks of speculative decoding, which `spec` implements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ..options import SamplingParams
from ..protocols import Guide
from .runner.model_runner import ModelRunner


class Draftable(Protocol):
    """What a `Drafter` sees of a sample. It changes nothing but `draft`."""

    id: int
    tokens: list[int]
    prompt_length: int
    max_length: int
    guide: Guide | None
    draft: list[int]
    sampling: SamplingParams
    seed: int


class Drafter(Protocol):
    """Decides each step's drafts. Called on the engine's thread only, and never raises."""

    runners: Sequence[ModelRunner]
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
