# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A dense product for steps of few rows, which starts fetching weights before its input exists.

The weights are the left operand, so that a tile has 64 outputs and as few as 16 rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...types import LinearWeight
from .chain import chaining
from .common import MULTIPROCESSORS, OPTIONS, dot, is_data_centre_card, load_wide, silu
from .split_k import hand_in, part_slots, split_inputs, sum_parts

MOST_ROWS = 16
MOST_GATED_ROWS = 64
"""Past `MOST_ROWS`, only the product that also saves the activation's kernel beats cuBLAS."""
_BLOCK_OUTPUTS = 64
_MOST_SPLITS = tl.constexpr(8)
_PREFETCH_BYTES = 4 << 20
_FITS_IN_L2_BYTES = 24 << 20
_SMALL_SHARED_BYTES = 96 << 10
# When the next kernel may begin.
_AT_ONCE, _AFTER_THE_WAIT, _AFTER_THE_LOOP = (tl.constexpr(n) for n in range(3))


class _Tiling(NamedTuple):
    block_inputs: int
    stages: int
    prefetch_bytes: int
    release: tl.constexpr


def _tiling(matrix: LinearWeight, tiles: int, gated: bool) -> _Tiling:
    """Each is the best for one of Qwen3-4B's matrices on an H100. Near ones cost little more."""
    if gated:
        return _Tiling(128, 3, _PREFETCH_BYTES, _AFTER_THE_WAIT)
    if tiles > 8 * MULTIPROCESSORS:  # The LM head.
        return _Tiling(128, 8, 0, _AFTER_THE_LOOP)
    if 2 * tiles > MULTIPROCESSORS:  # Its inputs are not split.
        return _Tiling(128, 5, _PREFETCH_BYTES, _AFTER_THE_WAIT)
    if matrix.data.nbytes <= _FITS_IN_L2_BYTES:
        return _Tiling(128, 8, 2 * _FITS_IN_L2_BYTES, _AT_ONCE)
    return _Tiling(256, 3, _PREFETCH_BYTES, _AFTER_THE_LOOP)


def product(x: Tensor, matrix: LinearWeight, gated: bool) -> Tensor:
    """`x @ W.T + bias`; if `gated`, SiLU of its first half times its second."""
    rows, outputs, inputs = len(x), matrix.out_features, matrix.in_features
    block_rows = max(triton.next_power_of_2(rows), 16)
    tiles = triton.cdiv(outputs, _BLOCK_OUTPUTS)
    block_inputs, stages, prefetch_bytes, release = _tiling(matrix, tiles, gated)
    if not is_data_centre_card():
        stage_bytes = (_BLOCK_OUTPUTS + block_rows) * block_inputs * x.itemsize
        stages = min(stages, _SMALL_SHARED_BYTES // stage_bytes + 1)
    wanted = min(MULTIPROCESSORS // tiles, _MOST_SPLITS.value)
    splits, share = split_inputs(matrix, tiles, wanted, block_inputs)
    out = x.new_empty(rows, outputs // 2 if gated else outputs)
    part_size = tiles * splits * _BLOCK_OUTPUTS * block_rows if splits > 1 else 4
    parts = x.new_empty(part_size, dtype=torch.float32)
    ahead = prefetch_bytes // (x.itemsize * outputs * splits) // 64 * 64
    _skinny_kernel[tiles, splits](
        *(x, matrix.data, matrix.bias, out, parts, matrix.arrivals),
        *(rows, outputs, inputs, share, ahead, release.value),
        BLOCK_ROWS=block_rows,
        BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
        BLOCK_INPUTS=block_inputs,
        WHOLE_BLOCKS=inputs % block_inputs == 0,
        GATED=gated,
        num_stages=stages,
        num_warps=4,
        **chaining(),
        **OPTIONS,
    )
    return out


@triton.jit(do_not_specialize=["rows", "ahead", "release"])
def _skinny_kernel(
    x, weights, bias, out, parts, arrivals, rows, outputs, inputs, share, ahead, release,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr, GATED: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    place = tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    # In a gated tile, each gate output is followed by its up output.
    output = place // 2 + place % 2 * (outputs // 2) if GATED else place
    output = tl.minimum(output, outputs - 1)  # Reading a row twice is cheaper than a mask.
    begin = split * share
    count = tl.minimum(share, inputs - begin)
    own = weights + output.to(tl.int64) * inputs + begin
    if CHAINED:
        if release == _AT_ONCE:
            gdc_launch_dependents()
        _prefetch(own, tl.minimum(ahead, count))
        gdc_wait()
        if release == _AFTER_THE_WAIT:
            gdc_launch_dependents()

    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_INPUTS)
    live = row[None, :] < rows
    left = own[:, None] + column[None, :]
    right = x + begin + row[None, :] * inputs + column[:, None]
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for first in range(0, count, BLOCK_INPUTS):
        if WHOLE_BLOCKS:
            block = tl.load(left + first, eviction_policy="evict_first")
            is_input = live
        else:
            inside = column < count - first
            block = tl.load(left + first, inside[None, :], 0.0, eviction_policy="evict_first")
            is_input = live & inside[:, None]
        total = dot(block, tl.load(right + first, mask=is_input, other=0.0), total)
    if CHAINED and release == _AFTER_THE_LOOP:
        gdc_launch_dependents()

    if arrivals is not None and splits > 1:
        slots = part_slots(parts, tile, splits, BLOCK_OUTPUTS, BLOCK_ROWS)
        if not hand_in(total, slots, live, arrivals + tile, split, splits):
            return
        total = sum_parts(slots, live, arrivals + tile, splits, _MOST_SPLITS)
    if bias is not None:
        total += load_wide(bias + output, output < outputs)[:, None]
    result = tl.trans(total).to(out.dtype.element_ty)
    is_row = row[:, None] < rows
    if GATED:
        gate, up = tl.split(tl.reshape(result.to(tl.float32), [BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2]))
        half = tile * (BLOCK_OUTPUTS // 2) + tl.arange(0, BLOCK_OUTPUTS // 2)
        places = out + row[:, None] * (outputs // 2) + half
        tl.store(places, silu(gate) * up, mask=is_row & (half < outputs // 2))
    else:
        tl.store(out + row[:, None] * outputs + place, result, mask=is_row & (place < outputs))


@triton.jit
def _prefetch(rows, count):
    """Ask L2 for the first `count` 16-bit weights behind each pointer, in lines of 128 bytes."""
    LINES: tl.constexpr = 256 // rows.shape[0]
    for first in range(0, count, LINES * 64):
        offsets = tl.minimum(first + tl.arange(0, LINES) * 64, count - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l",
            [rows[:, None] + offsets[None, :]], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
