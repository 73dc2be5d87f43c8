# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""One tile of `W @ x.T` for weights in any format: the loop of quantised products and of experts.

The tensor cores take their left operand from registers, so weights on the left are unpacked there
and pass through shared memory only once.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import INT8, QuantFormat
from ...types import LinearWeight
from .common import MOST_REGISTERS, OPTIONS, dot, is_data_centre_card
from .unpack import format_of, load_group, load_mxfp4, load_weights

MOST_FLAT_ROWS = 32
"""Up to this many rows, a product is bound by reading its weights, and gets flat, deep tiles."""
_GROUPED_FORMATS = (INT8, QuantFormat("e4m3", 8, INT8.group))


class Tiling(NamedTuple):
    loop: Literal["dense", "decoded", "grouped", "scaled", "unpacked"]
    """The first four have the weights on the left: as they are, decoded from any format, as codes
    whose sums are scaled group by group, or through `tl.dot_scaled`. The last has them on the
    right, in any format."""
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int
    registers: int | None = None
    """For `maxnreg`. Set, it leaves room for fewer programs, so only tilings that spill have it."""

    def constants(self, matrix: LinearWeight) -> dict[str, object]:
        """The constants of a kernel that calls `product`, and the options of its launch."""
        return {
            "LOOP": self.loop,
            "FORMAT": format_of(matrix),
            "INPUTS": matrix.in_features,
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_INPUTS": self.inputs,
            "STAGES": self.stages,
            "num_warps": self.warps,
            "maxnreg": self.registers,
            **OPTIONS,
        }


def choose_tiling(matrix: LinearWeight, dtype: torch.dtype, flat: bool) -> Tiling:
    if dtype.itemsize > 2:  # Without tensor cores, larger tiles do not fit in registers.
        return Tiling("unpacked", 16, 32, 32, 3, 4)
    if matrix.format is None:
        if flat:
            return Tiling("dense", 16, 64, 128, 3, 4)
        return Tiling("dense", 128, 128, 64, 3, 4 if is_data_centre_card() else 8)
    if matrix.format in _GROUPED_FORMATS:
        if not flat:
            return Tiling("grouped", 64, 64, 128, 3, 4, MOST_REGISTERS)
        # The loop reads whole blocks, so a block may not have a group past the last.
        groups = triton.cdiv(matrix.in_features, INT8.group)
        return Tiling("grouped", 16, 64, 128 if groups % 2 else 256, 3, 4)
    if format_of(matrix).kind != "mxfp4":
        if not flat:
            return Tiling("unpacked", 64, 64, 128, 3, 4)
        # With four warps, Hopper would multiply them as one, and `_deal` would not suit it.
        # With more rows, registers spill.
        return Tiling("decoded", 16, 32, 256, 3, 2)
    if not flat:  # On tall tiles, `tl.dot_scaled` is the slower.
        return Tiling("unpacked", 64, 64, 64, 3, 4)
    # float16 cannot hold every scale.
    if dtype == torch.bfloat16 and _has_dot_scaled():
        return Tiling("scaled", 16, 32, 256, 4, 2)
    return Tiling("unpacked", 16, 32, 256, 3, 4)


def _has_dot_scaled() -> bool:
    """Older interpreters lack it."""
    if not triton.knobs.runtime.interpret:
        return True
    from triton.runtime.interpreter import InterpreterBuilder

    return hasattr(InterpreterBuilder, "create_dot_scaled")


@triton.jit
def product(
    x_rows, live, data, scales, output, begin, end,
    LOOP: tl.constexpr, FORMAT: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`[outputs, rows]`, summed over the inputs from `begin` to `end`, in whole blocks.

    `x_rows` points at the start of each row, and `live` is their mask. Every `output` must exist.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    GROUP: tl.constexpr = FORMAT.group
    output = output.to(tl.int64)
    total = tl.zeros([output.shape[0], x_rows.shape[0]], tl.float32)
    if LOOP == "unpacked":
        total = tl.trans(total)
    for first in tl.range(begin, end, BLOCK, num_stages=STAGES):
        first = tl.multiple_of(first, BLOCK)
        if LOOP == "dense":
            weights = load_weights(data, scales, output, first, FORMAT, INPUTS, BLOCK)
            total = dot(weights, _load_inputs(x_rows, live, first, INPUTS, BLOCK), total)
        elif LOOP == "decoded":
            weights = load_weights(data, scales, output, first, FORMAT, INPUTS, BLOCK).to(dtype)
            inputs = _load_columns(x_rows, live, first + _dealt_order(BLOCK), INPUTS, BLOCK)
            total = dot(_deal(weights), inputs, total)
        elif LOOP == "grouped":
            for group in tl.static_range(BLOCK // GROUP):
                start = first + group * GROUP
                codes, scale = load_group(data, scales, output, start, dtype, FORMAT, INPUTS)
                inputs = _load_inputs(x_rows, live, start, INPUTS, GROUP)
                total += dot(codes, inputs, None) * scale[:, None]
        elif LOOP == "scaled":
            pairs, exponents = load_mxfp4(data, scales, output, first, GROUP, INPUTS, BLOCK)
            inputs = _load_inputs(x_rows, live, first, INPUTS, BLOCK)
            total = tl.dot_scaled(
                pairs, exponents, "e2m1", inputs, None, "bf16", total, fast_math=True
            )
        else:
            inputs = tl.trans(_load_inputs(x_rows, live, first, INPUTS, BLOCK))
            weights = load_weights(data, scales, output, first, FORMAT, INPUTS, BLOCK)
            total = dot(inputs, tl.trans(weights.to(dtype)), total)
    return tl.trans(total) if LOOP == "unpacked" else total


@triton.jit
def _deal(weights):
    """Reorder the inputs of `[outputs, inputs]` as `_dealt_order` does. No value moves.

    Of each 16 inputs of a product, four threads take four each. In this order a thread's inputs are
    runs of 32, which are whole words of codes and share their scales.
    """
    runs = tl.reshape(weights, [weights.shape[0], weights.shape[1] // 32, 8, 4])
    return tl.reshape(tl.permute(runs, [0, 2, 1, 3]), weights.shape)


@triton.jit
def _dealt_order(BLOCK: tl.constexpr):
    place = tl.arange(0, BLOCK)
    RUNS: tl.constexpr = BLOCK // 32
    order = place // 4 % RUNS * 32 + place // (4 * RUNS) * 4 + place % 4
    return tl.max_contiguous(tl.multiple_of(order, 4), 4)


@triton.jit
def _load_inputs(x_rows, live, first, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    return _load_columns(x_rows, live, first + tl.arange(0, BLOCK), INPUTS, BLOCK)


@triton.jit
def _load_columns(x_rows, live, column, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """`[BLOCK, rows]`, for the columns of one block."""
    mask = live[None, :]
    if INPUTS % BLOCK != 0:
        mask &= column[:, None] < INPUTS
    return tl.load(x_rows[None, :] + column[:, None], mask=mask, other=0.0)
