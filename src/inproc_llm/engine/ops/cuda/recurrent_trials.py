"""Random inputs for the kernels of Gated DeltaNet layers, in each tiling."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..types import ForwardBatch
from .step_trials import StepTrials, Trials, random_batch


class RecurrentTrials(StepTrials):
    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, batch: ForwardBatch) -> Trials:
        batch = random_batch([(9, 1), (0, 2), (4, 18)], 22, x.device)
        yield self.like(x, 22), weight, self.like(state, 4), batch

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, heads: Any, state: Tensor, _: ForwardBatch
    ) -> Trials:
        batch = random_batch([(9, 1), (0, 3)], 5, qkv.device)
        yield self.like(qkv, 5), self.like(gates, 5), heads, self.like(state, 3), batch
