"""Random inputs for the kernels of Gated DeltaNet layers, in each tiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..types import DeltaParams, ForwardBatch
from .kernels import chunked_delta, conv
from .step_trials import StepTrials, Trials, random_batch


class RecurrentTrials(StepTrials):
    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, _: ForwardBatch) -> Trials:
        spans = [(9, 1), (0, 2), (4, conv.CHUNK_ROWS + 2)]
        batch = _padded_batch(spans, x)
        yield self.like(x, len(batch.positions)), weight, self.like(state, len(spans) + 1), batch

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, heads: DeltaParams, state: Tensor, _: ForwardBatch
    ) -> Trials:
        short = [(9, 1), (0, 3)]
        # A new prompt and one that goes on. Where one program takes both, it does so in turn. The
        # second has more chunks than the pipeline has buffers.
        long = [(0, chunked_delta.MOST_SHORT_ROWS + 1), (4, 4 * chunked_delta.CHUNK_ROWS + 2)]
        # With slow decay and small states to begin with, an error in a state stands out.
        slow = torch.full_like(heads.A_log, -4)
        heads = replace(heads, A_log=slow, dt_bias=torch.zeros_like(heads.dt_bias))
        steps = [short, short + long] if chunked_delta.can_chunk(heads, qkv.dtype) else [short]
        for spans in steps:
            batch = _padded_batch(spans, qkv)
            rows, own_state = len(batch.positions), 0.2 * self.like(state, len(spans) + 1)
            yield self.like(qkv, rows), self.like(gates, rows), heads, own_state, batch


def _padded_batch(spans: Sequence[tuple[int, int]], x: Tensor) -> ForwardBatch:
    return random_batch(spans, sum(new for _, new in spans) + 1, x.device)
