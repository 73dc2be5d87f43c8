"""The operations of trained drafting heads, in plain torch: the definition that kernels follow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from ...limits import PAGE_SIZE
from .. import request_table as rt
from .step import sequences


class HeadOps:
    """`slots` is `[max_num_seqs]`: the slots that the head drafts for, and then zeros.

    `like` is an int32 vector, of which only the length counts: the stage's rows.
    """

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Matrices with the same rows, side by side."""
        return torch.cat(list(parts), dim=1)

    def spread_logits(self, logits: Tensor, bias: Tensor | None, columns: Tensor | None) -> Tensor:
        """`logits + bias`, moved from a head's vocabulary to the target's.

        `columns` has, for each of the target's tokens, its column in `logits`, or -1 for a token
        that the head never drafts. Without it the vocabularies are the same.
        """
        total = logits if bias is None else logits + bias
        if columns is None:
            return total
        return total.index_select(1, columns.clamp(min=0)).masked_fill(columns < 0, -math.inf)

    def prepare_context(
        self, prompt_ids: Tensor, verified: Tensor, schedule: Tensor, table: Tensor, ends: Tensor
    ) -> tuple[Tensor, ...]:
        """After `verify`, for each row of the step: the next token, the position and the slot.

        `verified` is what `verify` reported. The token after an unfinished chunk of a prompt must
        be its slot's last token. `ends` gets, for each slot, the last row that was accepted.
        """
        next_ids, positions, slot_mapping = (torch.zeros_like(prompt_ids) for _ in range(3))
        for rows, logits, slot, start in sequences(schedule):
            state, count = table[slot], rows.stop - rows.start
            if start >= 0:
                following, first = prompt_ids[rows][1:], start
            else:
                following = verified[logits][verified[logits] != rt.REJECTED][:-1]
                first = int(state[rt.POSITION]) - len(following) - 2
            ends[slot] = end = rows.start + len(following)
            next_ids[rows.start : end], next_ids[end] = following, state[rt.LAST_TOKEN]
            positions[rows], slot_mapping[rows] = _places(state, first, count)
        return next_ids, positions, slot_mapping

    def prepare_pass(
        self,
        like: Tensor,
        slots: Tensor,
        table: Tensor,
        ends: Tensor,
        block_size: int,
        mask_token: int,
        lag: int,
    ) -> tuple[Tensor, ...]:
        """A head's batch: each sequence's newest token, drafts counted, and then mask tokens.

        A sequence has `block_size` rows, which begin `lag` positions before that token's own. The
        results are `token_ids`, `positions`, `slot_mapping`, `state_rows`, `query_start_loc`,
        `seq_lens` and `kv_indptr`. `state_rows` points into a tensor with a row for each of `slots`
        and then the step's rows: to the sequence's end there, or once it has a draft, to its own.
        """
        token_ids, positions, slot_mapping, state_rows = (torch.zeros_like(like) for _ in range(4))
        seq_lens, kv_indptr = torch.zeros_like(slots), torch.zeros_like(slots)
        used = _used(slots)
        for index, slot in enumerate(used):
            state, rows = table[slot], slice(index * block_size, (index + 1) * block_size)
            drafted = int(state[rt.DRAFT_INDEX])
            first = int(state[rt.POSITION]) - 1 + drafted - lag
            token_ids[rows], token_ids[rows.start] = mask_token, state[rt.LAST_TOKEN + drafted]
            positions[rows], slot_mapping[rows] = _places(state, first, block_size)
            state_rows[rows] = index if drafted else len(slots) + int(ends[slot])
            seq_lens[index] = first + block_size
            kv_indptr[index] = slot * table.shape[1] + rt.PAGE_TABLE
        starts = slots.new_tensor([min(n, len(used)) * block_size for n in range(len(slots) + 1)])
        return token_ids, positions, slot_mapping, state_rows, starts, seq_lens, kv_indptr

    def prepare_picks(
        self, like: Tensor, slots: Tensor, table: Tensor, places: int, block_size: int
    ) -> tuple[Tensor, ...]:
        """Rows that sample up to `places` more draft tokens: every sequence's next, and so on.

        The results have for each row its `SampleRow`, its sequence's newest token, its place's row
        among blocks of `block_size`, and its row in a call like this with nothing drafted yet.
        """
        settings = like.new_zeros(len(like), rt.SAMPLE_ROW_WORDS)
        settings[:, rt.NUM_LOGPROBS] = -1
        newest, block_rows, pick_rows = (torch.zeros_like(like) for _ in range(3))
        used = _used(slots)
        for row in range(min(len(like), places * len(used))):
            further, index = divmod(row, len(used))
            state = table[used[index]]
            place = int(state[rt.DRAFT_INDEX]) + further
            settings[row] = state[: rt.SAMPLE_ROW_WORDS]
            settings[row, rt.POSITION] += place
            settings[row, rt.DRAFT_INDEX] = place
            settings[row, rt.FLAGS] = settings[row, rt.NUM_LOGPROBS] = 0
            newest[row] = state[rt.LAST_TOKEN + place - further]
            block_rows[row], pick_rows[row] = index * block_size + place, place * len(used) + index
        return settings, newest, block_rows, pick_rows


def _used(slots: Tensor) -> list[int]:
    return list(takewhile(bool, slots.tolist()))


def _places(state: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """A run of positions, and where their keys and values go."""
    own = torch.arange(first, first + count, dtype=torch.int32, device=state.device)
    return own, state[rt.PAGE_TABLE + own // PAGE_SIZE] * PAGE_SIZE + own % PAGE_SIZE
