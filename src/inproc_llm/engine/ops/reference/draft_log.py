"""Keeping the draft rows of recurrent layers, in plain torch: what the kernels follow."""

from __future__ import annotations

import torch
from torch import Tensor

from ..types import ForwardBatch
from .step import sequences


def count_drafts(spans: Tensor, batch: ForwardBatch) -> Tensor:
    assert batch.schedule is not None
    counts = spans.new_zeros(len(batch.seq_lens), 2)
    for index, (rows, _, slot, start) in enumerate(sequences(batch.schedule)):
        count = rows.stop - rows.start
        past = int(batch.seq_lens[index]) - count
        first_logged, logged = spans[slot].tolist()
        accepted = past - first_logged if past and 0 <= past - first_logged <= logged else 0
        drafted = count - 1 if start < 0 else 0
        counts[index] = counts.new_tensor([accepted, drafted])
        spans[slot] = spans.new_tensor([past + count - drafted, drafted])
    return counts


def log_drafts(
    x: Tensor, qkv: Tensor, gates: Tensor, log: Tensor, batch: ForwardBatch, counts: Tensor
) -> None:
    query_width = x.shape[1] + qkv.shape[1] + gates.shape[1] - log.shape[2]
    ends, slots = batch.query_start_loc[1:].tolist(), batch.state_indices.tolist()
    for end, slot, (_, drafted) in zip(ends, slots, counts.tolist(), strict=True):
        if drafted:
            rows = slice(end - drafted, end)
            log[slot, :drafted] = torch.cat([x[rows], qkv[rows, query_width:], gates[rows]], dim=1)
