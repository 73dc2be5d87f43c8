# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Products with a quantised matrix, which is unpacked tile by tile, or for many rows beforehand."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...types import LinearWeight
from .chain import chaining
from .common import MULTIPROCESSORS
from .gather import unpack
from .split_k import hand_in, part_slots, split_inputs, sum_parts
from .tile_product import MOST_FLAT_ROWS, Tiling, choose_tiling, product
from .unpack import scales_of

FEWEST_UNPACKED_ROWS = 256
"""From this many rows, cuBLAS's speed repays writing the weights out and reading them again."""
_SCRATCH_BYTES = 2**27
_FEWEST_TILE_ROWS = 8
_PROGRAMS_WANTED = 2 * MULTIPROCESSORS


class Plan(NamedTuple):
    tiling: Tiling
    output_tiles: int
    row_tiles: int
    splits: int
    share: int
    """The inputs of each split."""


def plan_product(matrix: LinearWeight, dtype: torch.dtype, rows: int) -> Plan:
    tiling = choose_tiling(matrix, dtype, rows <= MOST_FLAT_ROWS)
    if tiling.loop in ("grouped", "decoded") and rows <= _FEWEST_TILE_ROWS:
        tiling = tiling._replace(rows=_FEWEST_TILE_ROWS)
    elif tiling.loop == "grouped" and rows <= MOST_FLAT_ROWS:
        tiling = tiling._replace(rows=MOST_FLAT_ROWS)
    output_tiles = triton.cdiv(matrix.out_features, tiling.outputs)
    row_tiles = triton.cdiv(rows, tiling.rows)
    tiles = output_tiles * row_tiles
    # Decoding is much work for few warps.
    programs = _PROGRAMS_WANTED * (4 if tiling.loop == "decoded" else 1)
    wanted = min(triton.cdiv(programs, tiles), _most_splits(tiling))
    splits, share = split_inputs(matrix, tiles, wanted, tiling.inputs)
    return Plan(tiling, output_tiles, row_tiles, splits, share)


def _most_splits(tiling: Tiling) -> int:
    """The last program of a tile holds all their sums in registers."""
    return 10 if tiling.rows <= MOST_FLAT_ROWS else 4


def scratch_outputs(matrix: LinearWeight, dtype: torch.dtype) -> int:
    """How many outputs are unpacked at a time. They fill whole tiles of cuBLAS's."""
    return max(_SCRATCH_BYTES // (matrix.in_features * dtype.itemsize) // 256, 1) * 256


def linear(x: Tensor, matrix: LinearWeight) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, matrix.out_features)
    if rows >= FEWEST_UNPACKED_ROWS:
        _unpack_and_multiply(x, matrix, out)
    elif rows:
        tiling, output_tiles, row_tiles, splits, share = plan_product(matrix, x.dtype, rows)
        tiles = output_tiles * row_tiles
        sums = tiles * splits * tiling.outputs * tiling.rows if splits > 1 else 1
        parts = x.new_empty(sums, dtype=torch.float32)
        _linear_kernel[tiles, splits](
            *(x, matrix.data, scales_of(matrix), matrix.bias, out, parts, matrix.arrivals),
            *(rows, matrix.out_features, share, _most_splits(tiling)),
            **tiling.constants(matrix),
            **chaining(),
        )
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, data, scales, bias, out, parts, arrivals, rows, outputs, share, MOST_SPLITS: tl.constexpr,
    LOOP: tl.constexpr, FORMAT: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    # Programs that read the same weights are neighbours, so that all but one find them in L2.
    row_tiles = tl.cdiv(rows, BLOCK_ROWS)
    row = tile % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tile // row_tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    output = tl.minimum(column, outputs - 1)
    begin = split * share
    if CHAINED:
        gdc_wait()
    total = product(
        x + row * INPUTS, row < rows, data, scales, output, begin,
        tl.minimum(begin + share, INPUTS), LOOP, FORMAT, INPUTS, BLOCK_INPUTS, STAGES,
    )  # fmt: skip
    if CHAINED:
        gdc_launch_dependents()
    live = row[None, :] < rows
    if arrivals is not None:  # noqa: SIM102, because only this test is a constant.
        if splits > 1:
            slots = part_slots(parts, tile, splits, BLOCK_OUTPUTS, BLOCK_ROWS)
            if not hand_in(total, slots, live, arrivals + tile, split, splits):
                return
            total = sum_parts(slots, live, arrivals + tile, splits, MOST_SPLITS)
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[:, None]
    places = out + row[None, :] * outputs + column[:, None]
    tl.store(places, total, mask=live & (column < outputs)[:, None])


def _unpack_and_multiply(x: Tensor, matrix: LinearWeight, out: Tensor) -> None:
    outputs, inputs = matrix.out_features, matrix.in_features
    scratch = x.new_empty(min(scratch_outputs(matrix, x.dtype), outputs), inputs)
    for first in range(0, outputs, len(scratch)):
        count = min(len(scratch), outputs - first)
        unpack(matrix, first, None, scratch[:count])
        weights, block = scratch[:count].T, slice(first, first + count)
        if matrix.bias is None:
            torch.mm(x, weights, out=out[:, block])
        else:
            torch.addmm(matrix.bias[block], x, weights, out=out[:, block])
