# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Matrix products that unpack int8 or MXFP4 weights tile by tile. Plain ones are cuBLAS's."""

import triton
import triton.language as tl
from torch import Tensor

from ...types import GROUP_SIZES, LinearWeight
from .common import OPTIONS, dot, load_wide

MOST_FLAT_ROWS = 32
"""Up to this many rows, a product is bound by reading its weights, and gets flat, deep tiles."""


def tiling(matrix: LinearWeight, x: Tensor, flat: bool) -> dict[str, int | str]:
    """The constants of `matmul`, and the options of the launch."""
    rows, outputs, inputs = (16, 32, 256) if flat else (64, 64, 64)
    if x.itemsize > 2:  # Without tensor cores, larger tiles do not fit in registers.
        rows, outputs, inputs = 16, 32, 32
    return {
        "FORMAT": matrix.format,
        "GROUP": GROUP_SIZES.get(matrix.format, 1),
        "INPUTS": matrix.in_features,
        "BLOCK_ROWS": rows,
        "BLOCK_OUTPUTS": outputs,
        "BLOCK_INPUTS": inputs,
        "num_stages": 3,
        **OPTIONS,
    }


def linear(x: Tensor, matrix: LinearWeight) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, matrix.out_features)
    constants = tiling(matrix, x, rows <= MOST_FLAT_ROWS)
    row_tiles = triton.cdiv(rows, int(constants["BLOCK_ROWS"]))
    _linear_kernel[row_tiles, triton.cdiv(matrix.out_features, int(constants["BLOCK_OUTPUTS"]))](
        x, matrix.data, matrix.scales, matrix.bias, out, rows, matrix.out_features, **constants
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, data, scales, bias, out, rows, OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    live, real = row < rows, output < OUTPUTS
    total = matmul(
        x, row, live, data, scales, bias, output, real, FORMAT, GROUP, INPUTS, BLOCK_INPUTS
    )
    tl.store(out + row[:, None] * OUTPUTS + output, total, mask=live[:, None] & real)


@triton.jit
def matmul(
    x, row, live, data, scales, bias, output, real,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of `x @ W.T`. `live` and `real` are the masks of its rows and its columns."""
    total = tl.zeros([row.shape[0], output.shape[0]], tl.float32)
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)
        inputs = tl.load(
            x + row[:, None] * INPUTS + column, mask=live[:, None] & (column < INPUTS), other=0.0
        )
        weights = _weights(
            data, scales, output[:, None], real[:, None], first, FORMAT, GROUP, INPUTS, BLOCK
        )
        total = dot(inputs, tl.trans(weights.to(inputs.dtype)), total)
    if bias is not None:
        total += load_wide(bias + output, real)[None, :]
    return total


@triton.jit
def _weights(
    data, scales, output, real, first,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A tile of `BLOCK` inputs from `first`, with zeros past the edges."""
    if FORMAT == "mxfp4":
        pair = tl.multiple_of(first // 2, BLOCK // 2) + tl.arange(0, BLOCK // 2)
        packed = tl.load(
            data + output * (INPUTS // 2) + pair, mask=real & (pair < INPUTS // 2), other=0
        )
        codes = tl.interleave(packed & 15, packed >> 4).to(tl.uint16)
        # In float16's sign, lowest exponent bits and highest fraction bit, E2M1 is 2**14 too small.
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
        weights = halves.to(tl.float32) * 2.0**14
    else:
        column = first + tl.arange(0, BLOCK)
        weights = tl.load(data + output * INPUTS + column, mask=real & (column < INPUTS), other=0.0)
    if FORMAT != "dense":
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        IN_TILE: tl.constexpr = (BLOCK + GROUP - 1) // GROUP
        group = first // GROUP + tl.arange(0, IN_TILE)
        factors = tl.load(scales + output * GROUPS + group, mask=real & (group < GROUPS), other=0)
        if FORMAT == "mxfp4":
            factors = (factors.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        grouped = tl.reshape(weights.to(tl.float32), [output.shape[0], IN_TILE, BLOCK // IN_TILE])
        weights = tl.reshape(grouped * factors[:, :, None], [output.shape[0], BLOCK])
    return weights
