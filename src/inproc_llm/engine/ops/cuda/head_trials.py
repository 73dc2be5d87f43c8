"""Random inputs for the operations of trained drafting heads."""

from __future__ import annotations

from torch import Tensor

from .. import request_table as rt
from .step_trials import StepTrials, Trials, trial_schedule


class HeadTrials(StepTrials):
    def spread_logits(self, logits: Tensor, bias: Tensor | None, columns: Tensor | None) -> Trials:
        # Sums of small integers are exact in every dtype.
        own_bias = None if bias is None else self._integers(bias, 3, 99)
        yield self._integers(logits, 3, 99), own_bias, columns

    def prepare_context(
        self, ids: Tensor, verified: Tensor, schedule: Tensor, table: Tensor, ends: Tensor
    ) -> Trials:
        for first in ([3, 4, 5, 6], [3, 4, rt.REJECTED, rt.REJECTED]):
            own, reported = self._table(table), verified.new_tensor([*first, rt.NO_TOKEN, 1, 2, 0])
            inputs = self._integers(ids, 19, 9), reported, trial_schedule(schedule)
            yield *inputs, own, self._integers(ends, len(own), 99)

    def prepare_pass(
        self, like: Tensor, slots: Tensor, table: Tensor, ends: Tensor, block_size: int, *rest: int
    ) -> Trials:
        own = self._table(table)
        own[1, rt.DRAFT_INDEX], own[:, rt.POSITION] = 0, own[:, rt.POSITION].clamp(max=7)
        inputs = like.new_zeros(3 * block_size + 2), _trial_slots(slots), own
        yield *inputs, self._integers(ends, len(own), 99), block_size, *rest

    def prepare_picks(self, like: Tensor, slots: Tensor, table: Tensor, *rest: int) -> Trials:
        own = self._table(table)
        own[1, rt.DRAFT_INDEX] = 0
        for used in (_trial_slots(slots), slots.new_zeros(len(slots))):
            yield like.new_zeros(8), used, own, *rest


def _trial_slots(slots: Tensor) -> Tensor:
    return slots.new_tensor([4, 1, 3, *[0] * len(slots)][: len(slots)])
