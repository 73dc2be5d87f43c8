"""Moving and addressing the cache's entries in plain torch: what the kernels follow."""

from __future__ import annotations

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from ..types import ForwardBatch
from .step import entries


def copy_entries(moves: Tensor, source: Tensor, target: Tensor) -> None:
    for old, new in entries(moves, 2).tolist():
        target[new].copy_(source[old])


def map_slots(batch: ForwardBatch, offset: int) -> Tensor:
    slot_mapping = torch.zeros_like(batch.positions)
    counts = batch.query_start_loc.diff()
    tables = batch.kv_indptr.repeat_interleave(counts) + offset
    positions = batch.positions[: len(tables)]
    pages = batch.kv_indices[tables + positions // PAGE_SIZE]
    slot_mapping[: len(tables)] = pages * PAGE_SIZE + positions % PAGE_SIZE
    return slot_mapping
