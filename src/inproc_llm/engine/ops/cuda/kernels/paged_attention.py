# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Paged attention, for any mix of prompt, decode and draft rows.

A program takes one KV head and a tile of one sequence's rows, with all the query heads that share
that KV head, and walks along the keys with an online softmax. When a step has too few tiles to fill
the card, each tile's keys are split between programs (split-KV), and a second kernel merges them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import AttentionParams, ForwardBatch
from .chain import chaining, wait_for_inputs
from .common import (
    INFINITY,
    MOST_REGISTERS,
    MULTIPROCESSORS,
    OPTIONS,
    PAGE,
    dot,
    is_data_centre_card,
    load_wide,
)

MOST_DECODE_ROWS = 512
"""A step of more rows is taken to be mostly prompts, and gets tall tiles."""
_PROGRAMS_WANTED = 256  # With this many, splitting no longer paid on an H100.
_MOST_SPLITS = 32
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_LOG2_E = tl.constexpr(math.log2(math.e))


def split_count(rows: int, kv_heads: int) -> int:
    """One row does best with a program for each multiprocessor."""
    most = min(MULTIPROCESSORS // kv_heads, _MOST_SPLITS)
    return max(min(_PROGRAMS_WANTED // (rows * kv_heads), most), 1)


def _tiling(rows: int, splits: int, heads: AttentionParams, is_16_bit: bool) -> dict[str, int]:
    """Those for heads of 128 were measured. Wider heads get tiles of keys with as many bytes."""
    group = triton.next_power_of_2(heads.query_heads // heads.kv_heads)
    block_dim = max(triton.next_power_of_2(heads.head_dim), 16)
    tall = rows > MOST_DECODE_ROWS and is_16_bit and block_dim <= 256
    block_rows = max(64 if tall else 16, group)
    block_keys = 64 if tall or splits > 1 else 128
    block_keys = max(block_keys * 128 // max(block_dim, 128), 16) if is_16_bit else 16
    is_large = block_rows * block_dim > 64 * 128
    if (tall or is_large) and not is_data_centre_card():  # Others multiply tiles from registers.
        block_keys = min(block_keys, 16 if is_large else 32)
    tiling = {
        "BLOCK_ROWS": block_rows,
        "BLOCK_KEYS": block_keys,
        "BLOCK_DIM": block_dim,
        # Looking up pages takes stages of its own, so five stages buffer the keys twice.
        "STAGES": 5 if tall else 2,
        "TWO_LOOPS": tall and not heads.window,
        "num_warps": 8 if is_large else 4,
        **chaining(not tall),
    }
    is_measured = is_16_bit and heads.head_dim == 128 and is_data_centre_card()
    return tiling if is_measured else {**tiling, "maxnreg": MOST_REGISTERS}


def attention(
    queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    rows, group = len(queries), heads.query_heads // heads.kv_heads
    splits = split_count(rows, heads.kv_heads)
    tiling = _tiling(rows, splits, heads, is_16_bit=cache.itemsize == 2)
    sequences = min(rows, len(batch.seq_lens))

    out = torch.empty_like(queries)
    part_count = rows * heads.query_heads * splits if splits > 1 else 1
    parts = queries.new_empty(part_count, heads.head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(part_count, dtype=torch.float32)
    tiles = (rows - 1) // (tiling["BLOCK_ROWS"] // group) + sequences
    _attention_kernel[tiles * heads.kv_heads, splits](
        *(queries, cache, heads.sinks, out, parts, log_sums),
        *(batch.query_start_loc, batch.seq_lens, batch.kv_indptr, batch.kv_indices),
        batch.ahead if heads.causal else None,
        *(rows, sequences, (heads.soft_cap or heads.scale) * _LOG2_E.value),
        CAP_SCALE=heads.scale / heads.soft_cap if heads.soft_cap else 0,
        WINDOW=heads.window or 0,
        CAUSAL=heads.causal,
        KV_HEADS=heads.kv_heads,
        GROUP=group,
        DIM=heads.head_dim,
        **tiling,
        **OPTIONS,
    )
    if splits > 1:
        _merge_kernel[rows, heads.query_heads](
            *(parts, log_sums, out, batch.query_start_loc, sequences, splits),
            *(heads.head_dim, _MOST_SPLITS, tiling["BLOCK_DIM"]),
            **chaining(),
            **OPTIONS,
        )
    return out


@triton.jit
def _find_sequence(query_start_loc, sequences, tile, TOKENS: tl.constexpr):
    """The sequence `s` that owns a tile. Its tiles begin at `query_start_loc[s] // TOKENS + s`."""
    found = -1
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        index = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        starts = tl.load(query_start_loc + index, mask=index < sequences, other=0)
        found += tl.sum(((starts // TOKENS + index <= tile) & (index < sequences)).to(tl.int32), 0)
    return found


@triton.jit(do_not_specialize=["rows", "sequences"])
def _attention_kernel(
    queries, cache, sinks, out, parts, log_sums,
    query_start_loc, seq_lens, kv_indptr, kv_indices, ahead, rows, sequences, scale,
    CAP_SCALE: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    STAGES: tl.constexpr, TWO_LOOPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = BLOCK_ROWS // GROUP
    # Heads vary fastest, so that neighbouring programs read neighbouring bytes and end together.
    # Tiles run in reverse order, because a prompt's later tiles take longest.
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    token = tl.arange(0, BLOCK_ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_ROWS) % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = dim < DIM

    # The step's layout was written long ago, so it is read while the kernel before still runs.
    sequence = _find_sequence(query_start_loc, sequences, tile, TOKENS)
    start, end = tl.load(query_start_loc + sequence), tl.load(query_start_loc + sequence + 1)
    used_rows, length = tl.load(query_start_loc + sequences), tl.load(seq_lens + sequence)
    own_pages = kv_indices + tl.load(kv_indptr + sequence)
    first_row = start + (tile - start // TOKENS - sequence) * TOKENS
    wait_for_inputs(CHAINED)

    if splits == 1:
        spare = tile * TOKENS + token
        is_padding = (token < TOKENS) & (spare >= used_rows) & (spare < rows)
        spare_heads = spare.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(out + spare_heads[:, None] * DIM + dim, 0.0, mask=is_padding[:, None] & in_head)
    if first_row >= end:
        return
    row = first_row + token
    live = (token < TOKENS) & (row < end)
    row_heads = row.to(tl.int64) * (KV_HEADS * GROUP) + head
    query = _load_heads(queries + row_heads[:, None] * DIM + dim, live[:, None], True, DIM)

    first_position = length - (end - first_row)
    position = first_position + token
    begin = 0
    if WINDOW:  # Earlier pages may have been given back, so not even a masked key comes from one.
        begin = tl.maximum(first_position - WINDOW + 1, 0) // PAGE * PAGE
    # In causal attention, the last key that each row sees, and the last that all of them do.
    last_seen, last_shared = position, first_position
    if ahead is not None:
        last_seen += tl.minimum(tl.load(ahead + row, mask=live, other=0), length - 1 - position)
        last_shared = tl.min(tl.where(live, last_seen, length), 0)
        stop = tl.max(last_seen, 0) + 1
    elif CAUSAL:
        stop = tl.minimum(first_position + TOKENS, length)
    elif WINDOW:
        stop = tl.minimum(first_position + TOKENS + WINDOW - 1, length)
    else:
        stop = length
    share = tl.cdiv(stop - begin, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin += split * share
    stop = tl.minimum(stop, begin + share)

    # Online softmax in base 2: `m_i` is the running maximum and `l_i` the running sum.
    # A sink is a key with no value, and the first split counts it.
    m_i = tl.full([BLOCK_ROWS], -INFINITY, tl.float32)
    l_i = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:
        m_i = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, m_i)
        l_i = tl.where(m_i > -INFINITY, 1.0, l_i)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    cache += kv_head * PAGE * DIM
    if TWO_LOOPS:  # The tiles of keys that every row sees whole need no masks.
        whole = tl.maximum(tl.minimum(last_shared + 1, stop) // BLOCK_KEYS * BLOCK_KEYS, begin)
        m_i, l_i, acc = _walk(
            query, m_i, l_i, acc, cache, own_pages, begin, whole, position, last_seen, scale,
            False, CAP_SCALE, WINDOW, CAUSAL, KV_HEADS, DIM, BLOCK_KEYS, STAGES,
        )  # fmt: skip
        begin = whole
    m_i, l_i, acc = _walk(
        query, m_i, l_i, acc, cache, own_pages, begin, stop, position, last_seen, scale,
        True, CAP_SCALE, WINDOW, CAUSAL, KV_HEADS, DIM, BLOCK_KEYS, 1 if TWO_LOOPS else STAGES,
    )  # fmt: skip

    l_i = tl.where(l_i == 0, 1.0, l_i)
    acc *= (1 / l_i)[:, None]
    if splits == 1:
        tl.store(out + row_heads[:, None] * DIM + dim, acc, mask=live[:, None] & in_head)
    else:
        part = row_heads * splits + split
        tl.store(log_sums + part, m_i + tl.log2(l_i), mask=live)
        tl.store(parts + part[:, None] * DIM + dim, acc, mask=live[:, None] & in_head)


@triton.jit
def _walk(
    query, m_i, l_i, acc, cache, own_pages, begin, stop, position, last_seen, scale,
    MASKED: tl.constexpr, CAP_SCALE: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Take the keys from `begin` to `stop` into the online softmax."""
    offset = tl.arange(0, BLOCK_KEYS)
    within = (offset % PAGE)[:, None] * DIM + tl.arange(0, query.shape[1])[None, :]
    for first in tl.range(begin, stop, BLOCK_KEYS, num_stages=STAGES):
        key = first + offset
        if MASKED:
            page = tl.load(own_pages + key // PAGE, mask=key < stop, other=0)
        else:
            page = tl.load(own_pages + first // PAGE + offset // PAGE)
        places = (cache + page.to(tl.int64) * (2 * KV_HEADS * PAGE * DIM))[:, None] + within
        # What lies past the end may be NaN, which a weight of zero would not hide.
        written = (key < stop)[:, None]
        keys = _load_heads(places, written, MASKED, DIM)
        values = _load_heads(places + KV_HEADS * PAGE * DIM, written, MASKED, DIM)
        scores = dot(query, tl.trans(keys), None)
        if CAP_SCALE != 0:  # This is tanh. The cap itself is in `scale`.
            scores = 2 * tl.sigmoid(scores * (2 * CAP_SCALE)) - 1
        if MASKED:
            if CAUSAL:
                is_seen = last_seen[:, None] >= key[None, :]
            elif WINDOW:
                is_seen = tl.minimum(position + WINDOW, stop)[:, None] > key[None, :]
            else:
                is_seen = stop > key[None, :]
            if WINDOW:
                is_seen &= position[:, None] - WINDOW < key[None, :]
            scores = tl.where(is_seen, scores, -INFINITY)
        m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
        base = tl.where(m_new == -INFINITY, 0.0, m_new) if MASKED else m_new
        weights = tl.exp2(tl.fma(scores, scale, -base[:, None]))
        alpha = tl.exp2(m_i - base)
        l_i = tl.fma(l_i, alpha, tl.sum(weights, 1))
        acc = dot(weights.to(values.dtype), values, acc * alpha[:, None])
        m_i = m_new
    return m_i, l_i, acc


@triton.jit
def _load_heads(places, mask, MASKED: tl.constexpr, DIM: tl.constexpr):
    """`[heads, block_dim]`, with zeros past `DIM`. A width that fills the block adds no mask."""
    if places.shape[1] > DIM:
        in_head = tl.arange(0, places.shape[1])[None, :] < DIM
        heads = tl.load(places, mask=mask & in_head if MASKED else in_head, other=0.0)
    elif MASKED:
        heads = tl.load(places, mask=mask, other=0.0)
    else:
        heads = tl.load(places)
    return heads


@triton.jit(do_not_specialize=["sequences", "splits"])
def _merge_kernel(
    parts, log_sums, out, query_start_loc, sequences, splits,
    DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row_head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    live = tl.program_id(0) < tl.load(query_start_loc + sequences)
    wait_for_inputs(CHAINED)
    split, dim = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    part = row_head * splits + split
    written = split < tl.where(live, splits, 0)
    logs = tl.load(log_sums + part, mask=written, other=-INFINITY)
    values = load_wide(parts + part[:, None] * DIM + dim, written[:, None] & (dim < DIM))
    weights = tl.exp2(logs - tl.where(live, tl.max(logs, 0), 0.0))
    acc = tl.sum(values * weights[:, None], 0) / tl.where(live, tl.sum(weights, 0), 1.0)
    tl.store(out + row_head * DIM + dim, acc, mask=dim < DIM)
