"""What the engine asks of speculative decoding, which `spec` implements."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from .runner.speculator import Speculator
from .runner.step_output import SpeculatedDraft
from .scheduler.output import DraftPlan, ScheduledStep, SchedulerOutput
from .scheduler.sequence import Sequence


class DraftContext(NamedTuple):
    """What a `Drafter` knows of the step that is about to be scheduled."""

    decoding: Collection[Sequence]
    room: int
    """About how many draft tokens fit in the step."""
    num_prompt_tokens: int
    """How many prompt tokens are waiting to share the step."""
    in_flight: ScheduledStep | None = None
    """A step whose tokens the sequences do not have yet. A draft has to continue after those."""


class Drafter(Protocol):
    """Decides each step's drafts. It is called on the engine's thread only, and never raises."""

    speculator: Speculator | None

    def plan(self, context: DraftContext) -> DraftPlan: ...

    def observe(self, step: SchedulerOutput, seconds: float) -> None:
        """Learn what a step cost."""

    def receive(self, drafts: Mapping[Sequence, SpeculatedDraft]) -> None:
        """Take what the speculator has left on the device. It replaces all earlier drafts."""

    def release(self, seq: Sequence) -> None: ...

    def free_memory(self) -> None:
        """Drop what can be rebuilt. No sequence is running."""
