# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A tile of weights in float32, from codes and scales in any format.

Triton unpacks in the very registers from which the tensor cores take their operand, but only if
there is nothing between the loads and the product but views, constants and operations on single
values. So fields are parted with joins, and never with a vector of shifts. A test reads the
compiled loop, since a small change can send the weights through shared memory instead.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ...formats import BLOCK_SIZE

# The interpreter runs no assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def decode(
    data, scales, output, first, FORMAT: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """`[outputs, BLOCK]`, with arguments as in `unpack.py`."""
    BITS: tl.constexpr = 8 if FORMAT.bits == 8 else 4
    HIGH_BITS: tl.constexpr = FORMAT.bits - BITS
    LOW: tl.constexpr = (INPUTS * BITS + 7) // 8
    HIGH: tl.constexpr = (INPUTS * HIGH_BITS + 7) // 8
    UNIT: tl.constexpr = 32 if LOW % 4 == 0 and HIGH % 4 == 0 else 8
    words = _load_words(data, output, first, LOW + HIGH, 0, LOW, BITS, UNIT, BLOCK)
    if FORMAT.kind == "e4m3":
        values = e4m3(_fields(words, UNIT, 8).to(tl.uint8)).to(tl.float32)
    elif FORMAT.kind == "table":
        values = _look_up(_fields(words, UNIT, 4), FORMAT)
    else:
        high = None
        if HIGH_BITS > 0:
            high = _load_words(data, output, first, LOW + HIGH, LOW, HIGH, HIGH_BITS, UNIT, BLOCK)
        values = _integers(words ^ 0x80808080 if BITS == 8 else words, high, FORMAT, UNIT, BITS)
    factors = _load_factors(scales[0], scales[2], output, first, FORMAT, INPUTS, BLOCK)
    weights = values * _repeat(factors, BLOCK)
    if FORMAT.offset == "zero_point":
        zeros = _load_each(scales[1], output, first, FORMAT.group, INPUTS, BLOCK)
        weights += _repeat(-factors * zeros.to(tl.float32), BLOCK)
    elif FORMAT.offset == "minimum":
        minimums = _load_factors(scales[1], scales[3], output, first, FORMAT, INPUTS, BLOCK)
        weights += _repeat(minimums, BLOCK)
    return weights


@triton.jit
def _load_words(
    data, output, first, STRIDE: tl.constexpr, START: tl.constexpr, LENGTH: tl.constexpr,
    BITS: tl.constexpr, UNIT: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    """The words, of `UNIT` bits, that hold `COUNT` fields of `BITS` from field `first` on.

    An output has `STRIDE` bytes, of which the fields are `LENGTH` from `START` on.
    """
    BYTES: tl.constexpr = UNIT // 8
    words = data.to(tl.pointer_type(tl.uint32 if UNIT == 32 else tl.uint8)) + START // BYTES
    return _load_units(
        words, output, first // COUNT, STRIDE // BYTES, LENGTH // BYTES, COUNT * BITS // UNIT
    ).to(tl.uint32)


@triton.jit
def _load_units(
    units, output, tile, STRIDE: tl.constexpr, LENGTH: tl.constexpr, COUNT: tl.constexpr
):
    """`[outputs, COUNT]`: one tile of the `LENGTH` units that each output has."""
    unit = (tile * COUNT + tl.arange(0, COUNT))[None, :]
    pointers = units + output[:, None] * STRIDE + unit
    if LENGTH % COUNT == 0:
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, mask=unit < LENGTH, other=0)
    return loaded


@triton.jit
def _fields(words, UNIT: tl.constexpr, BITS: tl.constexpr):
    """Each word's fields, the lowest first. Above a field's bits lie those of the later ones."""
    for halving in tl.static_range(1, 6):
        if UNIT >> halving >= BITS:
            words = tl.interleave(words, words >> (UNIT >> halving))
    return words


@triton.jit
def _integers(words, high, FORMAT: tl.constexpr, UNIT: tl.constexpr, BITS: tl.constexpr):
    """The value of each code, whose low `BITS` are in `words` and whose others are in `high`."""
    IN_PART: tl.constexpr = (16 if UNIT == 32 else 8) // BITS
    parts = _fields(words, UNIT, IN_PART * BITS)
    if high is not None:
        high = _fields(high, UNIT, IN_PART * (FORMAT.bits - BITS))
    values = _integer(parts, high, 0, FORMAT, BITS)
    if IN_PART == 2:
        values = tl.interleave(values, _integer(parts, high, 1, FORMAT, BITS))
    elif IN_PART == 4:
        odd = _integer(parts, high, 1, FORMAT, BITS), _integer(parts, high, 3, FORMAT, BITS)
        even = tl.interleave(values, _integer(parts, high, 2, FORMAT, BITS))
        values = tl.interleave(even, tl.interleave(odd[0], odd[1]))
    return values


