"""Random inputs for the kernels of Gated DeltaNet layers, in each tiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import request_table as rt
from ..types import DeltaParams, ForwardBatch
from .kernels import chunked_delta, conv
from .step_trials import StepTrials, Trials, random_batch

_Spans = Sequence[tuple[int, int]]
# A decode and a new prompt. In a model that drafts, a sequence with a draft joins them.
_SHORT = ((9, 1), (0, 3))
_DRAFTED = (20, 4)


def with_schedule(batch: ForwardBatch, starts: Sequence[int]) -> ForwardBatch:
    """A `random_batch` with the schedule in which its sequences have these starts."""
    totals, slots = batch.query_start_loc, batch.state_indices
    padded = (torch.cat([slots, slots.new_zeros(1)]), slots.new_tensor([*starts, 0, 0]))
    return replace(batch, schedule=torch.stack([totals, totals, *padded]))


class RecurrentTrials(StepTrials):
    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        _: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Trials:
        batch, *drafts = self._step([(9, 1), (0, 2), (4, conv.CHUNK_ROWS + 2)], x, log)
        own_state = self.like(state, len(batch.seq_lens))
        yield self.like(x, len(batch.positions)), weight, own_state, batch, *drafts

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaParams,
        state: Tensor,
        _: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Trials:
        # A new prompt and one that goes on. Where one program takes both, it does so in turn. The
        # second has more chunks than the pipeline has buffers.
        long = ((0, chunked_delta.MOST_SHORT_ROWS + 1), (4, 4 * chunked_delta.CHUNK_ROWS + 2))
        # With slow decay and small states to begin with, an error in a state stands out.
        slow = torch.full_like(heads.A_log, -4)
        heads = replace(heads, A_log=slow, dt_bias=torch.zeros_like(heads.dt_bias))
        can_chunk = chunked_delta.can_chunk(heads, qkv.dtype)
        for spans in [_SHORT, _SHORT + long] if can_chunk else [_SHORT]:
            batch, *drafts = self._step(spans, qkv, log)
            rows, own_state = len(batch.positions), 0.2 * self.like(state, len(batch.seq_lens))
            yield self.like(qkv, rows), self.like(gates, rows), heads, own_state, batch, *drafts

    def count_drafts(self, spans: Tensor, _: ForwardBatch) -> Trials:
        batch = random_batch([(9, 1), (0, 3), (20, 4), (7, 5), (6, 2)], 15, spans.device)
        batch = with_schedule(batch, [rt.DECODING, 0, rt.DECODING, 7, rt.DECODING])
        # The slots run backwards, from the last sequence's empty log.
        yield spans.new_tensor([[1, 1], [0, 0], [6, 3], [18, 2], [-1, 4], [9, 5]]), batch

    def log_drafts(
        self, x: Tensor, qkv: Tensor, gates: Tensor, log: Tensor, _: ForwardBatch, counts: Tensor
    ) -> Trials:
        batch, own_log, own_counts = self._step(_SHORT, x, log)
        inputs = (self.like(one, len(batch.positions)) for one in (x, qkv, gates))
        yield *inputs, own_log, batch, own_counts

    def _step(
        self, spans: _Spans, x: Tensor, log: Tensor | None
    ) -> tuple[ForwardBatch, Tensor | None, Tensor | None]:
        """A batch with a row of padding; and with a `log`, a random one and the counts for it."""
        spans = spans if log is None else [*spans, _DRAFTED]
        batch = random_batch(spans, sum(new for _, new in spans) + 1, x.device)
        if log is None:
            return batch, None, None
        longest = log.shape[1]
        counts = [[min(past // 2, longest), 0] for past, _ in (*spans, (0, 0))]
        counts[-2][1] = min(_DRAFTED[1] - 1, longest)
        return batch, self.like(log, len(counts)), batch.seq_lens.new_tensor(counts)
