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
from triton.language.target_info import cuda_capability_geq

from ...types import AttentionParams, ForwardBatch
from .common import INFINITY, MOST_REGISTERS, OPTIONS, PAGE, dot, load_wide

MOST_DECODE_ROWS = 512
"""A step of more rows is taken to be mostly prompts, and gets tall tiles."""
_PROGRAMS_WANTED = 512  # About four for each multiprocessor of a large card.
_MOST_SPLITS = 32
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_LOG2_E = tl.constexpr(math.log2(math.e))


def split_count(rows: int, kv_heads: int) -> int:
    return min(max(_PROGRAMS_WANTED // (rows * kv_heads), 1), _MOST_SPLITS)


def _tiling(rows: int, group: int, block_dim: int, is_16_bit: bool) -> dict[str, int]:
    tall = rows > MOST_DECODE_ROWS and is_16_bit and block_dim <= 256
    block_rows = max(min(2**14 // block_dim, 128) if tall else 16, triton.next_power_of_2(group))
    # Tiles of keys keep to 16 kB, so that two stages fit a consumer card's shared memory.
    block_keys = min(max(2**13 // block_dim, 16), 64) if is_16_bit else 16
    if tall and not cuda_capability_geq(9):  # Older cards multiply tiles from registers.
        block_keys = min(block_keys, 32)
    return {
        "BLOCK_ROWS": block_rows,
        "BLOCK_KEYS": block_keys,
        "num_warps": 8 if tall or block_rows * block_dim > 64 * 128 else 4,
        "num_stages": 3,
        "maxnreg": MOST_REGISTERS,
    }


def attention(
    queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    rows, group = len(queries), heads.query_heads // heads.kv_heads
    block_dim = max(triton.next_power_of_2(heads.head_dim), 16)
    tiling = _tiling(rows, group, block_dim, is_16_bit=cache.itemsize == 2)
    sequences = min(rows, len(batch.seq_lens))
    splits = split_count(rows, heads.kv_heads)

    out = torch.empty_like(queries)
    part_count = rows * heads.query_heads * splits if splits > 1 else 1
    parts = queries.new_empty(part_count, heads.head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(part_count, dtype=torch.float32)
    tiles = (rows - 1) // (tiling["BLOCK_ROWS"] // group) + sequences
    _attention_kernel[tiles, heads.kv_heads, splits](
        *(queries, cache, heads.sinks, out, parts, log_sums),
        *(batch.query_start_loc, batch.seq_lens, batch.kv_indptr, batch.kv_indices),
        *(rows, sequences, heads.window or 2**30),
        SCALE=heads.scale,
        SOFT_CAP=heads.soft_cap,
        KV_HEADS=heads.kv_heads,
        GROUP=group,
        DIM=heads.head_dim,
        BLOCK_DIM=block_dim,
        **tiling,
        **OPTIONS,
    )
    if splits > 1:
        _merge_kernel[rows, heads.query_heads](
            *(parts, log_sums, out, batch.query_start_loc, sequences, splits),
            *(heads.head_dim, _MOST_SPLITS, block_dim),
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


@triton.jit(do_not_specialize=["rows", "sequences", "window"])
def _attention_kernel(
    queries, cache, sinks, out, parts, log_sums,
    query_start_loc, seq_lens, kv_indptr, kv_indices,
    rows, sequences, window,
    SCALE: tl.constexpr, SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = BLOCK_ROWS // GROUP
    # Tiles run in reverse order, because a prompt's later tiles take longest.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    token = tl.arange(0, BLOCK_ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_ROWS) % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = dim < DIM

    if splits == 1:
        spare = tile * TOKENS + token
        is_padding = (
            (token < TOKENS) & (spare >= tl.load(query_start_loc + sequences)) & (spare < rows)
        )
        spare_heads = spare.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(out + spare_heads[:, None] * DIM + dim, 0.0, mask=is_padding[:, None] & in_head)

    sequence = _find_sequence(query_start_loc, sequences, tile, TOKENS)
    start, end = tl.load(query_start_loc + sequence), tl.load(query_start_loc + sequence + 1)
    first_row = start + (tile - start // TOKENS - sequence) * TOKENS
    if first_row >= end:
        return
    row = first_row + token
    live = (token < TOKENS) & (row < end)
    row_heads = row.to(tl.int64) * (KV_HEADS * GROUP) + head
    query = tl.load(
        queries + row_heads[:, None] * DIM + dim, mask=live[:, None] & in_head, other=0.0
    )

    length = tl.load(seq_lens + sequence)
    first_position = length - (end - first_row)
    position = first_position + token
    begin = tl.maximum(first_position - window + 1, 0) // BLOCK_KEYS * BLOCK_KEYS
    stop = tl.minimum(first_position + TOKENS, length)
    share = tl.cdiv(stop - begin, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin += split * share
    stop = tl.minimum(stop, begin + share)
    own_pages = kv_indices + tl.load(kv_indptr + sequence)

    # Online softmax in base 2: `m_i` is the running maximum and `l_i` the running sum.
    # A sink is a key with no value, and the first split counts it.
    m_i = tl.full([BLOCK_ROWS], -INFINITY, tl.float32)
    l_i = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:
        m_i = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, m_i)
        l_i = tl.where(m_i > -INFINITY, 1.0, l_i)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first_key in range(begin, stop, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)
        page = tl.load(own_pages + key // PAGE, mask=key < stop, other=0).to(tl.int64)
        places = ((page * 2 * KV_HEADS + kv_head) * PAGE + key % PAGE)[:, None] * DIM + dim
        # What lies past the end may be NaN, which a weight of zero would not hide.
        written = (key < stop)[:, None] & in_head
        keys = tl.load(cache + places, mask=written, other=0.0)
        values = tl.load(cache + places + KV_HEADS * PAGE * DIM, mask=written, other=0.0)
        scores = dot(query, tl.trans(keys), None)
        if SOFT_CAP != 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP * _LOG2_E)
        else:
            scores *= SCALE * _LOG2_E
        distance = position[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -INFINITY)
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        base = tl.where(m_new == -INFINITY, 0.0, m_new)
        weights = tl.exp2(scores - base[:, None])
        alpha = tl.exp2(m_i - base)
        l_i = l_i * alpha + tl.sum(weights, 1)
        acc = dot(weights.to(values.dtype), values, acc * alpha[:, None])
        m_i = m_new

    l_i = tl.where(l_i == 0, 1.0, l_i)
    acc *= (1 / l_i)[:, None]
    if splits == 1:
        tl.store(out + row_heads[:, None] * DIM + dim, acc, mask=live[:, None] & in_head)
    else:
        part = row_heads * splits + split
        tl.store(log_sums + part, m_i + tl.log2(l_i), mask=live)
        tl.store(parts + part[:, None] * DIM + dim, acc, mask=live[:, None] & in_head)


@triton.jit(do_not_specialize=["sequences", "splits"])
def _merge_kernel(
    parts, log_sums, out, query_start_loc, sequences, splits,
    DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    row_head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    live = tl.program_id(0) < tl.load(query_start_loc + sequences)
    split, dim = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    part = row_head * splits + split
    written = split < tl.where(live, splits, 0)
    logs = tl.load(log_sums + part, mask=written, other=-INFINITY)
    values = load_wide(parts + part[:, None] * DIM + dim, written[:, None] & (dim < DIM))
    weights = tl.exp2(logs - tl.where(live, tl.max(logs, 0), 0.0))
    acc = tl.sum(values * weights[:, None], 0) / tl.where(live, tl.sum(weights, 0), 1.0)
    tl.store(out + row_head * DIM + dim, acc, mask=dim < DIM)
