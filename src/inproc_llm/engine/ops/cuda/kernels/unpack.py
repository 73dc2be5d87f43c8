# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Tiles of a matrix's weights in each format. Past its last input they are finite.

`output` is a vector of the matrix's outputs, all of which exist, in 64 bits. `first` is the tile's
first input, a multiple of `BLOCK`. `scales` has the four tensors of `Scales`.
"""

from array import array
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import MXFP4
from ...types import LinearWeight
from .decode import INTERPRETED, decode, e4m3


class Format(NamedTuple):
    """A matrix's `QuantFormat` as a kernel's constant."""

    kind: str
    bits: int = 16
    group: int = 1
    offset: str = ""
    scale: str = ""
    """`"e4m3"` or `"exponent"` for scales that are given as bytes."""
    table: tuple[int, ...] = ()
    """The bits of its entries, in float32."""


def format_of(matrix: LinearWeight) -> Format:
    format = matrix.format
    if format is None:
        return Format("dense")
    if format == MXFP4 and matrix.in_features % format.group == 0:
        return Format("mxfp4", format.bits, format.group)
    scale = {torch.float8_e4m3fn: "e4m3", torch.uint8: "exponent"}.get(format.scale_dtype, "")
    table = tuple(array("i", array("f", format.table).tobytes()))
    return Format(format.kind, format.bits, format.group, format.offset or "", scale, table)


def scales_of(matrix: LinearWeight) -> tuple[Tensor | None, ...] | None:
    """8-bit floats go as bytes, because not every card has their type."""
    if matrix.scales is None:
        return None
    return tuple(
        x.view(torch.uint8) if x is not None and x.dtype == torch.float8_e4m3fn else x
        for x in matrix.scales
    )


@triton.jit
def load_items(data, output, first, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    """`[outputs, BLOCK]`, as they are stored, from a tensor with `LENGTH` items for each output."""
    item = (tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK))[None, :]
    pointers = data + output[:, None] * LENGTH + item
    if LENGTH % BLOCK == 0:
        items = tl.load(pointers)
    else:
        items = tl.load(pointers, mask=item < LENGTH, other=0)
    return items


@triton.jit
def load_mxfp4(
    data, scales, output, first, GROUP: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """The pairs of codes and their exponents, as `tl.dot_scaled` takes them."""
    pairs = load_items(data, output, first // 2, INPUTS // 2, BLOCK // 2)
    return pairs, load_items(scales[0], output, first // GROUP, INPUTS // GROUP, BLOCK // GROUP)


@triton.jit
def load_group(
    data, scales, output, first, dtype: tl.constexpr, FORMAT: tl.constexpr, INPUTS: tl.constexpr
):
    """One group's 8-bit codes, which `dtype` holds exactly, and each output's scale for them."""
    GROUP: tl.constexpr = FORMAT.group
    codes = load_items(data, output, first, INPUTS, GROUP)
    if FORMAT.kind == "e4m3":
        codes = e4m3(codes).to(tl.float32)  # Straight to bfloat16 takes a slower instruction.
    if INTERPRETED:  # Its conversion of integers to bfloat16 is silently wrong.
        codes = codes.to(tl.float32)
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    return codes.to(dtype), tl.load(scales[0] + output * GROUPS + first // GROUP)


@triton.jit
def load_weights(
    data, scales, output, first, FORMAT: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """The weights themselves, in float32 if they were quantised."""
    if FORMAT.kind == "dense":
        weights = load_items(data, output, first, INPUTS, BLOCK)
    elif FORMAT.kind == "mxfp4":
        weights = _load_mxfp4_weights(data, scales, output, first, FORMAT.group, INPUTS, BLOCK)
    else:
        weights = decode(data, scales, output, first, FORMAT, INPUTS, BLOCK)
    return weights


@triton.jit
def _load_mxfp4_weights(
    data, scales, output, first, GROUP: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    pairs, exponents = load_mxfp4(data, scales, output, first, GROUP, INPUTS, BLOCK)
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
    # In float16's sign, lowest exponent bits and highest fraction bit, E2M1 is 2**14 too small.
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
    weights = halves.to(tl.float32) * 2.0**14
    factors = (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    grouped = tl.reshape(weights, [output.shape[0], BLOCK // GROUP, GROUP])
    return tl.reshape(grouped * factors[:, :, None], [output.shape[0], BLOCK])
