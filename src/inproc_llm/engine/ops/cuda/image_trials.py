"""Random inputs for the operations that images need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..types import ForwardBatch
from .step_trials import StepTrials, Trials


def with_runs(batch: ForwardBatch, spans: Sequence[tuple[int, int]], size: int) -> ForwardBatch:
    """The `random_batch` of `spans`, with each sequence cut into two-way runs of `size` tokens."""
    ahead = [
        min(size - 1 - at % size, past + new - 1 - at)
        for past, new in spans
        for at in range(past, past + new)
    ]
    padding = [0] * (len(batch.positions) - len(ahead))
    return replace(batch, ahead=batch.positions.new_tensor(ahead + padding))


class ImageTrials(StepTrials):
    def place_rows(self, x: Tensor, vectors: Tensor, chosen: Tensor, add: bool) -> Trials:
        own = self.like(vectors, 3)
        own[1] = math.nan
        yield self.like(x, 3), own, chosen.new_tensor([1, 0, 2]), add

    def mrope_cos_sin(
        self, positions: Tensor, offsets: Tensor, axes: Tensor, frequencies: Tensor, scale: float
    ) -> Trials:
        moves = offsets.new_tensor([[0, 0, 0], [-7, 2, 30], [-9000, -8990, -8971]])
        yield positions.new_tensor([5, 40, 200_000]), moves, axes, frequencies, scale