@triton.jit
def _integer(parts, high, PLACE: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr):
    """One code of each part, with neither a shift nor a conversion, which is slow.

    The code stays where it is, in the fraction of the power of two that makes its lowest bit a 1.
    """
    LOWEST: tl.constexpr = PLACE * BITS
    power = tl.full(parts.shape, 127 + 23 - LOWEST << 23, tl.uint32)
    bits = _insert(parts, 2**BITS - 1 << LOWEST, power)
    if high is not None:
        HIGH_BITS: tl.constexpr = FORMAT.bits - BITS
        moved = high << LOWEST + BITS - PLACE * HIGH_BITS
        bits = _insert(moved, 2**HIGH_BITS - 1 << LOWEST + BITS, bits)
    MIDDLE: tl.constexpr = 2 ** (FORMAT.bits - 1) if FORMAT.offset == "" else 0
    return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - LOWEST) + MIDDLE)


@triton.jit
def _insert(bits, MASK: tl.constexpr, others):
    """The assembler would make two instructions of this."""
    if INTERPRETED:
        result = bits & MASK | others
    else:
        result = tl.inline_asm_elementwise(
            f"lop3.b32 $0, $1, {MASK}, $2, 0xea;", "=r,r,r",
            [bits, others], dtype=tl.uint32, is_pure=True, pack=1,
        )  # fmt: skip
    return result


@triton.jit
def e4m3(codes):
    """From the bytes of 8-bit floats to float16. Before compute capability 8.9 there are none."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # In float16's sign, lowest exponent bits and highest fraction bits, it is 256 too small.
        signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
        values = (signed << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def _look_up(codes, FORMAT: tl.constexpr):
    """The entries of the codes' lowest four bits.

    Each lane of a warp holds the entry of its own number, and a code is the lane to take it from.
    """
    if INTERPRETED:
        values = tl.zeros(codes.shape, tl.int32)
        for code in tl.static_range(16):
            values = tl.where(codes & 15 == code, FORMAT.table[code], values)
    else:
        values = tl.inline_asm_elementwise(
            _look_up_assembly(FORMAT), "=r,r", [codes], dtype=tl.int32, is_pure=True, pack=1
        )
    return values.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _look_up_assembly(format):
    """The assembler moves all but the shuffle out of the loop."""
    choices = "".join(
        f"setp.eq.u32 p, n, {code}; selp.b32 e, {entry}, e, p; "
        for code, entry in enumerate(format.table)
    )
    return (
        "{ .reg .b32 n, e; .reg .pred p; mov.u32 n, %laneid; and.b32 n, n, 15; mov.b32 e, 0; "
        f"{choices}shfl.sync.idx.b32 $0, e, $1, 31, -1; }}"
    )


@triton.jit
def _load_factors(
    groups, blocks, output, first, FORMAT: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """In float32, each of the tile's groups' scale, or its minimum."""
    stored = _load_each(groups, output, first, FORMAT.group, INPUTS, BLOCK)
    if FORMAT.scale == "exponent":
        factors = (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif FORMAT.scale == "e4m3":
        factors = e4m3(stored).to(tl.float32)
    else:
        factors = stored.to(tl.float32)
    if blocks is not None:
        tl.static_assert(BLOCK <= _BLOCK_SIZE)
        factors *= _load_each(blocks, output, first, _BLOCK_SIZE, INPUTS, BLOCK).to(tl.float32)
    return factors


@triton.jit
def _load_each(items, output, first, SPAN: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """The tile's part of a tensor that has an item for each `SPAN` inputs.

    Only whole words are fetched ahead of their use. So where a tile has too few items to give a
    thread one, each comes within its word, by one load for each place that it could have there.
    """
    dtype: tl.constexpr = items.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    IN_WORD: tl.constexpr = 32 // BITS
    LENGTH: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    COUNT: tl.constexpr = (BLOCK + SPAN - 1) // SPAN
    if IN_WORD == 1 or (COUNT % 4 == 0 and LENGTH % IN_WORD == 0):
        found = _load_units(items, output, first // SPAN // COUNT, LENGTH, LENGTH, COUNT)
    else:
        item = (first // SPAN + tl.arange(0, COUNT))[None, :]
        place = output[:, None] * LENGTH + item
        pointers = items.to(tl.pointer_type(tl.uint32)) + (place >> IN_WORD // 2)
        fields = tl.zeros(place.shape, tl.uint32)
        for field in tl.static_range(IN_WORD):
            is_there = (place & IN_WORD - 1 == field) & (item < LENGTH)
            fields |= tl.load(pointers, mask=is_there, other=0) >> field * BITS
        found = fields.to(tl.uint8 if BITS == 8 else tl.uint16).to(dtype, bitcast=True)
    return found


@triton.jit
def _repeat(groups, BLOCK: tl.constexpr):
    """From a value for each group to one for each input."""
    OUTPUTS: tl.constexpr = groups.shape[0]
    COUNT: tl.constexpr = groups.shape[1]
    repeated = tl.broadcast_to(groups[:, :, None], [OUTPUTS, COUNT, BLOCK // COUNT])
    return tl.reshape(repeated, [OUTPUTS, BLOCK])
