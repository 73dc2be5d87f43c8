# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Gated DeltaNet. A program owns a slice of one sequence's state, and walks along its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import DeltaParams, ForwardBatch
from .common import OPTIONS, load_wide, silu

_CONV_ROWS, _CONV_COLUMNS = 16, 128
_STATE_COLUMNS = 16
_LENGTH_EPS = 1e-6


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
    (rows, width), taps = x.shape, len(weight)
    out = torch.zeros_like(x)
    _conv_kernel[min(rows, len(batch.seq_lens)), triton.cdiv(width, _CONV_COLUMNS)](
        *(x, weight, state, out, batch.query_start_loc, batch.seq_lens, batch.state_indices),
        *(width, taps, triton.next_power_of_2(taps), _CONV_ROWS, _CONV_COLUMNS),
        **OPTIONS,
    )
    return out


@triton.jit
def _sequence(query_start_loc, seq_lens, state_indices):
    """This program's first row, number of rows, slot, and number of earlier tokens."""
    sequence = tl.program_id(0)
    start = tl.load(query_start_loc + sequence)
    count = tl.load(query_start_loc + sequence + 1) - start
    slot = tl.load(state_indices + sequence).to(tl.int64)
    return start.to(tl.int64), count, slot, tl.load(seq_lens + sequence) - count


@triton.jit
def _conv_kernel(
    x, weight, state, out, query_start_loc, seq_lens, state_indices,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    start, count, slot, past = _sequence(query_start_loc, seq_lens, state_indices)
    if count == 0:
        return
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    real = column < WIDTH
    inputs = x + start * WIDTH + column
    past_end = state + (slot + 1) * (TAPS - 1) * WIDTH + column
    for first in range(0, count, BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None].to(tl.int64)
        live = (row < count) & real
        total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            values = _input(inputs, past_end, row + (tap + 1 - TAPS), live, past, WIDTH)
            total += values * load_wide(weight + tap * WIDTH + column, real)
        tl.store(out + (start + row) * WIDTH + column, silu(total), mask=live)
    back = (tl.arange(0, BLOCK_TAPS) + 1 - TAPS)[:, None].to(tl.int64)
    kept = (back < 0) & real
    latest = _input(inputs, past_end, count + back, kept, past, WIDTH)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    tl.store(past_end + back * WIDTH, latest, mask=kept)


@triton.jit
def _input(inputs, past_end, row, mask, past, WIDTH: tl.constexpr):
    """The sequence's inputs at `row`, which is negative for those of earlier steps."""
    earlier = load_wide(past_end + row * WIDTH, mask & (row < 0))
    return tl.where(past > 0, earlier, 0.0) + load_wide(inputs + row * WIDTH, mask & (row >= 0))


def delta_rule(
    qkv: Tensor, gates: Tensor, heads: DeltaParams, state: Tensor, batch: ForwardBatch
) -> Tensor:
    rows = len(qkv)
    out = qkv.new_zeros(rows, heads.value_heads * heads.value_dim)
    block_keys = triton.next_power_of_2(heads.key_dim)
    sequences = min(rows, len(batch.seq_lens))
    _delta_kernel[sequences, heads.value_heads, triton.cdiv(heads.value_dim, _STATE_COLUMNS)](
        *(qkv, gates, heads.A_log, heads.dt_bias, state, out),
        *(batch.query_start_loc, batch.seq_lens, batch.state_indices),
        *(heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim),
        *(heads.key_dim**-0.5, _LENGTH_EPS, block_keys, _STATE_COLUMNS),
        num_warps=triton.cdiv(block_keys, 128),  # Within a warp, the sums need no barrier.
        **OPTIONS,
    )
    return out


@triton.jit
def _delta_kernel(
    qkv, gates, A_log, dt_bias, state, out, query_start_loc, seq_lens, state_indices,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr, EPS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    start, count, slot, past = _sequence(query_start_loc, seq_lens, state_indices)
    if count == 0:
        return
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    head = tl.program_id(1)
    key_dim = tl.arange(0, BLOCK_KEYS)
    value_dim = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    in_key, in_value = key_dim < KEY_DIM, value_dim < VALUE_DIM
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dim
    value_columns = head * VALUE_DIM + value_dim
    stored = state + ((slot * HEADS + head) * KEY_DIM + key_dim[:, None]) * VALUE_DIM + value_dim
    inside = in_key[:, None] & in_value
    recurrent_state = tl.where(past > 0, load_wide(stored, inside), 0.0)
    rate, bias = tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head)
    for offset in range(count):
        row = start + offset
        own = qkv + row * (2 * KEY_WIDTH + HEADS * VALUE_DIM)
        query = load_wide(own + key_columns, in_key)
        key = load_wide(own + KEY_WIDTH + key_columns, in_key)
        value = load_wide(own + 2 * KEY_WIDTH + value_columns, in_value)
        beta = tl.sigmoid(tl.load(gates + row * 2 * HEADS + head).to(tl.float32))
        step = tl.load(gates + (row * 2 + 1) * HEADS + head).to(tl.float32) + bias
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        query *= tl.rsqrt(tl.sum(query * query, 0) + EPS) * SCALE
        key *= tl.rsqrt(tl.sum(key * key, 0) + EPS)
        recurrent_state *= tl.exp(-rate * softplus)
        change = (value - tl.sum(recurrent_state * key[:, None], 0)) * beta
        recurrent_state += key[:, None] * change[None, :]
        result = tl.sum(recurrent_state * query[:, None], 0)
        tl.store(out + row * (HEADS * VALUE_DIM) + value_columns, result, mask=in_value)
    tl.store(stored, recurrent_state, mask=inside)
