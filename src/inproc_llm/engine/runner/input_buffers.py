"""Writes a step's inputs into one fixed buffer, with no torch call for each sequence."""

from __future__ import annotations

import itertools
from array import array
from collections import abc

from torch import Tensor

from ..limits import PAGE_SIZE, StepLimits, pages_for
from ..ops import Ops, select_host_io
from ..ops.types import SAMPLE_ROW, SAMPLE_ROW_WORDS, ForwardBatch
from ..scheduler.scheduler import ScheduledSeq
from ..scheduler.sequence import Sequence


def sample_row(seq: Sequence, position: int) -> bytes:
    """The settings with which `seq` samples the token that will stand at `position`."""
    temperature, top_p, min_p, top_k = seq.filters
    return SAMPLE_ROW.pack(temperature, top_p, min_p, top_k, seq.seed, position)


class InputBuffers:
    """The int32 inputs of a step, as views of one tensor on the model's device."""

    def __init__(self, limits: StepLimits, ops: Ops) -> None:
        sizes = {
            "settings": limits.max_num_logits * SAMPLE_ROW_WORDS,
            "logits_indices": limits.max_num_logits,
            **dict.fromkeys(
                ("token_ids", "positions", "slot_mapping"), limits.max_num_batched_tokens
            ),
            "query_start_loc": limits.max_num_seqs + 1,
            **dict.fromkeys(("seq_lens", "state_indices", "kv_indptr"), limits.max_num_seqs),
            # Last, so that an upload can leave out the unused part.
            "kv_indices": limits.max_num_seqs * pages_for(limits.max_model_len),
        }
        self._sequences = limits.max_num_seqs
        # Kernels are compiled for addresses that are multiples of 16 bytes.
        starts = [0, *itertools.accumulate(size + -size % 4 for size in sizes.values())]
        self._start = dict(zip(sizes, starts, strict=False))
        self.host_io = select_host_io(ops, starts[-1], limits.max_num_logits)
        self._views = {
            name: self.host_io.inputs[self._start[name] :][: sizes[name]] for name in sizes
        }

    def batch(self, rows: int) -> ForwardBatch:
        by_row = ("token_ids", "positions", "slot_mapping")
        whole = ("query_start_loc", "seq_lens", "state_indices", "kv_indptr", "kv_indices")
        return ForwardBatch(
            **{name: self._views[name][:rows] for name in by_row},
            **{name: self._views[name] for name in whole},
        )

    def outputs(self, rows: int) -> tuple[Tensor, Tensor]:
        """Which rows to sample, and their settings."""
        settings = self._views["settings"].view(-1, SAMPLE_ROW_WORDS)
        return self._views["logits_indices"][:rows], settings[:rows]

    def stage(
        self, plan: abc.Sequence[ScheduledSeq], padded_rows: int, padded_outputs: int
    ) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        slot_mapping: list[int] = []
        logits_indices: list[int] = []
        settings: list[bytes] = []
        query_start_loc, seq_lens, state_indices, kv_indptr = [0], [], [], []
        pages = array("i")
        row = 0
        for seq, start, tokens, outputs in plan:
            own_pages = seq.page_table
            token_ids += tokens
            end = start + len(tokens)
            if outputs == end - start == 1:  # Nearly every chunk, so spare it the loops.
                logits_indices.append(row)
                settings.append(sample_row(seq, end))
                positions.append(start)
                slot_mapping.append(own_pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE)
                row += 1
            else:
                row += len(tokens)
                logits_indices += range(row - outputs, row)
                settings += [sample_row(seq, at + 1) for at in range(end - outputs, end)]
                positions += range(start, end)
                slot_mapping += _slots(own_pages, start, end)
            query_start_loc.append(row)
            seq_lens.append(end)
            state_indices.append(seq.slot)
            kv_indptr.append(len(pages))
            pages += own_pages

        # Stale values in padding rows would overwrite live pages.
        self._write("token_ids", array("i", token_ids), padded_rows)
        self._write("positions", array("i", positions), padded_rows)
        self._write("slot_mapping", array("i", slot_mapping), padded_rows)
        self._write("query_start_loc", array("i", query_start_loc), self._sequences + 1, row)
        self._write("seq_lens", array("i", seq_lens), self._sequences)
        self._write("state_indices", array("i", state_indices), self._sequences)
        self._write("kv_indptr", array("i", kv_indptr), self._sequences)
        self._write("logits_indices", array("i", logits_indices), padded_outputs)
        self._write("settings", array("i", b"".join(settings)), padded_outputs * SAMPLE_ROW_WORDS)
        self._write("kv_indices", pages, len(pages))
        self.host_io.send(self._start["kv_indices"] + len(pages))

    def _write(self, name: str, values: array[int], size: int, padding: int = 0) -> None:
        values += array("i", [padding]) * (size - len(values))
        start = self._start[name]
        self.host_io.words[start : start + size] = values


def _slots(pages: array[int], start: int, end: int) -> list[int]:
    slot_mapping: list[int] = []
    for page in pages[start // PAGE_SIZE : pages_for(end)]:
        slot_mapping += range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
    return slot_mapping[start % PAGE_SIZE :][: end - start]
