# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Each row's LoRA adapter, added in two launches: shrink, `x @ A.T`, and expand, by `B`.

A tile has rows of one slot. As many are launched as any mixture could need, and each finds its
rows and its matrices in tensors, so that one graph serves every mixture. With few rows, several
programs share a tile's inputs. Their sums are kept apart, and expand adds them in a fixed order.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import LORA_ALIGNMENT, LORA_ENTRY_WORDS, MAX_LORA_PARTS, LoraEntry, LoraSlots
from .chain import chaining, wait_for_inputs
from .common import MOST_REGISTERS, OPTIONS, dot, load_wide

MOST_SPLIT_ROWS = 256
"""Up to this many rows, several programs share the inputs of each tile."""
_MOST_SPLITS = tl.constexpr(16)
_BLOCK_ROWS = tl.constexpr(16)
_BLOCK_OUTPUTS = tl.constexpr(128)
_ALIGNMENT = tl.constexpr(LORA_ALIGNMENT)
_ENTRY_WORDS = tl.constexpr(LORA_ENTRY_WORDS)
_RANK, _SCALE, _A, _B, _VECTORS = (tl.constexpr(word) for word in range(len(LoraEntry._fields)))
# Nothing is compiled for these. `starts` and `members` may lie anywhere in a step's layout.
_VARYING = ["starts", "members", "rows", "num_slots", "num_parts", "first_part", "splits"]


