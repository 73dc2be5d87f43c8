"""Random inputs for the operations on the cache's entries."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..types import ForwardBatch
from .step_trials import StepTrials, Trials, random_batch


class CacheTrials(StepTrials):
    def copy_entries(self, moves: Tensor, source: Tensor, target: Tensor) -> Trials:
        """The last move lies past the list's length."""
        listed = moves.new_tensor([2, 0, 0, 0, 1, 3, 0, 1, 1, 2])
        yield listed, self._integers(source, 2, 99), self._integers(target, 4, 99)

    def map_slots(self, batch: ForwardBatch, _: int) -> Trials:
        own = random_batch([(31, 1), (0, 300), (14, 3)], 310, batch.positions.device)
        tables = torch.cat([own.kv_indices, own.kv_indices.flip(0) + 1])
        yield replace(own, kv_indices=tables), len(own.kv_indices)
