"""Random steps that mix adapters."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..types import LoraSlots
from .kernels.lora import MOST_SPLIT_ROWS
from .random_adapters import random_slots
from .step_trials import StepTrials, Trials


class LoraTrials(StepTrials):
    def lora_add(
        self, y: Tensor, x: Tensor, slots: LoraSlots, first_part: int, widths: Sequence[int]
    ) -> Trials:
        """The real slots may be empty, so the first and the last get adapters of their own."""
        count, most = len(slots.table), slots.max_rank
        ranks = [[0] * len(widths) for _ in range(count)]
        ranks[0] = [most // 2, 0, 1][: len(widths)]
        ranks[-1] = [most] * len(widths)
        for rows in (40, MOST_SPLIT_ROWS + 1):
            inputs = self.like(x, rows)
            slot_of = [(0, count - 1, -1, count - 1)[row % 4] for row in range(rows)]
            own = random_slots(ranks, most, slot_of, inputs, widths, self._generator)
            yield self.like(y, rows), inputs, own, 1, widths
