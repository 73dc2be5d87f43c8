# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts with no host read: route, list each expert's rows, and multiply.

A *pair* is one row's use of one expert, numbered `row * top_k + rank`. The products are launched
with as many tiles as any routing could need, and each finds its expert from the counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import Experts, LinearWeight
from .common import INFINITY, OPTIONS, silu
from .quant_matmul import MOST_FLAT_ROWS, matmul, tiling

_PAIRS_AT_ONCE = 1024


def fused_moe(x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    (rows, hidden), count, top_k = x.shape, experts.count, experts.top_k
    pairs, block_experts = rows * top_k, triton.next_power_of_2(count)
    chosen = x.new_empty(pairs, dtype=torch.int32)
    shares = x.new_empty(pairs, dtype=torch.float32)
    _route_kernel[(rows,)](
        *(router_logits, chosen, shares),
        *(count, top_k, experts.renormalize, block_experts, triton.next_power_of_2(top_k)),
        num_warps=1,
        **OPTIONS,
    )
    members = x.new_empty(count, rows, dtype=torch.int32)
    counts = x.new_empty(count, dtype=torch.int32)
    _list_kernel[(count,)](chosen, members, counts, rows, top_k, _PAIRS_AT_ONCE, **OPTIONS)

    def multiply(inputs: Tensor, matrix: LinearWeight, outputs: int, gated: bool) -> Tensor:
        out = x.new_empty(pairs, outputs)
        constants = tiling(matrix, x, pairs <= count * MOST_FLAT_ROWS // 2)
        tiles = min(pairs, count + pairs // int(constants["BLOCK_ROWS"]))
        _moe_matmul_kernel[tiles, triton.cdiv(outputs, int(constants["BLOCK_OUTPUTS"]))](
            *(inputs, matrix.data, matrix.scales, matrix.bias, out, shares, members, counts, rows),
            *(count, top_k, block_experts, matrix.out_features // count, outputs),
            *(gated, experts.limit, experts.alpha),
            **constants,
        )
        return out

    inner = multiply(x, experts.gate_up, experts.down.in_features, gated=True)
    return multiply(inner, experts.down, hidden, gated=False).view(rows, top_k, hidden).sum(dim=1)


@triton.jit
def _route_kernel(
    logits, chosen, shares, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_TOP_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_TOP_K)
    free = expert < EXPERTS
    raw = tl.load(logits + row * EXPERTS + expert, mask=free, other=-INFINITY).to(tl.float32)
    # NaN goes first, as in a sort, and spoils the shares but not the choice.
    x = tl.where(raw == raw, raw, INFINITY)
    best = tl.max(x, 0)
    picks = tl.zeros([BLOCK_TOP_K], tl.int32)
    weights = tl.zeros([BLOCK_TOP_K], tl.float32)
    for place in range(TOP_K):
        logit = tl.max(tl.where(free, x, -INFINITY), 0)
        pick = tl.min(tl.where(free & (x == logit), expert, EXPERTS), 0)
        free = free & (expert != pick)
        picks = tl.where(rank == place, pick, picks)
        weights = tl.where(rank == place, tl.exp(logit - best), weights)
    if RENORMALIZE:
        weights /= tl.sum(weights, 0)
    else:
        weights /= tl.sum(tl.exp(x - best), 0)
    tl.store(chosen + row * TOP_K + rank, picks, mask=rank < TOP_K)
    tl.store(shares + row * TOP_K + rank, weights, mask=rank < TOP_K)


@triton.jit(do_not_specialize=["rows"])
def _list_kernel(chosen, members, counts, rows, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * rows
    count = 0
    for first in range(0, rows * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pair, mask=pair < rows * TOP_K, other=-1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(own, 0) - 1, pair, mask=own > 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _moe_matmul_kernel(
    x, data, scales, bias, out, shares, members, counts, rows,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr, OUTPUTS: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """With `GATED`, the gate and up projections and the activation. Else the down projection."""
    tile, index = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + index, mask=index < EXPERTS, other=0), BLOCK_ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = place < tl.load(counts + expert)
    pair = tl.load(members + expert * rows + place, mask=live, other=0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    real = column < OUTPUTS
    output = expert * STRIDE + column
    row = pair // TOP_K if GATED else pair
    total = matmul(
        x, row, live, data, scales, bias, output, real, FORMAT, GROUP, INPUTS, BLOCK_INPUTS
    )
    if GATED:
        output += OUTPUTS
        up = matmul(
            x, row, live, data, scales, bias, output, real, FORMAT, GROUP, INPUTS, BLOCK_INPUTS
        )
        if LIMIT != 0:
            gate = tl.where(total > LIMIT, LIMIT, total)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
            total = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
        else:
            total = silu(total) * up
    else:
        total *= tl.load(shares + pair)[:, None]
    tl.store(out + pair[:, None] * OUTPUTS + column, total, mask=live[:, None] & real)
