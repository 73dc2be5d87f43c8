# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated delta rule. A program owns a slice of one sequence's state, and walks along its rows.

A step that is large enough leaves its longer sequences to the chunked form, once their accepted
drafts have been replayed here.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...types import DeltaParams, ForwardBatch
from .chunked_delta import CHUNK_ROWS, MOST_SHORT_ROWS, can_chunk, chunked_delta_rule
from .common import OPTIONS, load_wide
from .delta_inputs import inverse_length, load_gates
from .sequences import LAYOUT, load_sequence, log_shape

_STATE_COLUMNS = 16


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    heads: DeltaParams,
    state: Tensor,
    batch: ForwardBatch,
    log: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    rows = len(qkv)
    out = qkv.new_zeros(rows, heads.value_heads * heads.value_dim)
    # Small steps are mostly decodes, for which two more launches would be wasted.
    chunked = rows > CHUNK_ROWS and can_chunk(heads, qkv.dtype)
    block_keys = triton.next_power_of_2(heads.key_dim)
    sequences = min(rows, len(batch.seq_lens))
    _delta_kernel[sequences, heads.value_heads, triton.cdiv(heads.value_dim, _STATE_COLUMNS)](
        *(qkv, gates, heads.A_log, heads.dt_bias, state, out, log, counts),
        *(batch.query_start_loc, batch.seq_lens, batch.state_indices),
        MOST_SHORT_ROWS if chunked else rows,
        *(heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim, *log_shape(log)),
        *(heads.key_dim**-0.5, block_keys, _STATE_COLUMNS),
        num_warps=triton.cdiv(block_keys, 128),  # Within a warp, the sums need no barrier.
        **OPTIONS,
    )
    if chunked:
        chunked_delta_rule(qkv, gates, heads, state, batch, out)
    return out


@triton.jit(do_not_specialize=["most_rows"], do_not_specialize_on_alignment=LAYOUT)
def _delta_kernel(
    qkv, gates, A_log, dt_bias, state, out, log, counts,
    query_start_loc, seq_lens, state_indices, most_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    LOG_ROWS: tl.constexpr, LOG_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    start, count, slot, past = load_sequence(query_start_loc, seq_lens, state_indices, sequence)
    count = tl.where(count > most_rows, 0, count)
    accepted, drafted = 0, 0
    if log is not None:
        accepted, drafted = tl.load(counts + 2 * sequence), tl.load(counts + 2 * sequence + 1)
    if count + accepted == 0:
        return
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_WIDTH: tl.constexpr = HEADS * VALUE_DIM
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
    if log is not None:
        for place in range(accepted):
            logged_gates = log + (slot * LOG_ROWS + place + 1) * LOG_WIDTH - 2 * HEADS
            logged_key = load_wide(logged_gates - (KEY_WIDTH + VALUE_WIDTH) + key_columns, in_key)
            logged_value = load_wide(logged_gates - VALUE_WIDTH + value_columns, in_value)
            strength, fade = load_gates(logged_gates, 0, head, rate, bias, HEADS)
            recurrent_state = _update(recurrent_state, logged_key, logged_value, strength, fade)
    for offset in range(count):
        row = start + offset
        own = qkv + row * (2 * KEY_WIDTH + VALUE_WIDTH)
        query = load_wide(own + key_columns, in_key)
        key = load_wide(own + KEY_WIDTH + key_columns, in_key)
        value = load_wide(own + 2 * KEY_WIDTH + value_columns, in_value)
        beta, log_decay = load_gates(gates, row, head, rate, bias, HEADS)
        if log is not None:  # noqa: SIM102  The outer test is made while compiling.
            if offset == count - drafted:  # The draft goes on in registers only.
                tl.store(stored, recurrent_state, mask=inside)
        query *= inverse_length(query) * SCALE
        recurrent_state = _update(recurrent_state, key, value, beta, log_decay)
        result = tl.sum(recurrent_state * query[:, None], 0)
        tl.store(out + row * VALUE_WIDTH + value_columns, result, mask=in_value)
    if drafted == 0:
        tl.store(stored, recurrent_state, mask=inside)


@triton.jit
def _update(recurrent_state, key, value, beta, log_decay):
    key *= inverse_length(key)
    recurrent_state *= tl.exp(log_decay)
    change = (value - tl.sum(recurrent_state * key[:, None], 0)) * beta
    return recurrent_state + key[:, None] * change[None, :]
