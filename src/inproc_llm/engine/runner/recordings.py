"""When a step's stages are recorded, for each value of `graphs`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from ..memory import is_out_of_memory
from ..models.base import Network
from ..ops.replay import Eager, Replayer, Stage

logger = logging.getLogger(__name__)


class Recordings:
    """Holds a replayer for each model: the target's, and then a speculator's."""

    def __init__(self, models: Sequence[Network], graphs: str | None, captures: bool) -> None:
        """`captures` says that recordings are CUDA graphs, whose making disturbs other threads."""
        self._recorders: list[Replayer] = [
            model.ops.new_replayer() if graphs and model.recordable else Eager() for model in models
        ]
        self.replayers = list(self._recorders)
        self.enabled = not all(isinstance(own, Eager) for own in self._recorders)
        self.all_ahead = self.enabled and graphs == "load"
        self._never_in_a_step = self.all_ahead and captures
        self._is_complete = False

    def record_all(self, stages: Sequence[Iterable[Stage]]) -> None:
        """Record each model's stages at every size. Padding must be staged."""
        self.replayers[:] = self._recorders
        for replayer, own in zip(self.replayers, stages, strict=True):
            for stage in own:
                replayer.prepare(stage)
        self._is_complete = True

    def record_common(self, stages: Sequence[Iterable[Stage]], most_rows: int) -> None:
        """Record each size up to `most_rows`, and a full step. Padding must be staged."""
        for replayer, own in zip(self.replayers, stages, strict=True):
            for stage in () if isinstance(replayer, Eager) else own:
                counts = (*range(1, min(most_rows, stage.max_rows) + 1), stage.max_rows)
                _record_sizes(replayer, stage, counts)

    def clear(self) -> None:
        """Forget the recordings. With `graphs="load"`, no graph is made until `record_all`."""
        for replayer in self._recorders:
            replayer.clear()
        self._is_complete = False
        if self._never_in_a_step:
            self.replayers[:] = [Eager() for _ in self._recorders]

    def forget(self, stage: Stage) -> None:
        """Drop the recordings of one of the target's stages."""
        self._recorders[0].forget(stage)

    def record_late(self, stage: Stage) -> None:
        """With `graphs="load"`, record a new stage of the target's. Padding must be staged."""
        if self.all_ahead:
            self.replayers[0].prepare(stage)

    def lose(self) -> None:
        """As `clear`, while requests run."""
        if self._never_in_a_step and self._is_complete:
            logger.warning(
                "For want of memory the CUDA graphs were dropped, which makes steps slower. With "
                'graphs="load" they are made again only by `sleep()` and `wake()`.'
            )
        self.clear()

    def make_room(self, next_rows: int) -> None:
        """After a step ran out of memory, free the recordings' for a try with `next_rows`."""
        # Graphs that cannot be made again go only when steps cannot shrink any further.
        if not self._never_in_a_step or next_rows == 1:
            self.lose()


def _record_sizes(replayer: Replayer, stage: Stage, counts: Iterable[int]) -> None:
    # Largest first, so that the others fit in its scratch memory.
    for rows in sorted({replayer.padded(stage, count) for count in counts}, reverse=True):
        attempts = replayer.attempts
        try:
            replayer.run([(stage, rows)])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            continue  # A step of this size will be halved, or else recorded when it fits.
        if replayer.attempts == attempts:  # The stage cannot be recorded.
            return
