# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The causal convolution of Gated DeltaNet, in parallel along a prompt.

Each sequence has a program for its first chunk of rows, which alone uses the state and the log.
The programs after those take the later chunks of prompts, and need only the step's inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import ForwardBatch
from .common import MOST_REGISTERS, OPTIONS, load_wide, silu
from .sequences import LAYOUT, find_chunk, load_sequence, log_shape, most_chunks

CHUNK_ROWS = 64
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 128


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    batch: ForwardBatch,
    log: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    (rows, width), taps = x.shape, len(weight)
    out = torch.zeros_like(x)
    sequences, chunk = min(rows, len(batch.seq_lens)), max(CHUNK_ROWS, taps)
    programs = sequences + most_chunks(rows, sequences, chunk, chunk)
    _conv_kernel[programs, triton.cdiv(width, _BLOCK_COLUMNS)](
        *(x, weight, state, out, log, counts),
        *(batch.query_start_loc, batch.seq_lens, batch.state_indices, sequences),
        *(width, taps, chunk, *log_shape(log)),
        *(triton.next_power_of_2(taps), _BLOCK_ROWS, _BLOCK_COLUMNS),
        maxnreg=MOST_REGISTERS if x.itemsize > 2 else None,
        **OPTIONS,
    )
    return out


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=LAYOUT)
def _conv_kernel(
    x, weight, state, out, log, counts, query_start_loc, seq_lens, state_indices, sequences,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, CHUNK: tl.constexpr,
    LOG_ROWS: tl.constexpr, LOG_WIDTH: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, chunk = tl.program_id(0), 0
    if sequence >= sequences:
        sequence, chunk = find_chunk(query_start_loc, sequences, sequence - sequences, CHUNK, CHUNK)
        if (sequence == sequences) | (chunk == 0):
            return
    start, count, slot, past = load_sequence(query_start_loc, seq_lens, state_indices, sequence)
    if count == 0:
        return
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    real = column < WIDTH
    inputs = x + start * WIDTH + column
    past_end = state + (slot + 1) * (TAPS - 1) * WIDTH + column
    accepted, drafted, logged = 0, 0, past_end  # Without a log, `logged` is not read.
    if log is not None:
        accepted, drafted = tl.load(counts + 2 * sequence), tl.load(counts + 2 * sequence + 1)
        logged = log + slot * (LOG_ROWS * LOG_WIDTH) + column
    end = tl.minimum(chunk * CHUNK + CHUNK, count)
    for first in range(chunk * CHUNK, end, BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None].to(tl.int64)
        live = (row < end) & real
        total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            place = row + (tap + 1 - TAPS)
            values = _input(inputs, past_end, logged, place, live, past, accepted, WIDTH, LOG_WIDTH)
            total += values * load_wide(weight + tap * WIDTH + column, real)
        tl.store(out + (start + row) * WIDTH + column, silu(total), mask=live)
    if chunk > 0:
        return
    back = (tl.arange(0, BLOCK_TAPS) + 1 - TAPS)[:, None].to(tl.int64)
    kept = (back < 0) & real
    certain = count - drafted + back
    latest = _input(inputs, past_end, logged, certain, kept, past, accepted, WIDTH, LOG_WIDTH)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    tl.store(past_end + back * WIDTH, latest, mask=kept)


@triton.jit
def _input(
    inputs, past_end, logged, row, mask, past, accepted,
    WIDTH: tl.constexpr, LOG_WIDTH: tl.constexpr,
):  # fmt: skip
    """The sequence's inputs at `row`. Before row 0 lie the log's accepted rows, and the state."""
    in_log = row + accepted
    earlier = tl.where(past > 0, load_wide(past_end + in_log * WIDTH, mask & (in_log < 0)), 0.0)
    if LOG_WIDTH:
        earlier += load_wide(logged + in_log * LOG_WIDTH, mask & (in_log >= 0) & (row < 0))
    return earlier + load_wide(inputs + row * WIDTH, mask & (row >= 0))
