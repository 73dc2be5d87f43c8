# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated delta rule for prompts, a chunk of rows at a time on tensor cores.

All chunks first solve, in parallel, for what each row would write if the state were zero at the
chunk's start. Then one program for each head and slice of values carries the state through them.
What passes between the two is laid out by head and row, so its size depends on the rows alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ...types import DeltaParams, ForwardBatch
from .common import MOST_REGISTERS, MULTIPROCESSORS, OPTIONS, dot, is_data_centre_card, load_wide
from .delta_inputs import inverse_length, load_gates
from .sequences import LAYOUT, find_chunk, load_sequence, most_chunks

CHUNK_ROWS = 64
MOST_SHORT_ROWS = 16
"""Sequences of up to this many rows, which are decodes and very short prompts, are not chunked."""
_WIDEST_HEAD = 128
_STATE_COLUMNS = 32
_CHUNK, _SHORT = tl.constexpr(CHUNK_ROWS), tl.constexpr(MOST_SHORT_ROWS)
_LEVELS = tl.constexpr(CHUNK_ROWS.bit_length() - 1)
# With chunks of this length, `find_chunk` finds the n-th sequence that is not short.
_WHOLE_SEQUENCE = tl.constexpr(2**30)
# The tiles that `_solve_kernel` leaves for each row.
_QUERY, _KEY, _CHANGE_KEY, _CHANGE_VALUE, _TILES = (tl.constexpr(n) for n in range(5))


def can_chunk(heads: DeltaParams, dtype: torch.dtype) -> bool:
    """float32 has no tensor cores of its precision, and wider heads do not fit in registers."""
    # On compute capability 10 and 11, Triton is known to compile a loop like the carry's to a race.
    if cuda_capability_geq(10) and not cuda_capability_geq(12):
        return False
    return dtype.itemsize == 2 and max(heads.key_dim, heads.value_dim) <= _WIDEST_HEAD


def chunked_delta_rule(
    qkv: Tensor, gates: Tensor, heads: DeltaParams, state: Tensor, batch: ForwardBatch, out: Tensor
) -> None:
    """Write the rows and the states of the sequences that are not short."""
    rows, num_heads = len(qkv), heads.value_heads
    sequences = min(rows, len(batch.seq_lens))
    block = max(triton.next_power_of_2(max(heads.key_dim, heads.value_dim)), _STATE_COLUMNS)
    scratch = (
        qkv.new_empty(num_heads, rows, _TILES.value, block),
        qkv.new_empty(num_heads, rows, CHUNK_ROWS),
        qkv.new_empty(num_heads, rows, dtype=torch.float32),
    )
    sizes = (rows, sequences, num_heads, heads.key_dim, heads.value_dim, block)
    _solve_kernel[(most_chunks(rows, sequences, MOST_SHORT_ROWS, CHUNK_ROWS) * num_heads,)](
        *(qkv, gates, heads.A_log, heads.dt_bias, *scratch, batch.query_start_loc),
        *(*sizes, heads.key_heads, heads.key_dim**-0.5),
        num_warps=4 if is_data_centre_card() else 8,
        maxnreg=MOST_REGISTERS,
        **OPTIONS,
    )
    slices = triton.cdiv(heads.value_dim, _STATE_COLUMNS)
    # A program for each possible sequence would cost a step of decodes dearly, so a few take turns.
    side_by_side = triton.cdiv(MULTIPROCESSORS, slices * num_heads)
    _carry_kernel[slices, num_heads, side_by_side](
        *(*scratch, state, out, batch.query_start_loc, batch.seq_lens, batch.state_indices),
        *(*sizes, _STATE_COLUMNS),
        num_stages=3 if is_data_centre_card() else 2,  # A chunk takes 60 kB of shared memory.
        maxnreg=MOST_REGISTERS,
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["rows", "sequences"], do_not_specialize_on_alignment=LAYOUT)
def _solve_kernel(
    qkv, gates, A_log, dt_bias, tiles, scores, decays, query_start_loc, rows, sequences,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    """A row's four `tiles` are its query as it sees the state at the chunk's start, its key as the
    chunk's end sees it, and the key and value of its change to the state."""
    number, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    sequence, chunk = find_chunk(query_start_loc, sequences, number, _SHORT, _CHUNK)
    if sequence == sequences:
        return
    first = (tl.load(query_start_loc + sequence) + chunk * _CHUNK).to(tl.int64)
    count = (tl.load(query_start_loc + sequence + 1) - first).to(tl.int32)
    i, dim = tl.arange(0, _CHUNK), tl.arange(0, BLOCK)[None, :]
    rate, bias = tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head)
    beta, logs = load_gates(gates, first + tl.minimum(i, count - 1), head, rate, bias, HEADS)
    beta, logs = tl.where(i < count, beta, 0.0), tl.where(i < count, logs, 0.0)
    fade = tl.cumsum(logs, 0)
    # A sum of its own would round otherwise, which under strong decay scales the last key.
    whole = tl.sum(tl.where(i == tl.minimum(count, _CHUNK) - 1, fade, 0.0), 0)
    between = tl.exp(tl.minimum(fade[:, None] - fade[None, :], 0.0))
    between = tl.where(i[:, None] >= i[None, :], between, 0.0)

    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_DIM
    live, place = i[:, None] < count, head.to(tl.int64) * rows + first
    own = qkv + first * WIDTH + i[:, None] * WIDTH + dim
    tiles = tiles + place * (_TILES * BLOCK) + i[:, None] * (_TILES * BLOCK) + dim
    scores = scores + place * _CHUNK + i[:, None] * _CHUNK + i[None, :]
    key_column = head // (HEADS // KEY_HEADS) * KEY_DIM
    tl.store(decays + place, tl.exp(whole))

    # Scaling the products, and not the queries and keys, saves registers and a rounding.
    key = tl.load(own + KEY_WIDTH + key_column, mask=live & (dim < KEY_DIM), other=0.0)
    key_scale = inverse_length(key.to(tl.float32))
    tl.store(tiles + _KEY * BLOCK, key * (key_scale * tl.exp(whole - fade)[:, None]), mask=live)
    between *= tl.trans(key_scale)
    query = tl.load(own + key_column, mask=live & (dim < KEY_DIM), other=0.0)
    query_scale = inverse_length(query.to(tl.float32)) * SCALE
    tl.store(tiles + _QUERY * BLOCK, query * (query_scale * tl.exp(fade)[:, None]), mask=live)
    tl.store(scores, dot(query, tl.trans(key), None) * between * query_scale, mask=live)

    lower = dot(key, tl.trans(key), None) * between * (key_scale * beta[:, None])
    inverse = _invert(lower) * beta[None, :]
    faded = (inverse * tl.trans(key_scale * tl.exp(fade)[:, None])).to(key.dtype)
    inverse = inverse.to(key.dtype)
    tl.store(tiles + _CHANGE_KEY * BLOCK, dot(faded, key, None), mask=live)
    value_column = 2 * KEY_WIDTH + head * VALUE_DIM
    value = tl.load(own + value_column, mask=live & (dim < VALUE_DIM), other=0.0)
    tl.store(tiles + _CHANGE_VALUE * BLOCK, dot(inverse, value, None), mask=live)


