"""The operations of trained drafting heads, on the C kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference.ops import Ops
from ..request_table import SAMPLE_ROW_WORDS
from .checks import checked, indices, optional
from .program import CpuRuntime
from .step_ops import request_table_fields, schedule_fields, vector_fields


class CpuHeadOps(Ops):
    runtime: CpuRuntime

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        rows, width, first = len(parts[0]), sum(part.shape[1] for part in parts), 0
        out = self.runtime.empty(rows, width)
        for part in parts:
            own = part.shape[1]
            self.runtime.call(
                "copy_columns", rows, out, checked(part, rows, own), width, first, own
            )
            first += own
        return out

    def spread_logits(self, logits: Tensor, bias: Tensor | None, columns: Tensor | None) -> Tensor:
        rows, width = logits.shape
        vocab_size = width if columns is None else len(columns)
        out = self.runtime.empty(rows, vocab_size)
        inputs = (checked(logits, rows, width), optional(bias, rows, width))
        mapping = optional(columns, vocab_size, dtype=torch.int32)
        self.runtime.call("spread_logits", rows, out, *inputs, mapping, width, vocab_size)
        return out

    def prepare_context(
        self, prompt_ids: Tensor, verified: Tensor, schedule: Tensor, table: Tensor, ends: Tensor
    ) -> tuple[Tensor, ...]:
        rows = len(prompt_ids)
        results = self._vectors(rows, rows, rows)
        inputs = (indices(prompt_ids, rows), *vector_fields(verified), *schedule_fields(schedule))
        tables = (*request_table_fields(table), indices(ends, len(table)))
        self.runtime.call("prepare_context", rows, *results, *inputs, *tables)
        return results

    def prepare_pass(
        self,
        like: Tensor,
        slots: Tensor,
        table: Tensor,
        ends: Tensor,
        block_size: int,
        mask_token: int,
        lag: int,
    ) -> tuple[Tensor, ...]:
        rows, seqs = len(like), len(slots)
        results = self._vectors(rows, rows, rows, rows, seqs + 1, seqs, seqs)
        inputs = (*vector_fields(slots), *request_table_fields(table), indices(ends, len(table)))
        self.runtime.call("prepare_pass", rows, *results, *inputs, block_size, mask_token, lag)
        return results

    def prepare_picks(
        self, like: Tensor, slots: Tensor, table: Tensor, places: int, block_size: int
    ) -> tuple[Tensor, ...]:
        rows = len(like)
        settings = self.runtime.empty(rows, SAMPLE_ROW_WORDS, dtype=torch.int32)
        results = (settings, *self._vectors(rows, rows, rows))
        inputs = (*vector_fields(slots), *request_table_fields(table))
        self.runtime.call("prepare_picks", rows, *results, *inputs, places, block_size)
        return results

    def _vectors(self, *sizes: int) -> tuple[Tensor, ...]:
        return tuple(self.runtime.empty(size, dtype=torch.int32) for size in sizes)
