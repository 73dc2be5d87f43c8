"""The request table, and the one upload that tells the device what a step is and what changed."""

from __future__ import annotations

from array import array
from dataclasses import replace

import torch

from ..limits import StepLimits, pages_for
from ..ops import Ops
from ..ops import request_table as rt
from ..ops.host_io import HostIO
from ..ops.types import ForwardBatch
from ..scheduler.output import NewSequence, SchedulerOutput
from .regions import Regions, aligned, cell_updates
from .token_state import edit_flags

# The page ids that fit in one upload, beside all else. More take several.
_PAGES_AT_ONCE = 4096


class InputBuffers:
    """The fixed tensors from which a step's stages take their inputs."""

    def __init__(self, limits: StepLimits, ops: Ops, host_io: HostIO, has_window: bool) -> None:
        """With `has_window`, a row has a second page table, for the sliding-window layers."""
        self._ops = ops
        seqs, logits = limits.max_num_seqs, limits.max_num_logits
        self._width = width = aligned(seqs + 1)
        self._max_updates = 3 * (rt.DRAFT * seqs + logits + _PAGES_AT_ONCE)
        self._regions = regions = Regions(
            host_io,
            schedule=4 * width,
            draft_schedule=4 * width,
            # A speculator's pass has two rows for each sequence.
            prompt_ids=max(limits.max_num_batched_tokens, 2 * seqs),
            updates=rt.LIST_START + self._max_updates,
        )
        self.schedule = regions["schedule"].view(4, width)
        self.prompt_ids = regions["prompt_ids"]
        self.draft_schedule = regions["draft_schedule"].view(4, width)
        # A speculator's passes may run past the longest sequence.
        pages = pages_for(limits.max_model_len + rt.MAX_DRAFT)
        self._window_offset = aligned(pages) if has_window else 0
        columns = rt.PAGE_TABLE + self._window_offset + pages
        self.table, self.logits_indices, self.settings = (
            torch.zeros(shape, dtype=torch.int32, device=ops.device)
            for shape in ((seqs + 1, columns), (logits,), (logits, rt.SAMPLE_ROW_WORDS))
        )
        self._counting = array("i", range(width))

    def upload(self, step: SchedulerOutput) -> None:
        regions, updates = self._regions, _table_updates(step, self._window_offset)
        while len(updates) > self._max_updates:
            words = regions.transfer.begin_upload()
            end = regions.write_list(words, "updates", updates[-self._max_updates :], 3)
            regions.transfer.upload(end)
            self._ops.scatter(regions["updates"], self.table)
            del updates[-self._max_updates :]

        words = regions.transfer.begin_upload()
        num_decodes = row = len(step.decode_slots)
        query_start_loc = self._counting[: num_decodes + 1]
        logits_start_loc, slots = query_start_loc[:], step.decode_slots[:]
        starts = array("i", [rt.DECODING]) * num_decodes
        for slot, start, num_tokens, num_logits, token_ids, _ in step.others:
            if start is not None:
                regions.write(words, "prompt_ids", array("i", token_ids), row)
            row += num_tokens
            query_start_loc.append(row)
            logits_start_loc.append(logits_start_loc[-1] + num_logits)
            slots.append(slot)
            starts.append(rt.DECODING if start is None else start)
        self._write_schedule(words, "schedule", query_start_loc, logits_start_loc, slots, starts)
        count = len(step.speculated_slots)
        self._write_schedule(
            words,
            "draft_schedule",
            array("i", range(0, 2 * count + 1, 2)),
            self._counting[: count + 1],
            step.speculated_slots,
            array("i", [rt.DRAFTING]) * count,
        )
        regions.transfer.upload(regions.write_list(words, "updates", updates, 3))

    def prepare(self, ops: Ops, rows: int, vocab_size: int, drafting: bool = False) -> ForwardBatch:
        """In a stage: the step's batch, or with `drafting` that of a speculator's next pass.

        The step's batch may be prepared more than once, until its tokens are verified.
        """
        schedule = self.draft_schedule if drafting else self.schedule
        if not drafting:
            ops.scatter(self._regions["updates"], self.table)
        prompt_ids = self.prompt_ids[:rows]
        token_ids, positions, slot_mapping, seq_lens, kv_indptr = ops.prepare_inputs(
            prompt_ids, schedule, self.table, self.logits_indices, self.settings, vocab_size
        )
        return ForwardBatch(
            token_ids=token_ids,
            positions=positions,
            slot_mapping=slot_mapping,
            query_start_loc=schedule[rt.QUERY_START_LOC],
            seq_lens=seq_lens,
            state_indices=schedule[rt.SLOTS, :-1],
            kv_indptr=kv_indptr,
            kv_indices=self.table.view(-1),
            schedule=schedule,
        )

    def with_window(self, ops: Ops, batch: ForwardBatch) -> ForwardBatch:
        """In a stage: the target's batch, which also leads to its sliding-window layers' pages."""
        if not (offset := self._window_offset):
            return batch
        pages, slot_mapping = batch.kv_indices[offset:], ops.map_slots(batch, offset)
        return replace(batch, windowed=replace(batch, slot_mapping=slot_mapping, kv_indices=pages))

    def _write_schedule(self, words: memoryview, name: str, *rows: array[int]) -> None:
        for index, values in enumerate(rows):
            padding = values[-1:] if index <= rt.LOGITS_START_LOC else array("i", [0])
            padded = values + padding * (self._width - len(values))
            self._regions.write(words, name, padded, index * self._width)


def _table_updates(step: SchedulerOutput, window_offset: int) -> array[int]:
    updates = array("i")
    for offset, changes in ((0, step.new_pages), (window_offset, step.new_window_pages)):
        for slot, first_index, pages in changes:
            for column, page in enumerate(pages, rt.PAGE_TABLE + offset + first_index):
                updates.extend((slot, column, page))
    for seq in step.new_sequences:
        updates += cell_updates(seq.slot, range(rt.DRAFT), _header(seq))
    for slot, start, _, num_logits, draft, next_token in step.others:
        if not num_logits:
            updates.extend((slot, rt.LAST_TOKEN, next_token))
        elif start is None and draft:
            updates += cell_updates(slot, range(rt.DRAFT, rt.DRAFT + len(draft)), array("i", draft))
    return updates


def _header(seq: NewSequence) -> array[int]:
    """A row of the request table, up to its draft."""
    sampling = seq.sampling
    processed = rt.PROCESSED_LOGPROBS if sampling.logprobs_mode == "processed" else 0
    row = rt.SampleRow(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        seed_low=seq.seed % 2**32,
        seed_high=seq.seed // 2**32,
        position=len(seq.tokens),
        slot=seq.slot,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        min_length=min(seq.prompt_length + sampling.min_tokens, 2**31 - 1),
        flags=edit_flags(sampling) | processed,
        num_logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
    )
    return array("i", row.pack()) + array("i", [0, *seq.tokens[-2:]][-2:])
