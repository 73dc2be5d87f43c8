"""The fixed tensors through which images enter a step."""

from __future__ import annotations

from array import array

import torch
from torch import Tensor

from ..models.base import Model
from ..ops.host_io import HostIO
from ..ops.types import ImageBatch
from ..scheduler.images import ImageRows
from ..types import ImageRules
from .regions import Regions


class ImageInputs:
    """Has a row for each row of a step, and holds no memory until `allocate`."""

    def __init__(self, rules: ImageRules, model: Model, host_io: HostIO, max_rows: int) -> None:
        self._rules, self._ops, self._host_io = rules, model.ops, host_io
        self._shape = (max_rows, model.hidden_size)
        self._sizes = {"is_image": max_rows, "ahead": max_rows, "rope_offsets": 3 * max_rows}
        self._regions: Regions | None = None
        self._vectors: list[Tensor] = []

    @property
    def is_allocated(self) -> bool:
        return bool(self._vectors)

    def allocate(self) -> None:
        # A training loop gets here after every wake, and `HostIO` keeps each transfer's events.
        self._regions = self._regions or Regions(self._host_io, **self._sizes)
        self._vectors = [
            torch.empty(self._shape, dtype=self._ops.activation_dtype, device=self._ops.device)
            for _ in range(self._rules.levels)
        ]

    def release(self) -> None:
        """No step that reads them may be running."""
        self._vectors = []

    def upload(self, rows: ImageRows) -> None:
        regions, end = self._regions, 0
        assert regions is not None
        words = regions.transfer.begin_upload()
        for name, size in self._sizes.items():
            values: array[int] = getattr(rows, name)
            end = regions.write(words, name, values + array("i", [0]) * (size - len(values)))
        regions.transfer.upload(end)
        for row, vectors, taken in rows.copies:
            for buffer, level in zip(self._vectors, vectors[:, taken], strict=True):
                buffer[row : row + len(level)].copy_(level)

    def batch(self, rows: int) -> ImageBatch:
        """In a stage."""
        regions = self._regions
        assert regions is not None
        return ImageBatch(
            vectors=[buffer[:rows] for buffer in self._vectors],
            is_image=regions["is_image"][:rows],
            rope_offsets=regions["rope_offsets"].view(-1, 3)[:rows],
            ahead=regions["ahead"][:rows],
            two_way=self._rules.two_way,
        )
