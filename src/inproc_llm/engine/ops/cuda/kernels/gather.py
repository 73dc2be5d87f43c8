# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Copies of some of a quantised matrix's outputs, unpacked, and of a tensor's columns."""

import triton
import triton.language as tl
from torch import Tensor

from ...types import LinearWeight
from .chain import chaining, wait_for_inputs
from .common import OPTIONS
from .unpack import format_of, load_weights, scales_of

_UNPACK_OUTPUTS, _UNPACK_INPUTS = 16, 256
_COLUMNS = 1024


def read_rows(out: Tensor, table: LinearWeight, token_ids: Tensor) -> None:
    unpack(table, 0, token_ids, out)


def unpack(matrix: LinearWeight, first: int, outputs: Tensor | None, out: Tensor) -> None:
    """Fill `out` with the weights of the `outputs`, or else of those from `first` on."""
    count, inputs = out.shape
    tiles = triton.cdiv(count, _UNPACK_OUTPUTS) * triton.cdiv(inputs, _UNPACK_INPUTS)
    _unpack_kernel[(tiles,)](
        *(matrix.data, scales_of(matrix), outputs, out, first, count),
        *(format_of(matrix), inputs, _UNPACK_OUTPUTS, _UNPACK_INPUTS),
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["outputs", "first_output", "count"])
def _unpack_kernel(
    data, scales, outputs, out, first_output, count,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    INPUT_TILES: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    place = tl.program_id(0) // INPUT_TILES * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    first = tl.program_id(0) % INPUT_TILES * BLOCK_INPUTS
    output = first_output + tl.minimum(place, count - 1)
    if outputs is not None:
        output = tl.load(outputs + output)
    weights = load_weights(data, scales, output.to(tl.int64), first, FORMAT, INPUTS, BLOCK_INPUTS)
    column = first + tl.arange(0, BLOCK_INPUTS)
    inside = (place < count)[:, None] & (column < INPUTS)
    tl.store(out + place[:, None] * INPUTS + column, weights, mask=inside)


def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    """torch's own would break the chain of launches."""
    out = x.new_empty(len(x), len(columns))
    _gather_kernel[len(x), triton.cdiv(len(columns), _COLUMNS)](
        x, columns, out, x.shape[1], len(columns), _COLUMNS, **OPTIONS, **chaining()
    )
    return out


@triton.jit
def _gather_kernel(
    x, columns, out,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + place, mask=place < COUNT, other=0)
    wait_for_inputs(CHAINED)
    tl.store(out + row * COUNT + place, tl.load(x + row * WIDTH + column), mask=place < COUNT)
