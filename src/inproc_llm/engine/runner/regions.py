"""Named regions of one int32 buffer, so that a step needs a single copy each way."""

from __future__ import annotations

import itertools
from array import array

from torch import Tensor

from ..ops.host_io import HostIO
from ..ops.request_table import LIST_START


class Regions:
    """A copy always starts at the first region, so those that are used less go last."""

    def __init__(self, host_io: HostIO, **sizes: int) -> None:
        # Kernels are compiled for addresses that are multiples of 16 bytes.
        starts = [0, *itertools.accumulate(aligned(size) for size in sizes.values())]
        self.start = dict(zip(sizes, starts, strict=False))
        self.transfer = host_io.new_transfer(starts[-1])
        tensor = self.transfer.tensor
        self._views = {name: tensor[self.start[name] :][: sizes[name]] for name in sizes}

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def write(self, words: memoryview, name: str, values: array[int], offset: int = 0) -> int:
        """Returns where the values end in the buffer."""
        start = self.start[name] + offset
        words[start : start + len(values)] = values
        return start + len(values)

    def write_list(self, words: memoryview, name: str, entries: array[int], width: int) -> int:
        """A list of updates, as `Ops.scatter` and `Ops.fill_rows` read it."""
        words[self.start[name]] = len(entries) // width
        return self.write(words, name, entries, LIST_START)


def aligned(words: int) -> int:
    return words + -words % 4


def cell_updates(row: int, columns: array[int] | range, values: array[int]) -> array[int]:
    """The entries with which `Ops.scatter` sets some cells of one row."""
    entries = array("i", [row]) * (3 * len(values))
    entries[1::3], entries[2::3] = array("i", columns), values
    return entries
