"""Small random inputs on which a kernel must agree with its reference operation.

Each trial is made from the arguments of a real call, so it tries the very code that will run, in
each of its tilings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from ..reference.ops import Ops
from ..types import (
    AttentionParams,
    ForwardBatch,
    LinearWeight,
)
from .cache_trials import CacheTrials
from .head_trials import HeadTrials
from .image_trials import ImageTrials, with_runs
from .kernels.paged_attention import MOST_DECODE_ROWS, split_count
from .kernels.skinny_matmul import MOST_GATED_ROWS, MOST_ROWS
from .lora_trials import LoraTrials
from .packed_trials import PackedTrials
from .recurrent_trials import RecurrentTrials
from .step_trials import Trials, random_batch

# Of the largest expected value. float32's allows for a user who has turned TF32 on.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_RUN = 70  # A two-way run that is longer than a tall tile of rows or of keys.


class PlainOps(Ops):
    """The reference of each kernel, under the kernel's name."""

    def read_rows(self, out: Tensor, table: LinearWeight, token_ids: Tensor) -> None:
        """`embed`, into a tensor that tells a kernel the dtype, which a quantised table lacks."""
        out.copy_(self.embed(table, token_ids))


def trials(name: str, arguments: Sequence[Any]) -> Trials:
    maker = _Maker()
    return getattr(maker, name, maker.rowwise)(*arguments)


def disagreement(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    tolerance: float | None = None,
) -> str | None:
    """How the results differ, or what the two leave in their arguments. None if they do not."""
    tolerance = tolerance or _TOLERANCES.get(getattr(arguments[0], "dtype", torch.int32), 0)
    outcomes = _outcome(kernel, arguments), _outcome(reference, arguments)
    for found, expected in zip(*outcomes, strict=True):
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return f"it gives {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
        if expected.is_floating_point():
            allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
            wrong = ~found.float().isclose(expected.float(), rtol=0, atol=allowed, equal_nan=True)
        else:
            wrong = found != expected
        if count := int(wrong.sum()):
            return f"{count:,} of its {wrong.numel():,} values differ from plain torch's"
    return None


def _outcome(operation: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    own = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
    result = operation(*own)
    results = result if isinstance(result, tuple) else (result,)
    return [x for x in (*results, *own) if isinstance(x, Tensor)]


class _Maker(CacheTrials, PackedTrials, RecurrentTrials, HeadTrials, LoraTrials, ImageTrials):
    """A method for each operation that has more to it than rows of numbers."""

    def rowwise(self, *arguments: Any) -> Trials:
        yield tuple(self.like(argument, 3) for argument in arguments)

    def linear(self, x: Tensor, matrix: LinearWeight) -> Trials:
        if matrix.format is None:
            yield self.like(x, 3), matrix
        else:
            yield from super().linear(x, matrix)

    def gated_linear(self, x: Tensor, matrix: LinearWeight) -> Trials:
        yield from self.linear(x, matrix)
        for rows in (MOST_ROWS, 2 * MOST_ROWS, MOST_GATED_ROWS) if matrix.format is None else ():
            yield self.like(x, rows + 1), matrix

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Any,
        norms: Any,
        heads: AttentionParams,
        cache: Tensor,
        slot_mapping: Tensor,
    ) -> Trials:
        slot_mapping = random_batch([(14, 3), (0, 1)], 5, qkv.device).slot_mapping
        yield (
            self.like(qkv, 5),
            self.like(angles, 5),
            norms,
            heads,
            self.like(cache, 4),
            slot_mapping,
        )

    def attention(
        self, queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
    ) -> Trials:
        unsplit = next(n for n in itertools.count(4) if split_count(n, heads.kv_heads) == 1)
        is_two_way = batch.ahead is not None
        for rows in (1, 4, unsplit, MOST_DECODE_ROWS + 1):
            spans = [(150, 1), (0, min(rows - 3, 40)), (63, 2)] if rows > 1 else [(150, 1)]
            if is_two_way and rows > 1:  # Runs matter most to a prompt's first rows.
                spans = [(150, 1), (0, min(rows - 1, 100))]
            batch = random_batch(spans, rows, queries.device)
            if is_two_way:
                batch = with_runs(batch, spans, _RUN)
            pages = self.like(cache, len(batch.kv_indices) + 1)
            pages[0] = math.nan
            if heads.window:  # The first sequence has given back the pages before its window.
                batch.kv_indices[: max(151 - heads.window, 0) // PAGE_SIZE] = 0
            yield self.like(queries, rows), heads, pages, batch
