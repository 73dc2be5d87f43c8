"""The operations of Gated DeltaNet layers and their drafts, on the C kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ..reference.ops import Ops
from ..types import DeltaParams, ForwardBatch
from .checks import checked, indices
from .program import Argument, CpuRuntime
from .step_ops import schedule_fields


class CpuRecurrentOps(Ops):
    """The part of `CpuOps` that works on slots."""

    runtime: CpuRuntime

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        rows, (taps, width), slots = len(x), weight.shape, len(state)
        out = self.runtime.empty(rows, width)
        inputs = (checked(x, rows, width), checked(weight, taps, width))
        own = checked(state, slots, taps - 1, width)
        sequences = _sequences(batch, slots, log, counts, width)
        self.runtime.call("causal_conv", rows, out, *inputs, own, *sequences, taps, width)
        return out

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaParams,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        rows, count, key_width = len(qkv), heads.value_heads, heads.key_heads * heads.key_dim
        if count % heads.key_heads:
            raise ValueError(f"{heads.key_heads} key heads cannot serve {count} value heads.")
        out = self.runtime.empty(rows, count * heads.value_dim)
        self.runtime.call(
            "delta_rule",
            rows,
            out,
            checked(qkv, rows, 2 * key_width + out.shape[1]),
            checked(gates, rows, 2 * count),
            checked(heads.A_log, count),
            checked(heads.dt_bias, count),
            checked(state, len(state), count, heads.key_dim, heads.value_dim),
            *_sequences(batch, len(state), log, counts, key_width + out.shape[1] + 2 * count),
            *(heads.key_heads, count, heads.key_dim, heads.value_dim),
        )
        return out

    def count_drafts(self, spans: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.schedule is not None
        sequences = batch.schedule.shape[1] - 1
        counts = self.runtime.empty(sequences, 2, dtype=torch.int32)
        inputs = (indices(spans, len(spans), 2), indices(batch.seq_lens, sequences), len(spans))
        self.runtime.call("count_drafts", None, counts, *inputs, *schedule_fields(batch.schedule))
        return counts

    def log_drafts(
        self,
        x: Tensor,
        qkv: Tensor,
        gates: Tensor,
        log: Tensor,
        batch: ForwardBatch,
        counts: Tensor,
    ) -> None:
        (rows, channels), gate_width = x.shape, gates.shape[1]
        if log.shape[-1] > 2 * channels + gate_width:
            raise ValueError(f"A log of width {log.shape[-1]} is wider than the rows for it.")
        inputs = (checked(x, rows, channels), checked(qkv, rows, channels))
        self.runtime.call(
            "log_drafts",
            rows,
            *(*inputs, checked(gates, rows, gate_width)),
            *_sequences(batch, len(log), log, counts, channels + gate_width),
            *(channels, gate_width),
        )


def _sequences(
    batch: ForwardBatch, slots: int, log: Tensor | None, counts: Tensor | None, least_width: int
) -> tuple[Argument, ...]:
    """The fields of the C struct `Sequences`."""
    count = len(batch.seq_lens)
    by_sequence = (indices(batch.seq_lens, count), indices(batch.state_indices, count))
    layout = (indices(batch.query_start_loc, count + 1), *by_sequence, count, slots)
    if log is None or counts is None:
        return *layout, None, None, 0, 0
    shape = (log.shape[1], max(log.shape[-1], least_width))
    return *layout, indices(counts, count, 2), checked(log, slots, *shape), *shape
