"""Random inputs for the products with quantised weights and for experts, in each tiling."""

from __future__ import annotations

from torch import Tensor

from ..types import Experts, LinearWeight
from .kernels.quant_matmul import MOST_FLAT_ROWS
from .step_trials import StepTrials, Trials


class PackedTrials(StepTrials):
    def linear(self, x: Tensor, matrix: LinearWeight) -> Trials:
        for rows in (3, MOST_FLAT_ROWS + 1):
            yield self.like(x, rows), matrix

    def fused_moe(self, x: Tensor, logits: Tensor, experts: Experts) -> Trials:
        for rows in (1, experts.count * MOST_FLAT_ROWS // 2 // experts.top_k + 1):
            yield self.like(x, rows), self.like(logits, rows), experts
