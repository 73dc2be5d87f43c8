"""Writes a step's inputs into one fixed buffer, with no torch call for each sequence."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence

from torch import Tensor

from ..limits import PAGE_SIZE, StepLimits, pages_for
from ..ops import Ops, select_lane
from ..ops.types import SAMPLE_ROW, SAMPLE_ROW_WORDS, Batch
from ..scheduler.scheduler import Chunk
from ..scheduler.sequence import Sequence as Sample


def sample_row(seq: Sample, position: int) -> bytes:
    """The settings with which `seq` samples the token that will stand at `position`."""
    temperature, top_p, min_p, top_k = seq.filters
    return SAMPLE_ROW.pack(temperature, top_p, min_p, top_k, seq.seed, position)


class Staging:
    """The int32 inputs of a step, as views of one tensor on the model's device."""

    def __init__(self, limits: StepLimits, ops: Ops) -> None:
        sizes = {
            "settings": limits.outputs * SAMPLE_ROW_WORDS,
            "output_rows": limits.outputs,
            **dict.fromkeys(("token_ids", "positions", "slots"), limits.tokens),
            "row_starts": limits.sequences + 1,
            **dict.fromkeys(("lengths", "state_slots", "page_starts"), limits.sequences),
            # Last, so that an upload can leave out the unused part.
            "pages": limits.sequences * pages_for(limits.context),
        }
        self._sequences = limits.sequences
        # Kernels are compiled for addresses that are multiples of 16 bytes.
        starts = [0, *itertools.accumulate(size + -size % 4 for size in sizes.values())]
        self._start = dict(zip(sizes, starts, strict=False))
        self.lane = select_lane(ops, starts[-1], limits.outputs)
        self._views = {name: self.lane.inputs[self._start[name] :][: sizes[name]] for name in sizes}

    def batch(self, rows: int) -> Batch:
        by_row = ("token_ids", "positions", "slots")
        whole = ("row_starts", "lengths", "state_slots", "page_starts", "pages")
        return Batch(
            **{name: self._views[name][:rows] for name in by_row},
            **{name: self._views[name] for name in whole},
        )

    def outputs(self, rows: int) -> tuple[Tensor, Tensor]:
        """Which rows to sample, and their settings."""
        settings = self._views["settings"].view(-1, SAMPLE_ROW_WORDS)
        return self._views["output_rows"][:rows], settings[:rows]

    def stage(self, plan: Sequence[Chunk], padded_rows: int, padded_outputs: int) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        output_rows: list[int] = []
        settings: list[bytes] = []
        row_starts, lengths, state_slots, page_starts = [0], [], [], []
        pages = array("i")
        row = 0
        for seq, start, tokens, outputs in plan:
            own_pages = seq.pages
            token_ids += tokens
            end = start + len(tokens)
            if outputs == end - start == 1:  # Nearly every chunk, so spare it the loops.
                output_rows.append(row)
                settings.append(sample_row(seq, end))
                positions.append(start)
                slots.append(own_pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE)
                row += 1
            else:
                row += len(tokens)
                output_rows += range(row - outputs, row)
                settings += [sample_row(seq, at + 1) for at in range(end - outputs, end)]
                positions += range(start, end)
                slots += _slots(own_pages, start, end)
            row_starts.append(row)
            lengths.append(end)
            state_slots.append(seq.state_slot)
            page_starts.append(len(pages))
            pages += own_pages

        # Stale values in padding rows would overwrite live pages.
        self._write("token_ids", array("i", token_ids), padded_rows)
        self._write("positions", array("i", positions), padded_rows)
        self._write("slots", array("i", slots), padded_rows)
        self._write("row_starts", array("i", row_starts), self._sequences + 1, row)
        self._write("lengths", array("i", lengths), self._sequences)
        self._write("state_slots", array("i", state_slots), self._sequences)
        self._write("page_starts", array("i", page_starts), self._sequences)
        self._write("output_rows", array("i", output_rows), padded_outputs)
        self._write("settings", array("i", b"".join(settings)), padded_outputs * SAMPLE_ROW_WORDS)
        self._write("pages", pages, len(pages))
        self.lane.send(self._start["pages"] + len(pages))

    def _write(self, name: str, values: array[int], size: int, padding: int = 0) -> None:
        values += array("i", [padding]) * (size - len(values))
        start = self._start[name]
        self.lane.words[start : start + size] = values


def _slots(pages: array[int], start: int, end: int) -> list[int]:
    slots: list[int] = []
    for page in pages[start // PAGE_SIZE : pages_for(end)]:
        slots += range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
    return slots[start % PAGE_SIZE :][: end - start]
