# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The request table's operations. Each takes its amount of work from the device, not the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout as rt
from .common import INFINITY, OPTIONS, PAGE

_BLOCK = tl.constexpr(256)
_SCATTER_PROGRAMS = 8
_FILL_COLUMNS = tl.constexpr(2048)
DRAFT_LANES = tl.constexpr(triton.next_power_of_2(rt.MAX_DRAFT.value + 1))


def scatter(updates: Tensor, table: Tensor) -> None:
    _scatter_kernel[(_SCATTER_PROGRAMS,)](updates, table, table.shape[1], **OPTIONS)


@triton.jit
def _scatter_kernel(updates, table, COLUMNS: tl.constexpr):
    count = tl.load(updates)
    for first in range(tl.program_id(0) * _BLOCK, count, tl.num_programs(0) * _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        entry, live = updates + rt.LIST_START + 3 * index, index < count
        row = tl.load(entry, mask=live, other=0).to(tl.int64)
        column = tl.load(entry + 1, mask=live, other=0)
        tl.store(table + row * COLUMNS + column, tl.load(entry + 2, mask=live), mask=live)


def fill_rows(updates: Tensor, table: Tensor) -> None:
    columns = table.shape[1]
    _fill_kernel[(triton.cdiv(columns, _FILL_COLUMNS.value),)](updates, table, columns, **OPTIONS)


@triton.jit
def _fill_kernel(updates, table, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * _FILL_COLUMNS + tl.arange(0, _FILL_COLUMNS)
    for index in range(tl.load(updates)):
        entry = updates + rt.LIST_START + 2 * index
        row = tl.load(entry).to(tl.int64)
        tl.store(table + row * COLUMNS + column, tl.load(entry + 1), mask=column < COLUMNS)


@triton.jit
def span(schedule, ROW: tl.constexpr, index, WIDTH: tl.constexpr):
    """A sequence's first row and its number of rows, from one of the schedule's running totals."""
    first = tl.load(schedule + ROW * WIDTH + index)
    return first, tl.load(schedule + ROW * WIDTH + index + 1) - first


def prepare_inputs(
    prompt_ids: Tensor,
    schedule: Tensor,
    table: Tensor,
    logits_indices: Tensor,
    settings: Tensor,
    vocab_size: int,
) -> tuple[Tensor, ...]:
    width = schedule.shape[1]
    by_token = [torch.empty_like(prompt_ids) for _ in range(3)]
    by_sequence = [schedule.new_empty(width - 1) for _ in range(2)]
    _prepare_kernel[(width - 1,)](
        *(prompt_ids, schedule, table, *by_token, *by_sequence, logits_indices, settings),
        *(len(prompt_ids), len(logits_indices), vocab_size, width, table.shape[1]),
        **OPTIONS,
    )
    return *by_token, *by_sequence


@triton.jit(do_not_specialize=["rows", "max_logits", "vocab_size"])
def _prepare_kernel(
    prompt_ids, schedule, table, token_ids, positions, slot_mapping, seq_lens, kv_indptr,
    logits_indices, settings, rows, max_logits, vocab_size,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program lays out one sequence, and takes a share of the padding."""
    index, lane, word = tl.program_id(0), tl.arange(0, _BLOCK), tl.arange(0, rt.SAMPLE_ROW_WORDS)
    used_rows = tl.load(schedule + rt.QUERY_START_LOC * WIDTH + WIDTH - 1)
    for first in range(used_rows + index * _BLOCK, rows, (WIDTH - 1) * _BLOCK):
        tl.store(token_ids + first + lane, 0, mask=first + lane < rows)
        tl.store(positions + first + lane, 0, mask=first + lane < rows)
        tl.store(slot_mapping + first + lane, 0, mask=first + lane < rows)
    used_logits = tl.load(schedule + rt.LOGITS_START_LOC * WIDTH + WIDTH - 1)
    for spare in range(used_logits + index, max_logits, WIDTH - 1):
        tl.store(logits_indices + spare, 0)
        padding = tl.where(word == rt.NUM_LOGPROBS, -1, 0)
        tl.store(settings + spare * rt.SAMPLE_ROW_WORDS + word, padding)

    first_row, count = span(schedule, rt.QUERY_START_LOC, index, WIDTH)
    first_logits, num_logits = span(schedule, rt.LOGITS_START_LOC, index, WIDTH)
    slot = tl.where(count > 0, tl.load(schedule + rt.SLOTS * WIDTH + index), 0)
    start = tl.load(schedule + rt.STARTS * WIDTH + index)
    state = table + slot.to(tl.int64) * COLUMNS
    length = tl.load(state + rt.POSITION)
    offset = tl.where(start == rt.DRAFTING, tl.load(state + rt.DRAFT_INDEX) - 1, 0)
    first_position = tl.where(start >= 0, start, length - 1 + offset)
    tl.store(seq_lens + index, tl.where(count > 0, first_position + count, 0))
    tl.store(kv_indptr + index, tl.where(count > 0, slot * COLUMNS + rt.PAGE_TABLE, 0))
    from_prompt, from_table = tl.where(start >= 0, count, 0), tl.where(start < 0, count, 0)
    for first in range(0, count, _BLOCK):
        own = first + lane
        live, position = own < count, first_position + own
        token = tl.load(prompt_ids + first_row + own, mask=own < from_prompt, other=0)
        token += tl.load(state + rt.LAST_TOKEN + offset + own, mask=own < from_table, other=0)
        page = tl.load(state + rt.PAGE_TABLE + position // PAGE, mask=live, other=0)
        tl.store(token_ids + first_row + own, tl.where(token < vocab_size, token, 0), mask=live)
        tl.store(positions + first_row + own, position, mask=live)
        tl.store(slot_mapping + first_row + own, page * PAGE + position % PAGE, mask=live)

    header = tl.load(state + word)
    unreported = (word == rt.FLAGS) | (word == rt.NUM_LOGPROBS)
    header = tl.where(unreported, header * (start != rt.DRAFTING).to(tl.int32), header)
    for place in range(num_logits):
        sampled = count - num_logits + place
        next_position = first_position + sampled + 1
        words = tl.where(word == rt.POSITION, next_position, header)
        words = tl.where(word == rt.DRAFT_INDEX, next_position - length, words)
        tl.store(logits_indices + first_logits + place, first_row + sampled)
        tl.store(settings + (first_logits + place) * rt.SAMPLE_ROW_WORDS + word, words)


def verify(
    sampled: Tensor, schedule: Tensor, table: Tensor, token_state: Tensor | None, out: Tensor
) -> None:
    width, vocab_size = schedule.shape[1], 0 if token_state is None else token_state.shape[1]
    _verify_kernel[(width - 1,)](
        sampled, schedule, table, token_state, out, width, table.shape[1], vocab_size, **OPTIONS
    )


@triton.jit
def _verify_kernel(
    sampled, schedule, table, token_state, out,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, VOCAB: tl.constexpr,
):  # fmt: skip
    index, place = tl.program_id(0), tl.arange(0, DRAFT_LANES)
    first, count = span(schedule, rt.LOGITS_START_LOC, index, WIDTH)
    if count == 0:
        return
    slot = tl.load(schedule + rt.SLOTS * WIDTH + index).to(tl.int64)
    state = table + slot * COLUMNS
    tokens = tl.load(sampled + first + place, mask=place < count, other=0)
    draft = tl.load(state + rt.DRAFT + place, mask=place < count - 1, other=0)
    last = tl.min(tl.where((tokens != draft) & (place < count), place, count - 1), 0)
    tl.store(out + first + place, tl.where(place <= last, tokens, rt.REJECTED), mask=place < count)
    tokens = tl.maximum(tokens, 0)
    if token_state is not None:
        counted = place <= tl.where((tl.load(state + rt.FLAGS) & rt.HAS_COUNTS) != 0, last, -1)
        tl.atomic_add(token_state + 2 * slot * VOCAB + tokens, rt.ONE_COUNT, mask=counted)
    before_last = tl.sum(tl.where(place == last - 1, tokens, 0), 0)
    previous = tl.where(last > 0, before_last, tl.load(state + rt.LAST_TOKEN))
    length = tl.load(state + rt.POSITION)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    tl.store(state + rt.PREVIOUS_TOKEN, previous)
    tl.store(state + rt.LAST_TOKEN, tl.sum(tl.where(place == last, tokens, 0), 0))
    tl.store(state + rt.POSITION, length + last + 1)
    tl.store(state + rt.DRAFT_INDEX, 0)


def append_drafts(
    tokens: Tensor,
    logprobs: Tensor,
    settings: Tensor,
    table: Tensor,
    draft_tokens: Tensor,
    draft_logprobs: Tensor,
    vocab_size: int,
) -> None:
    _append_kernel[(triton.cdiv(len(tokens), _BLOCK.value),)](
        *(tokens, logprobs, settings, table, draft_tokens, draft_logprobs),
        *(len(tokens), vocab_size, table.shape[1], draft_tokens.shape[1]),
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["rows", "vocab_size"])
def _append_kernel(
    tokens, logprobs, settings, table, draft_tokens, draft_logprobs, rows, vocab_size,
    COLUMNS: tl.constexpr, MAX_DRAFT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    settings += row * rt.SAMPLE_ROW_WORDS
    slot = tl.load(settings + rt.SLOT, mask=row < rows, other=0).to(tl.int64)
    live = slot != 0
    place = tl.load(settings + rt.DRAFT_INDEX, mask=live, other=0)
    token = tl.load(tokens + row, mask=live, other=0)
    valid = (token >= 0) & (token < vocab_size)
    token = tl.where(valid, token, 0)
    logprob = tl.load(logprobs + row, mask=live & valid, other=-INFINITY)
    tl.store(table + slot * COLUMNS + rt.DRAFT + place, token, mask=live)
    tl.atomic_max(table + slot * COLUMNS + rt.DRAFT_INDEX, place + 1, mask=live)
    tl.store(draft_tokens + (slot - 1) * MAX_DRAFT + place, token, mask=live)
    tl.store(draft_logprobs + (slot - 1) * MAX_DRAFT + place, logprob, mask=live)
