# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Tiles of a matrix's weights in each format, with zeros past its last input.

`output` is a vector of the matrix's outputs, all of which exist, in 64 bits. `first` is the tile's
first input, a multiple of `BLOCK`.
"""

import triton
import triton.language as tl

# The interpreter's conversion of integers to bfloat16 is silently wrong.
_THROUGH_FLOAT32 = tl.constexpr(triton.knobs.runtime.interpret)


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
    return pairs, load_items(scales, output, first // GROUP, INPUTS // GROUP, BLOCK // GROUP)


@triton.jit
def load_group(
    data, scales, output, first, dtype: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr
):
    """One group's int8 codes, which `dtype` holds exactly, and each output's scale for them."""
    codes = load_items(data, output, first, INPUTS, GROUP)
    if _THROUGH_FLOAT32:
        codes = codes.to(tl.float32)
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    return codes.to(dtype), tl.load(scales + output * GROUPS + first // GROUP)


@triton.jit
def load_weights(
    data, scales, output, first,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The weights themselves, in float32 if they were quantised. Every format must be here."""
    IN_TILE: tl.constexpr = (BLOCK + GROUP - 1) // GROUP
    if FORMAT == "mxfp4":
        pairs, exponents = load_mxfp4(data, scales, output, first, GROUP, INPUTS, BLOCK)
        codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
        # In float16's sign, lowest exponent bits and highest fraction bit, E2M1 is 2**14 too small.
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
        weights = halves.to(tl.float32) * 2.0**14
        factors = (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    else:
        weights = load_items(data, output, first, INPUTS, BLOCK)
        if FORMAT == "int8":
            GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
            factors = load_items(scales, output, first // GROUP, GROUPS, IN_TILE)
    if FORMAT != "dense":
        grouped = tl.reshape(weights.to(tl.float32), [output.shape[0], IN_TILE, BLOCK // IN_TILE])
        weights = tl.reshape(grouped * factors[:, :, None], [output.shape[0], BLOCK])
    return weights
