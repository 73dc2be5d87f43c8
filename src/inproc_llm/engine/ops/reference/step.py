"""The request table's operations in plain torch: the definition that the kernels follow."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from .. import request_table as rt


def entries(updates: Tensor, words: int) -> Tensor:
    """`[length, words]`: the entries of a list of updates."""
    return updates[rt.LIST_START :][: words * int(updates[0])].view(-1, words)


def prepare_inputs(
    prompt_ids: Tensor,
    schedule: Tensor,
    table: Tensor,
    logits_indices: Tensor,
    settings: Tensor,
    vocab_size: int,
) -> tuple[Tensor, ...]:
    token_ids, positions, slot_mapping = (torch.zeros_like(prompt_ids) for _ in range(3))
    seq_lens, kv_indptr = (schedule.new_zeros(schedule.shape[1] - 1) for _ in range(2))
    logits_indices.zero_()
    settings.zero_()
    settings[:, rt.NUM_LOGPROBS] = -1
    for index, (rows, logits, slot, start) in enumerate(sequences(schedule)):
        state, count = table[slot], rows.stop - rows.start
        length, drafted = int(state[rt.POSITION]), int(state[rt.DRAFT_INDEX])
        if start >= 0:
            token_ids[rows], first = prompt_ids[rows], start
        else:
            offset = 0 if start == rt.DECODING else drafted - 1
            token_ids[rows] = state[rt.LAST_TOKEN + offset :][:count]
            first = length - 1 + offset
        own = torch.arange(first, first + count, dtype=torch.int32, device=table.device)
        positions[rows] = own
        pages = state[rt.PAGE_TABLE + own // PAGE_SIZE]
        slot_mapping[rows] = pages * PAGE_SIZE + own % PAGE_SIZE
        seq_lens[index], kv_indptr[index] = first + count, slot * table.shape[1] + rt.PAGE_TABLE
        if num_logits := logits.stop - logits.start:
            sampled = torch.arange(count - num_logits, count, device=table.device)
            logits_indices[logits] = rows.start + sampled
            settings[logits] = state[: rt.SAMPLE_ROW_WORDS]
            settings[logits, rt.POSITION] = first + sampled + 1
            settings[logits, rt.DRAFT_INDEX] = first + sampled + 1 - length
            if start == rt.DRAFTING:
                settings[logits, rt.FLAGS] = settings[logits, rt.NUM_LOGPROBS] = 0
    token_ids.masked_fill_(token_ids >= vocab_size, 0)
    return token_ids, positions, slot_mapping, seq_lens, kv_indptr


def verify(
    sampled: Tensor, schedule: Tensor, table: Tensor, token_state: Tensor | None, out: Tensor
) -> None:
    for _, logits, slot, _ in sequences(schedule):
        state, tokens = table[slot], sampled[logits].tolist()
        if not tokens:
            continue
        draft = state[rt.DRAFT :][: len(tokens) - 1].tolist()
        count = 1 + next((n for n, token in enumerate(draft) if token != tokens[n]), len(draft))
        out[logits] = out.new_tensor(tokens[:count] + [rt.REJECTED] * (len(tokens) - count))
        accepted = [max(token, 0) for token in tokens[:count]]
        if token_state is not None and state[rt.FLAGS] & rt.HAS_COUNTS:
            for token in accepted:
                token_state[2 * slot, token] += rt.ONE_COUNT
        newest = [int(state[rt.LAST_TOKEN]), *accepted][-2:]
        state[rt.PREVIOUS_TOKEN : rt.DRAFT] = state.new_tensor(newest)
        state[rt.POSITION] += count
        state[rt.DRAFT_INDEX] = 0


def append_drafts(
    tokens: Tensor,
    logprobs: Tensor,
    settings: Tensor,
    table: Tensor,
    draft_tokens: Tensor,
    draft_logprobs: Tensor,
    vocab_size: int,
) -> None:
    rows = settings[:, rt.SLOT].nonzero()[:, 0]
    slots, places = settings[rows, rt.SLOT], settings[rows, rt.DRAFT_INDEX]
    valid = (tokens[rows] >= 0) & (tokens[rows] < vocab_size)
    table[slots, rt.DRAFT + places] = draft_tokens[slots - 1, places] = tokens[rows] * valid
    draft_logprobs[slots - 1, places] = torch.where(valid, logprobs[rows, 0], -torch.inf)
    table[:, rt.DRAFT_INDEX].scatter_reduce_(0, slots.long(), places + 1, "amax")


def sequences(schedule: Tensor) -> Iterator[tuple[slice, slice, int, int]]:
    """Each sequence's rows of tokens, its rows of logits, its slot and its start."""
    query_start_loc, logits_start_loc, slots, starts = schedule.tolist()
    for n in range(len(slots) - 1):
        if query_start_loc[n] == query_start_loc[n + 1]:
            break
        logits = slice(*logits_start_loc[n : n + 2])
        yield slice(*query_start_loc[n : n + 2]), logits, slots[n], starts[n]
