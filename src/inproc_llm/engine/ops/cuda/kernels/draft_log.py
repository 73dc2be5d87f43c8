# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Keeping the draft rows of recurrent layers.

Many programs of the delta rule read each logged key, so the log is written by a later kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from ... import request_table
from ...types import ForwardBatch
from .common import OPTIONS
from .sequences import LAYOUT

_BLOCK_SEQUENCES = tl.constexpr(256)
_BLOCK_COLUMNS = tl.constexpr(1024)


def count_drafts(spans: Tensor, batch: ForwardBatch) -> Tensor:
    assert batch.schedule is not None
    sequences = len(batch.seq_lens)
    counts = spans.new_empty(sequences, 2)
    _count_kernel[(triton.cdiv(sequences, _BLOCK_SEQUENCES.value),)](
        *(spans, counts, batch.query_start_loc, batch.seq_lens, batch.state_indices),
        *(batch.schedule[request_table.STARTS], sequences),
        **OPTIONS,
    )
    return counts


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=[*LAYOUT, "starts"])
def _count_kernel(spans, counts, query_start_loc, seq_lens, state_indices, starts, sequences):
    sequence = tl.program_id(0) * _BLOCK_SEQUENCES + tl.arange(0, _BLOCK_SEQUENCES)
    real = sequence < sequences
    count = tl.load(query_start_loc + sequence + 1, mask=real, other=0)
    count -= tl.load(query_start_loc + sequence, mask=real, other=0)
    live = count > 0
    length = tl.load(seq_lens + sequence, mask=live, other=0)
    span = spans + 2 * tl.load(state_indices + sequence, mask=live, other=0)
    accepted = length - count - tl.load(span, mask=live, other=0)
    is_logged = (accepted >= 0) & (accepted <= tl.load(span + 1, mask=live, other=0))
    drafted = tl.where(tl.load(starts + sequence, mask=live, other=0) < 0, count - 1, 0)
    tl.store(counts + 2 * sequence, tl.where(is_logged & (length > count), accepted, 0), mask=real)
    tl.store(counts + 2 * sequence + 1, drafted, mask=real)
    tl.debug_barrier()  # Other threads may still be reading the old spans.
    tl.store(span, length - drafted, mask=live)
    tl.store(span + 1, drafted, mask=live)


def log_drafts(
    x: Tensor, qkv: Tensor, gates: Tensor, log: Tensor, batch: ForwardBatch, counts: Tensor
) -> None:
    (rows, channels), (log_rows, log_width) = x.shape, log.shape[1:]
    widths = (channels, log_width - channels - gates.shape[1], gates.shape[1])
    blocks = sum(triton.cdiv(width, _BLOCK_COLUMNS.value) for width in widths)
    _log_kernel[min(rows, len(batch.seq_lens)), blocks](
        *(x, qkv, gates, log, counts, batch.query_start_loc, batch.state_indices),
        *(*widths, log_rows, triton.next_power_of_2(log_rows)),
        num_warps=8,
        **OPTIONS,
    )


@triton.jit(do_not_specialize_on_alignment=LAYOUT)
def _log_kernel(
    x, qkv, gates, log, counts, query_start_loc, state_indices,
    CHANNELS: tl.constexpr, KV_WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr,
    LOG_ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """A program copies a block of columns of one of the three inputs."""
    sequence, block = tl.program_id(0), tl.program_id(1)
    drafted = tl.load(counts + 2 * sequence + 1)
    if drafted == 0:
        return
    first = (tl.load(query_start_loc + sequence + 1) - drafted).to(tl.int64)
    WIDTH: tl.constexpr = CHANNELS + KV_WIDTH + GATE_WIDTH
    X_END: tl.constexpr = (CHANNELS + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
    KV_END: tl.constexpr = X_END + (KV_WIDTH + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
    own = log + tl.load(state_indices + sequence).to(tl.int64) * (LOG_ROWS * WIDTH)
    rows = tl.minimum(drafted, LOG_ROWS)
    if block < X_END:
        _copy(x + first * CHANNELS, own, rows, block, CHANNELS, CHANNELS, WIDTH, BLOCK_ROWS)
    elif block < KV_END:
        keys = qkv + first * CHANNELS + (CHANNELS - KV_WIDTH)
        _copy(keys, own + CHANNELS, rows, block - X_END, KV_WIDTH, CHANNELS, WIDTH, BLOCK_ROWS)
    else:
        _copy(
            gates + first * GATE_WIDTH, own + (CHANNELS + KV_WIDTH), rows, block - KV_END,
            GATE_WIDTH, GATE_WIDTH, WIDTH, BLOCK_ROWS,
        )  # fmt: skip


@triton.jit
def _copy(
    source, target, rows, block, COLUMNS: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr, TARGET_STRIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    column = (block * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS))[None, :]
    inside = (row < rows) & (column < COLUMNS)
    values = tl.load(source + row * SOURCE_STRIDE + column, mask=inside)
    tl.store(target + row * TARGET_STRIDE + column, values, mask=inside)
