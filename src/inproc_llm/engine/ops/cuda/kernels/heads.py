# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The operations of trained drafting heads. Each finds its sequences on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout as rt
from .common import INFINITY, OPTIONS, PAGE
from .request_table import DRAFT_LANES, span

_BLOCK = tl.constexpr(256)
_TOKENS = tl.constexpr(2048)


def spread_logits(logits: Tensor, bias: Tensor | None, columns: Tensor | None) -> Tensor:
    rows, width = logits.shape
    vocab_size = width if columns is None else len(columns)
    out = logits.new_empty(rows, vocab_size)
    grid = (rows, triton.cdiv(vocab_size, _TOKENS.value))
    _spread_kernel[grid](logits, bias, columns, out, width, vocab_size, **OPTIONS)
    return out


@triton.jit
def _spread_kernel(logits, bias, columns, out, WIDTH: tl.constexpr, VOCAB: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)
    column = tl.where(token < VOCAB, token, -1)
    if columns is not None:
        column = tl.load(columns + token, mask=token < VOCAB, other=-1)
    total = tl.load(logits + row * WIDTH + column, mask=column >= 0, other=0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + row * WIDTH + column, mask=column >= 0, other=0).to(tl.float32)
    total = tl.where(column >= 0, total, -INFINITY)
    tl.store(out + row * VOCAB + token, total.to(out.dtype.element_ty), mask=token < VOCAB)


@triton.jit
def _clear_padding(vector, used_rows, rows):
    """Every program takes a share of the rows that no sequence has."""
    lane = tl.arange(0, _BLOCK)
    for first in range(used_rows + tl.program_id(0) * _BLOCK, rows, tl.num_programs(0) * _BLOCK):
        tl.store(vector + first + lane, 0, mask=first + lane < rows)


