"""The operations around the model, on the C kernels: the request table, sampling and logprobs."""

from __future__ import annotations

import torch
from torch import Tensor

from ..reference.ops import Ops
from ..request_table import PAGE_TABLE, SAMPLE_ROW_WORDS
from .checks import checked, indices, optional
from .program import Argument, CpuRuntime


class CpuStepOps(Ops):
    """The half of `CpuOps` that knows nothing of weights."""

    runtime: CpuRuntime

    def scatter(self, updates: Tensor, table: Tensor) -> None:
        self.runtime.call("scatter", None, *vector_fields(updates), *_table(table))

    def fill_rows(self, updates: Tensor, table: Tensor) -> None:
        self.runtime.call("fill_rows", None, *vector_fields(updates), *_table(table))

    def prepare_inputs(
        self,
        prompt_ids: Tensor,
        schedule: Tensor,
        table: Tensor,
        logits_indices: Tensor,
        settings: Tensor,
        vocab_size: int,
    ) -> tuple[Tensor, ...]:
        rows, max_logits = len(prompt_ids), len(logits_indices)
        sizes = (rows, rows, rows, schedule.shape[1] - 1, schedule.shape[1] - 1)
        results = tuple(self.runtime.empty(size, dtype=torch.int32) for size in sizes)
        inputs = (
            indices(prompt_ids, rows),
            *schedule_fields(schedule),
            *request_table_fields(table),
        )
        outputs = (indices(logits_indices, max_logits), _settings(settings, max_logits))
        self.runtime.call(
            "prepare_inputs", rows, *results, *inputs, *outputs, max_logits, vocab_size
        )
        return results

    def verify(
        self,
        sampled: Tensor,
        schedule: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        out: Tensor,
    ) -> None:
        rows = len(sampled)
        tables = (*schedule_fields(schedule), *request_table_fields(table), *_table(token_state))
        self.runtime.call("verify", rows, indices(out, rows), indices(sampled, rows), *tables)

    def append_drafts(
        self,
        tokens: Tensor,
        logprobs: Tensor,
        settings: Tensor,
        table: Tensor,
        draft_tokens: Tensor,
        draft_logprobs: Tensor,
        vocab_size: int,
    ) -> None:
        rows, width = len(tokens), draft_tokens.shape[1]
        inputs = (indices(tokens, rows), checked(logprobs, rows, 1), _settings(settings, rows))
        shape = (len(table) - 1, width)
        outputs = (indices(draft_tokens, *shape), checked(draft_logprobs, *shape))
        self.runtime.call(
            "append_drafts",
            rows,
            *inputs,
            *request_table_fields(table),
            *outputs,
            width,
            vocab_size,
        )

    def edit_logits(
        self,
        logits: Tensor,
        settings: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        masks: Tensor,
        mask_rows: Tensor,
    ) -> Tensor:
        rows, width = logits.shape
        if token_state is not None:
            indices(token_state, len(token_state), width)
        indices(masks, len(masks), -(-width // 32))
        out = self.runtime.empty(rows, width)
        inputs = (checked(logits, rows, width), _settings(settings, rows), width)
        tables = (*request_table_fields(table), *_table(token_state), *_table(masks))
        self.runtime.call("edit_logits", rows, out, *inputs, *tables, indices(mask_rows, rows, 2))
        return out

    def sample(self, logits: Tensor, settings: Tensor, floors: Tensor | None = None) -> Tensor:
        rows, width = logits.shape
        out = self.runtime.empty(rows, dtype=torch.int32)
        inputs = (checked(logits, rows, width), _settings(settings, rows))
        self.runtime.call("sample", rows, out, optional(floors, rows), *inputs, width)
        return out

    def logprobs(
        self,
        logits: Tensor,
        tokens: Tensor,
        settings: Tensor,
        ids: Tensor,
        values: Tensor,
        scores: Tensor | None = None,
        floors: Tensor | None = None,
    ) -> None:
        (rows, width), entries = logits.shape, max(ids.shape[1], 1)
        self.runtime.call(
            "logprobs",
            rows,
            *(indices(ids, rows, entries), checked(values, rows, entries)),
            *(checked(logits, rows, width), optional(scores, rows, width), optional(floors, rows)),
            *(indices(tokens, rows), _settings(settings, rows), width, entries),
        )


def _settings(settings: Tensor, rows: int) -> Tensor:
    return indices(settings, rows, SAMPLE_ROW_WORDS)


def vector_fields(x: Tensor) -> tuple[Argument, ...]:
    return indices(x, max(len(x), 1)), len(x)


def schedule_fields(schedule: Tensor) -> tuple[Argument, ...]:
    return indices(schedule, 4, schedule.shape[1]), schedule.shape[1]


def _table(table: Tensor | None) -> tuple[Argument, ...]:
    """The fields of the C struct `Table`."""
    if table is None:
        return None, 0, 0
    rows, columns = table.shape
    return indices(table, rows, columns), rows, columns


def request_table_fields(table: Tensor) -> tuple[Argument, ...]:
    indices(table, len(table), max(table.shape[1], PAGE_TABLE))
    return _table(table)
