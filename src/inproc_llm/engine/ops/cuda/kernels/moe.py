# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A mixture of experts: two grouped products over the routed pairs, and each row's sum.

The products are launched with as many tiles as any routing could need, and each finds its expert
from the counts.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...types import Experts, LinearWeight
from .chain import chaining, wait_for_inputs
from .common import OPTIONS, load_wide, silu
from .routing import route
from .tile_product import MOST_FLAT_ROWS, choose_tiling, product
from .unpack import scales_of

_SUM_COLUMNS = 1024


def fused_moe(x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    (rows, hidden), count, top_k = x.shape, experts.count, experts.top_k
    pairs, routing = rows * top_k, route(router_logits, experts)

    def multiply(inputs: Tensor, matrix: LinearWeight, width: int, gated: bool) -> Tensor:
        out = x.new_empty(pairs, width)
        tiling = choose_tiling(matrix, x.dtype, pairs <= count * MOST_FLAT_ROWS // 2)
        row_tiles = min(pairs, count + pairs // tiling.rows)
        output_tiles = triton.cdiv(2 * width if gated else width, tiling.outputs)
        _experts_kernel[(row_tiles * output_tiles,)](
            *(inputs, matrix.data, scales_of(matrix), matrix.bias, out, *routing, rows),
            *(count, top_k, triton.next_power_of_2(count), matrix.out_features // count),
            *(width, output_tiles, gated, experts.limit, experts.alpha),
            **tiling.constants(matrix),
            **chaining(),
        )
        return out

    inner = multiply(x, experts.gate_up, experts.down.in_features, gated=True)
    terms, out = multiply(inner, experts.down, hidden, gated=False), x.new_empty(rows, hidden)
    _sum_kernel[rows, triton.cdiv(hidden, _SUM_COLUMNS)](
        terms, out, top_k, hidden, _SUM_COLUMNS, **OPTIONS, **chaining()
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _experts_kernel(
    x, data, scales, bias, out, shares, members, counts, rows,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUT_TILES: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    LOOP: tl.constexpr, FORMAT: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With `GATED`, the gate and up projections and the activation. Else the down projection.

    Gate and up outputs alternate in one tile, so that the inputs are read once.
    """
    wait_for_inputs(CHAINED)
    row_tile, output_tile = tl.program_id(0) // OUTPUT_TILES, tl.program_id(0) % OUTPUT_TILES
    index = tl.arange(0, BLOCK_EXPERTS)
    own_counts = tl.load(counts + index, mask=index < EXPERTS, other=0)
    tiles = tl.cdiv(own_counts, BLOCK_ROWS)
    before = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    first = (row_tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_ROWS
    place = first + tl.arange(0, BLOCK_ROWS)
    live = place < tl.sum(tl.where(index == expert, own_counts, 0), 0)
    pair = tl.load(members + expert.to(tl.int64) * rows + place, mask=live, other=0).to(tl.int64)
    column = output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    if GATED:
        output = expert * STRIDE + tl.minimum(column // 2, WIDTH - 1) + column % 2 * WIDTH
    else:
        output = expert * STRIDE + tl.minimum(column, WIDTH - 1)
    total = product(
        x + (pair // TOP_K if GATED else pair) * INPUTS, live, data, scales, output, 0, INPUTS,
        LOOP, FORMAT, INPUTS, BLOCK_INPUTS, STAGES,
    )  # fmt: skip
    total = tl.trans(total)
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, [BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2]))
        result = _activate(gate, up, LIMIT, ALPHA)
        column = output_tile * (BLOCK_OUTPUTS // 2) + tl.arange(0, BLOCK_OUTPUTS // 2)
    else:
        result = total * tl.load(shares + pair)[:, None]
    tl.store(out + pair[:, None] * WIDTH + column, result, mask=live[:, None] & (column < WIDTH))


@triton.jit
def _activate(gate, up, LIMIT: tl.constexpr, ALPHA: tl.constexpr):
    if LIMIT == 0:
        result = silu(gate) * up
    else:  # Unlike `tl.minimum`, these keep a NaN.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    return result


@triton.jit
def _sum_kernel(
    terms, out, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    """torch's own sum would break the chain."""
    wait_for_inputs(CHAINED)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        total += load_wide(terms + (row * TOP_K + rank) * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, total, mask=column < WIDTH)
