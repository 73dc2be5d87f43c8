# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated delta rule. A program owns a slice of one sequence's state, and walks along its rows.

A step that is large enough leaves its longer sequences to the chunked form.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...types import DeltaParams, ForwardBatch
from .chunked_delta import CHUNK_ROWS, MOST_SHORT_ROWS, can_chunk, chunked_delta_rule
from .common import OPTIONS, load_wide
from .delta_inputs import inverse_length, load_gates
from .sequences import LAYOUT, load_sequence

_STATE_COLUMNS = 16


def delta_rule(
    qkv: Tensor, gates: Tensor, heads: DeltaParams, state: Tensor, batch: ForwardBatch
) -> Tensor:
    rows = len(qkv)
    out = qkv.new_zeros(rows, heads.value_heads * heads.value_dim)
    # Small steps are mostly decodes, for which two more launches would be wasted.
    chunked = rows > CHUNK_ROWS and can_chunk(heads, qkv.dtype)
    block_keys = triton.next_power_of_2(heads.key_dim)
    sequences = min(rows, len(batch.seq_lens))
    _delta_kernel[sequences, heads.value_heads, triton.cdiv(heads.value_dim, _STATE_COLUMNS)](
        *(qkv, gates, heads.A_log, heads.dt_bias, state, out),
        *(batch.query_start_loc, batch.seq_lens, batch.state_indices),
        MOST_SHORT_ROWS if chunked else rows,
        *(heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim),
        *(heads.key_dim**-0.5, block_keys, _STATE_COLUMNS),
        num_warps=triton.cdiv(block_keys, 128),  # Within a warp, the sums need no barrier.
        **OPTIONS,
    )
    if chunked:
        chunked_delta_rule(qkv, gates, heads, state, batch, out)
    return out


@triton.jit(do_not_specialize=["most_rows"], do_not_specialize_on_alignment=LAYOUT)
def _delta_kernel(
    qkv, gates, A_log, dt_bias, state, out, query_start_loc, seq_lens, state_indices, most_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    start, count, slot, past = load_sequence(query_start_loc, seq_lens, state_indices, sequence)
    if (count == 0) | (count > most_rows):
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
        beta, log_decay = load_gates(gates, row, head, rate, bias, HEADS)
        query *= inverse_length(query) * SCALE
        key *= inverse_length(key)
        recurrent_state *= tl.exp(log_decay)
        change = (value - tl.sum(recurrent_state * key[:, None], 0)) * beta
        recurrent_state += key[:, None] * change[None, :]
        result = tl.sum(recurrent_state * query[:, None], 0)
        tl.store(out + row * (HEADS * VALUE_DIM) + value_columns, result, mask=in_value)
    tl.store(stored, recurrent_state, mask=inside)
