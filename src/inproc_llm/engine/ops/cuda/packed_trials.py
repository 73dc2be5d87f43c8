"""Random inputs for the products with quantised weights and for experts, in each tiling."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from ..types import Experts, LinearWeight
from .kernels.quant_matmul import FEWEST_UNPACKED_ROWS, plan_product, scratch_outputs
from .kernels.tile_product import MOST_FLAT_ROWS
from .step_trials import StepTrials, Trials


class PackedTrials(StepTrials):
    def linear(self, x: Tensor, matrix: LinearWeight) -> Trials:
        paths = set()
        for rows in range(3, FEWEST_UNPACKED_ROWS):
            plan = plan_product(matrix, x.dtype, rows)
            if (path := (plan.tiling, plan.splits > 1)) not in paths:
                paths.add(path)
                yield self.like(x, rows), matrix
        # A whole head's logits for so many rows would take a gigabyte to compare.
        outputs = scratch_outputs(matrix, x.dtype) + 64
        yield self.like(x, FEWEST_UNPACKED_ROWS), _first_outputs(matrix, outputs)

    def read_rows(self, out: Tensor, table: LinearWeight, token_ids: Tensor) -> Trials:
        yield self.like(out, 19), table, self._integers(token_ids, 19, table.out_features)

    def gather_columns(self, x: Tensor, columns: Tensor) -> Trials:
        yield self.like(x, 3), columns

    def fused_moe(self, x: Tensor, logits: Tensor, experts: Experts) -> Trials:
        for rows in (1, experts.count * MOST_FLAT_ROWS // 2 // experts.top_k + 1):
            yield self.like(x, rows), self.like(logits, rows), experts


def _first_outputs(matrix: LinearWeight, count: int) -> LinearWeight:
    data = matrix.data[:count]
    bias = None if matrix.bias is None else matrix.bias[:count]
    scales = matrix.scales.of_outputs(slice(count)) if matrix.scales else None
    return dataclasses.replace(matrix, data=data, bias=bias, scales=scales, out_features=len(data))