def lora_add(
    y: Tensor, x: Tensor, slots: LoraSlots, first_part: int, widths: Sequence[int]
) -> None:
    (rows, inputs), (num_slots, num_parts, _) = x.shape, slots.table.shape
    # Without tensor cores, larger tiles do not fit in registers.
    most_ranks, block_inputs = (32, 256) if x.itemsize == 2 else (16, 64)
    block_ranks = min(max(triton.next_power_of_2(slots.max_rank), 16), most_ranks)
    rank_tiles = max(triton.cdiv(slots.max_rank, block_ranks), 1)
    wanted = _MOST_SPLITS.value if rows <= MOST_SPLIT_ROWS else 1
    share = triton.cdiv(inputs, wanted * block_inputs) * block_inputs
    splits = triton.cdiv(inputs, share)
    sums = x.new_empty(splits, rows, len(widths), rank_tiles * block_ranks, dtype=torch.float32)
    row_tiles = min(rows, num_slots + rows // _BLOCK_ROWS.value)
    shared = (
        *(sums, slots.weights, slots.table, slots.starts, slots.rows, slots.weights.shape[1]),
        *(rows, num_slots, num_parts, first_part, splits),
        *(triton.next_power_of_2(num_slots), len(widths), rank_tiles, block_ranks),
    )
    _shrink_kernel[row_tiles, len(widths) * rank_tiles, splits](
        x, share, *shared, inputs, block_inputs, **OPTIONS, **chaining()
    )
    output_tiles = sum(triton.cdiv(width, _BLOCK_OUTPUTS.value) for width in widths)
    _expand_kernel[row_tiles, output_tiles](
        *(y, slots.vectors, slots.vectors.shape[1], *shared),
        *(*widths, *[0] * (MAX_LORA_PARTS - len(widths))),
        maxnreg=MOST_REGISTERS,
        **OPTIONS,
        **chaining(),
    )


@triton.jit
def _find_tile(starts, members, num_slots, BLOCK_SLOTS: tl.constexpr):
    """This program's slot, whether its tile has rows, and those rows with their mask."""
    index = tl.arange(0, BLOCK_SLOTS)
    begins = tl.load(starts + index, mask=index < num_slots, other=0)
    ends = tl.load(starts + index + 1, mask=index < num_slots, other=0)
    tiles = tl.cdiv(ends - begins, _BLOCK_ROWS)
    earlier = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    is_own = (earlier >= 0) & (earlier < tiles)
    first = tl.sum(tl.where(is_own, begins + earlier * _BLOCK_ROWS, 0), 0)
    end = tl.sum(tl.where(is_own, ends, 0), 0)
    place = first + tl.arange(0, _BLOCK_ROWS)
    row = tl.load(members + place, mask=place < end, other=0).to(tl.int64)
    return tl.sum(tl.where(is_own, index, 0), 0).to(tl.int64), first < end, row, place < end


@triton.jit(do_not_specialize=_VARYING)
def _shrink_kernel(
    x, share, sums, weights, table, starts, members, length,
    rows, num_slots, num_parts, first_part, splits,
    BLOCK_SLOTS: tl.constexpr, PARTS: tl.constexpr, RANK_TILES: tl.constexpr,
    BLOCK_RANKS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    slot, has_rows, row, live = _find_tile(starts, members, num_slots, BLOCK_SLOTS)
    part, first_rank = tl.program_id(1) // RANK_TILES, tl.program_id(1) % RANK_TILES * BLOCK_RANKS
    entry = table + (slot * num_parts + first_part + part) * _ENTRY_WORDS
    rank = tl.load(entry + _RANK, mask=has_rows, other=0)
    a = weights + slot * length + tl.multiple_of(tl.load(entry + _A), _ALIGNMENT)
    wait_for_inputs(CHAINED)
    if first_rank >= rank:
        return
    split, own = tl.program_id(2), first_rank + tl.arange(0, BLOCK_RANKS)
    total = tl.zeros([_BLOCK_ROWS, BLOCK_RANKS], tl.float32)
    for first in range(split * share, tl.minimum(split * share + share, INPUTS), BLOCK_INPUTS):
        column = tl.multiple_of(first, BLOCK_INPUTS) + tl.arange(0, BLOCK_INPUTS)
        inside = column < INPUTS
        left = tl.load(x + row[:, None] * INPUTS + column, live[:, None] & inside, 0.0)
        right = tl.load(a + own * INPUTS + column[:, None], (own < rank) & inside[:, None], 0.0)
        total = dot(left, right.to(left.dtype), total)
    places = ((split * rows + row[:, None]) * PARTS + part) * (RANK_TILES * BLOCK_RANKS) + own
    tl.store(sums + places, total, mask=live[:, None])


@triton.jit(do_not_specialize=[*_VARYING, "vectors_length"])
def _expand_kernel(
    y, vectors, vectors_length, sums, weights, table, starts, members, length,
    rows, num_slots, num_parts, first_part, splits,
    BLOCK_SLOTS: tl.constexpr, PARTS: tl.constexpr, RANK_TILES: tl.constexpr,
    BLOCK_RANKS: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """`FIRST` to `THIRD` are the parts' widths. No tile of outputs crosses from one to the next."""
    slot, has_rows, row, live = _find_tile(starts, members, num_slots, BLOCK_SLOTS)
    part, begin, width, column = _find_outputs(FIRST, SECOND, THIRD)
    entry = table + (slot * num_parts + first_part + part) * _ENTRY_WORDS
    rank = tl.load(entry + _RANK, mask=has_rows, other=0)
    scale = tl.load(entry + _SCALE).to(tl.float32, bitcast=True)
    b = weights + slot * length + tl.multiple_of(tl.load(entry + _B), _ALIGNMENT)
    gains = tl.load(entry + _VECTORS)
    wait_for_inputs(CHAINED)
    if rank == 0:
        return
    inside = column < width
    outputs = y + row[:, None] * (FIRST + SECOND + THIRD) + begin + column
    base = load_wide(outputs, live[:, None] & inside)
    RANKS: tl.constexpr = RANK_TILES * BLOCK_RANKS
    split = tl.arange(0, _MOST_SPLITS)[:, None, None]
    total = tl.zeros([_BLOCK_ROWS, _BLOCK_OUTPUTS], tl.float32)
    for first in tl.range(0, rank, BLOCK_RANKS, num_stages=1):
        own = first + tl.arange(0, BLOCK_RANKS)
        right = tl.load(b + own[:, None] * width + column, (own < rank)[:, None] & inside, 0.0)
        parts = sums + ((split * rows + row[None, :, None]) * PARTS + part) * RANKS
        is_there = (split < splits) & live[None, :, None]
        left = tl.sum(tl.load(parts + own[None, None, :], is_there, 0.0), 0)
        total = dot(left.to(y.dtype.element_ty), right.to(y.dtype.element_ty), total)
    total = base + scale * total
    if gains >= 0:
        own_gains = vectors + slot * vectors_length + gains + column
        total = total * load_wide(own_gains, inside) + load_wide(own_gains + width, inside)
    tl.store(outputs, total, mask=live[:, None] & inside)


@triton.jit
def _find_outputs(FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr):
    """This program's part, where that begins in a row, its width, and the columns within it."""
    ONE: tl.constexpr = (FIRST + _BLOCK_OUTPUTS - 1) // _BLOCK_OUTPUTS
    TWO: tl.constexpr = ONE + (SECOND + _BLOCK_OUTPUTS - 1) // _BLOCK_OUTPUTS
    tile = tl.program_id(1)
    part = tl.where(tile < ONE, 0, tl.where(tile < TWO, 1, 2))
    begin = tl.where(tile < ONE, 0, tl.where(tile < TWO, FIRST, FIRST + SECOND))
    width = tl.where(tile < ONE, FIRST, tl.where(tile < TWO, SECOND, THIRD))
    tile -= tl.where(tile < ONE, 0, tl.where(tile < TWO, ONE, TWO))
    return part, begin, width, tile * _BLOCK_OUTPUTS + tl.arange(0, _BLOCK_OUTPUTS)
