# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""QK-norm, rotation and the cache write, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ...types import AttentionParams, Norm
from .chain import chaining, wait_for_inputs
from .common import MOST_REGISTERS, OPTIONS, PAGE, load_wide

_HEADS_AT_ONCE = 8


def rotate_and_cache(
    qkv: Tensor,
    angles: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    heads: AttentionParams,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    queries = qkv.new_empty(len(qkv), heads.query_heads * heads.head_dim)
    query_norm, key_norm = (
        [(norm.weight, norm.eps, norm.offset) for norm in norms] if norms else [(None, 0, 0)] * 2
    )
    _rotate_kernel[len(qkv), triton.cdiv(heads.query_heads + 2 * heads.kv_heads, _HEADS_AT_ONCE)](
        *(qkv, angles, slot_mapping, queries, cache, *query_norm, *key_norm),
        QUERY_HEADS=heads.query_heads,
        KV_HEADS=heads.kv_heads,
        DIM=heads.head_dim,
        HALF=0 if angles is None else angles.shape[1] // 2,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_DIM=triton.next_power_of_2(heads.head_dim),
        maxnreg=MOST_REGISTERS,
        **chaining(),
        **OPTIONS,
    )
    return queries


@triton.jit
def _rotate_kernel(
    qkv, angles, slot_mapping, queries, cache,
    query_weight, QUERY_EPS: tl.constexpr, QUERY_OFFSET: tl.constexpr,
    key_weight, KEY_EPS: tl.constexpr, KEY_OFFSET: tl.constexpr,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    is_query = head < QUERY_HEADS
    in_head = dim < DIM
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & in_head
    # Each rotated dimension is mixed with its partner in the other half.
    rotated = dim < 2 * HALF
    partner = tl.where(dim < HALF, dim + HALF, dim - HALF)

    source = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + head) * DIM
    raw = load_wide(source + dim, inside)
    own = raw
    other = load_wide(source + partner, inside & rotated)
    if query_weight is not None:
        eps = tl.where(is_query, QUERY_EPS, KEY_EPS)
        inverse_rms = tl.rsqrt(tl.sum(raw * raw, 1)[:, None] / DIM + eps)
        own *= inverse_rms * tl.where(
            is_query,
            load_wide(query_weight + dim, in_head) + QUERY_OFFSET,
            load_wide(key_weight + dim, in_head) + KEY_OFFSET,
        )
        other *= inverse_rms * tl.where(
            is_query,
            load_wide(query_weight + partner, rotated) + QUERY_OFFSET,
            load_wide(key_weight + partner, rotated) + KEY_OFFSET,
        )
    if angles is not None:
        cosines = angles + row * 2 * HALF + tl.where(dim < HALF, dim, dim - HALF)
        cos, sin = load_wide(cosines, rotated), load_wide(cosines + HALF, rotated)
        own = tl.where(rotated, own * cos + other * tl.where(dim < HALF, -sin, sin), own)
    own = tl.where(head < QUERY_HEADS + KV_HEADS, own, raw)

    tl.store(queries + (row * QUERY_HEADS + head) * DIM + dim, own, mask=inside & is_query)
    # A page holds the key heads and then the value heads, as a row does.
    slot = tl.load(slot_mapping + row).to(tl.int64)
    place = (slot // PAGE * 2 * KV_HEADS + head - QUERY_HEADS) * PAGE + slot % PAGE
    tl.store(cache + place * DIM + dim, own, mask=inside & (head >= QUERY_HEADS))