@triton.jit
def _place_rows(state, position, live, positions, slot_mapping):
    page = tl.load(state + rt.PAGE_TABLE + position // PAGE, mask=live, other=0)
    tl.store(positions, position, mask=live)
    tl.store(slot_mapping, page * PAGE + position % PAGE, mask=live)


@triton.jit
def _count_used(slots, SEQS: tl.constexpr):
    count = 0
    for first in range(0, SEQS, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        count += tl.sum((tl.load(slots + index, mask=index < SEQS, other=0) != 0).to(tl.int32), 0)
    return count


def prepare_context(
    prompt_ids: Tensor, verified: Tensor, schedule: Tensor, table: Tensor, ends: Tensor
) -> tuple[Tensor, ...]:
    results, width = tuple(torch.empty_like(prompt_ids) for _ in range(3)), schedule.shape[1]
    _context_kernel[(width - 1,)](
        *(prompt_ids, verified, schedule, table, ends, *results),
        *(len(prompt_ids), width, table.shape[1]),
        **OPTIONS,
    )
    return results


@triton.jit(do_not_specialize=["rows"])
def _context_kernel(
    prompt_ids, verified, schedule, table, ends, next_ids, positions, slot_mapping, rows,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    index, place = tl.program_id(0), tl.arange(0, DRAFT_LANES)
    used_rows = tl.load(schedule + rt.QUERY_START_LOC * WIDTH + WIDTH - 1)
    _clear_padding(next_ids, used_rows, rows)
    _clear_padding(positions, used_rows, rows)
    _clear_padding(slot_mapping, used_rows, rows)
    first_row, count = span(schedule, rt.QUERY_START_LOC, index, WIDTH)
    if count == 0:
        return
    first_logits, num_logits = span(schedule, rt.LOGITS_START_LOC, index, WIDTH)
    slot = tl.load(schedule + rt.SLOTS * WIDTH + index).to(tl.int64)
    start = tl.load(schedule + rt.STARTS * WIDTH + index)
    state = table + slot * COLUMNS
    tokens = tl.load(verified + first_logits + place, mask=place < num_logits, other=rt.REJECTED)
    end = tl.where(start >= 0, count, tl.sum((tokens != rt.REJECTED).to(tl.int32), 0)) - 1
    first_position = tl.where(start >= 0, start, tl.load(state + rt.POSITION) - end - 2)
    tl.store(ends + slot, first_row + end)
    last_token = tl.load(state + rt.LAST_TOKEN)
    from_prompt, from_step = tl.where(start >= 0, end, 0), tl.where(start < 0, end, 0)
    for first in range(0, count, _BLOCK):
        own = first + tl.arange(0, _BLOCK)
        row, live = first_row + own, own < count
        token = tl.load(prompt_ids + row + 1, mask=own < from_prompt, other=0)
        token += tl.load(verified + first_logits + own, mask=own < from_step, other=0)
        tl.store(next_ids + row, tl.where(own == end, last_token, token), mask=live)
        _place_rows(state, first_position + own, live, positions + row, slot_mapping + row)


def prepare_pass(
    like: Tensor,
    slots: Tensor,
    table: Tensor,
    ends: Tensor,
    block_size: int,
    mask_token: int,
    lag: int,
) -> tuple[Tensor, ...]:
    rows, seqs = len(like), len(slots)
    results = tuple(like.new_empty(size) for size in (rows, rows, rows, rows, seqs + 1, seqs, seqs))
    _pass_kernel[(seqs,)](
        *(slots, table, ends, *results, rows),
        *(seqs, table.shape[1], block_size, mask_token, lag),
        **OPTIONS,
    )
    return results


@triton.jit(do_not_specialize=["rows"])
def _pass_kernel(
    slots, table, ends, token_ids, positions, slot_mapping, state_rows, query_start_loc, seq_lens,
    kv_indptr, rows, SEQS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    MASK_TOKEN: tl.constexpr, LAG: tl.constexpr,
):  # fmt: skip
    index, own, used = tl.program_id(0), tl.arange(0, DRAFT_LANES), _count_used(slots, SEQS)
    _clear_padding(token_ids, used * BLOCK_SIZE, rows)
    _clear_padding(positions, used * BLOCK_SIZE, rows)
    _clear_padding(slot_mapping, used * BLOCK_SIZE, rows)
    _clear_padding(state_rows, used * BLOCK_SIZE, rows)
    slot = tl.load(slots + index)
    state = table + slot.to(tl.int64) * COLUMNS
    drafted = tl.load(state + rt.DRAFT_INDEX)
    first = tl.load(state + rt.POSITION) - 1 + drafted - LAG
    tl.store(query_start_loc, 0, mask=index == 0)
    tl.store(query_start_loc + index + 1, tl.minimum(index + 1, used) * BLOCK_SIZE)
    tl.store(seq_lens + index, tl.where(index < used, first + BLOCK_SIZE, 0))
    tl.store(kv_indptr + index, tl.where(index < used, slot * COLUMNS + rt.PAGE_TABLE, 0))
    row, live = index * BLOCK_SIZE + own, own < tl.where(index < used, BLOCK_SIZE, 0)
    newest = tl.load(state + rt.LAST_TOKEN + drafted)
    tl.store(token_ids + row, tl.where(own == 0, newest, MASK_TOKEN), mask=live)
    state_row = tl.where(drafted > 0, index, SEQS + tl.load(ends + slot))
    tl.store(state_rows + row, state_row + tl.zeros_like(own), mask=live)
    _place_rows(state, first + own, live, positions + row, slot_mapping + row)


def prepare_picks(
    like: Tensor, slots: Tensor, table: Tensor, places: int, block_size: int
) -> tuple[Tensor, ...]:
    settings = like.new_empty(len(like), rt.SAMPLE_ROW_WORDS.value)
    results = (settings, *(torch.empty_like(like) for _ in range(3)))
    _picks_kernel[(len(like),)](
        slots, table, *results, len(slots), table.shape[1], places, block_size, **OPTIONS
    )
    return results


@triton.jit
def _picks_kernel(
    slots, table, settings, newest, block_rows, pick_rows,
    SEQS: tl.constexpr, COLUMNS: tl.constexpr, PLACES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    row, word, used = tl.program_id(0), tl.arange(0, rt.SAMPLE_ROW_WORDS), _count_used(slots, SEQS)
    live, index = row < PLACES * used, row % tl.maximum(used, 1)
    state = table + tl.load(slots + index).to(tl.int64) * COLUMNS
    drafted = tl.load(state + rt.DRAFT_INDEX)
    place = drafted + row // tl.maximum(used, 1)
    words = tl.load(state + word)
    words = tl.where(word == rt.POSITION, words + place, words)
    words = tl.where(word == rt.DRAFT_INDEX, place, words)
    words = tl.where((word == rt.FLAGS) | (word == rt.NUM_LOGPROBS), 0, words)
    padding = tl.where(word == rt.NUM_LOGPROBS, -1, 0)
    tl.store(settings + row * rt.SAMPLE_ROW_WORDS + word, tl.where(live, words, padding))
    tl.store(newest + row, tl.where(live, tl.load(state + rt.LAST_TOKEN + drafted), 0))
    tl.store(block_rows + row, tl.where(live, index * BLOCK_SIZE + place, 0))
    tl.store(pick_rows + row, tl.where(live, place * used + index, 0))
