"""Calls of a recurrent layer's operations in a model that drafts, with random values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inproc_llm.engine.models.layers.gated_delta_net import MAX_LOGGED_DRAFT
from inproc_llm.engine.ops.cuda.recurrent_trials import with_schedule
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.request_table import DECODING
from inproc_llm.engine.ops.types import DeltaParams

_DRAFT, _ACCEPTED, _PAST = 7, 3, 40


def draft_calls(qkv: Tensor, heads: DeltaParams) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Up to 256 of the rows are sequences with drafts, and the rest are a prompt."""
    (rows, channels), count = qkv.shape, heads.value_heads

    def normal(*size: int, dtype: torch.dtype = qkv.dtype) -> Tensor:
        return torch.randn(size, dtype=dtype, device=qkv.device)

    def words(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=qkv.device)

    decoding = rows if rows <= 256 else 64
    sizes = [min(decoding - first, _DRAFT + 1) for first in range(0, decoding, _DRAFT + 1)]
    prompts = [rows - decoding] * (rows > decoding)
    batch = random_batch([(_PAST, size) for size in sizes + prompts], rows, qkv.device)
    batch = with_schedule(batch, [DECODING] * len(sizes) + [_PAST] * len(prompts))
    slots = len(batch.seq_lens)
    counts = [[_ACCEPTED, size - 1] for size in sizes + [1] * len(prompts)]
    width = 2 * channels - heads.key_heads * heads.key_dim + 2 * count
    drafts = normal(slots, MAX_LOGGED_DRAFT, width), words([*counts, [0, 0]])
    state = normal(slots, count, heads.key_dim, heads.value_dim, dtype=torch.float32)
    gates = normal(rows, 2 * count)

    yield "count_drafts", (words([[_PAST - _ACCEPTED, _DRAFT]] * slots), batch)
    yield "causal_conv", (qkv, normal(4, channels), normal(slots, 3, channels), batch, *drafts)
    yield "delta_rule", (qkv, gates, heads, state, batch, *drafts)
    yield "log_drafts", (normal(rows, channels), qkv, gates, drafts[0].clone(), batch, drafts[1])
