"""Recording the parts of a step once, and replaying them without running their Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a step in which every operation has the same number of rows.

    `run(rows)` may depend on nothing but that number and the contents of tensors that never move,
    and may not read a tensor on the host. It leaves its results in such tensors too.
    """

    run: Callable[[int], None]
    max_rows: int


class Replayer(Protocol):
    attempts: int
    """How many recordings it has begun."""

    def padded(self, stage: Stage, rows: int) -> int:
        """How many rows will really run. The caller stages padding up to that number."""

    def prepare(self, stage: Stage) -> None:
        """Make now the recordings that `run` would make on first need. Padding is staged."""

    def run(self, stages: Sequence[tuple[Stage, int]]) -> None:
        """Run stages in order, each on its padded rows."""

    def forget(self, stage: Stage) -> None:
        """Drop the recordings of a stage that will not run again. None of them may be running."""

    def clear(self) -> None:
        """Forget the recordings, because tensors have moved."""


class Eager:
    """Records nothing, and runs the stages' Python every time."""

    attempts = 0

    def padded(self, stage: Stage, rows: int) -> int:
        return rows

    def prepare(self, stage: Stage) -> None:
        pass

    def run(self, stages: Sequence[tuple[Stage, int]]) -> None:
        for stage, rows in stages:
            stage.run(rows)

    def forget(self, stage: Stage) -> None:
        pass

    def clear(self) -> None:
        pass