@triton.jit
def _invert(lower):
    """The inverse of the identity plus what `lower` has below its diagonal.

    It doubles the blocks along the diagonal, because powers of `lower` would overflow. The products
    are in TF32, which is about as exact as the 16-bit type that the result is narrowed to.
    """
    i = tl.arange(0, _CHUNK)
    row, column = i[:, None], i[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -lower, 0.0))
    for bit in range(1, _LEVELS):
        block = tl.where((row >> bit) ^ 1 == column >> bit, lower, 0.0)
        left = tl.dot(inverse, block, input_precision="tf32")
        inverse -= tl.dot(left, inverse, input_precision="tf32")
    return inverse


@triton.jit(do_not_specialize=["rows", "sequences"], do_not_specialize_on_alignment=LAYOUT)
def _carry_kernel(
    tiles, scores, decays, state, out, query_start_loc, seq_lens, state_indices, rows, sequences,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    head, number = tl.program_id(1), tl.program_id(2)
    i, dim = tl.arange(0, _CHUNK)[:, None], tl.arange(0, BLOCK)
    column = (tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES))[None, :]
    inside = (dim[:, None] < KEY_DIM) & (column < VALUE_DIM)
    narrow: tl.constexpr = out.dtype.element_ty
    sequence, _ = find_chunk(query_start_loc, sequences, number, _SHORT, _WHOLE_SEQUENCE)
    while sequence < sequences:
        start, count, slot, past = load_sequence(query_start_loc, seq_lens, state_indices, sequence)
        stored = state + ((slot * HEADS + head) * KEY_DIM + dim[:, None]) * VALUE_DIM + column
        recurrent_state = tl.where(past > 0, load_wide(stored, inside), 0.0)
        for first in range(0, count, _CHUNK):
            place, live = head.to(tl.int64) * rows + start + first, first + i < count
            own = tiles + place * (_TILES * BLOCK) + i * (_TILES * BLOCK)
            before = recurrent_state.to(narrow)
            change_keys = tl.load(own + _CHANGE_KEY * BLOCK + dim[None, :], mask=live, other=0.0)
            change = load_wide(own + _CHANGE_VALUE * BLOCK + column, live) - dot(
                change_keys, before, None
            )
            change = change.to(narrow)
            queries = tl.load(own + _QUERY * BLOCK + dim[None, :], mask=live, other=0.0)
            result = dot(queries, before, None)
            own_scores = scores + place * _CHUNK + i * _CHUNK + tl.arange(0, _CHUNK)[None, :]
            result = dot(tl.load(own_scores, mask=live, other=0.0), change, result)
            keys = tl.load(own + _KEY * BLOCK + dim[None, :], mask=live, other=0.0)
            recurrent_state = dot(tl.trans(keys), change, recurrent_state * tl.load(decays + place))
            places = out + ((start + first + i) * HEADS + head) * VALUE_DIM + column
            tl.store(places, result, mask=live & (column < VALUE_DIM))
        tl.store(stored, recurrent_state, mask=inside)
        number += tl.num_programs(2)
        sequence, _ = find_chunk(query_start_loc, sequences, number, _SHORT, _WHOLE_SEQUENCE)
