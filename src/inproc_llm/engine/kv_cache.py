"""The cache's tensors, which take memory only as pages and slots come into use."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .memory import reserve
from .models.model import CachePart


class KvCache:
    """A tensor for each part, with entry 0 set aside for padding.

    Host memory is reserved whole, since untouched pages cost nothing. On other devices a tensor
    is doubled and copied, one part at a time, and `on_move` is told that addresses change.
    """

    def __init__(
        self,
        parts: Sequence[CachePart],
        max_pages: int,
        max_slots: int,
        on_move: Callable[[], None],
    ) -> None:
        self.parts = parts
        self._most = {"page": max_pages, "slot": max_slots}
        self._on_move = on_move
        self.tensors = [self._smallest(part) for part in parts]

    def grow_pages(self, wanted: int) -> int:
        """Try to make room for pages 1 to `wanted`, and return how many may be used."""
        return self._grow("page", wanted)

    def grow_slots(self, wanted: int) -> int:
        return self._grow("slot", wanted)

    def release(self) -> None:
        """Give the memory back. The contents are lost."""
        self._on_move()
        self.tensors[:] = [self._smallest(part) for part in self.parts]

    def _smallest(self, part: CachePart) -> Tensor:
        if part.device.type == "cpu":
            return reserve((self._most[part.per] + 1, *part.shape), part.dtype)
        return torch.zeros((1, *part.shape), dtype=part.dtype, device=part.device)

    def _grow(self, per: str, wanted: int) -> int:
        indices = [index for index, part in enumerate(self.parts) if part.per == per]
        short = [index for index in indices if len(self.tensors[index]) <= wanted]
        if short:
            self._on_move()
            doubled = min(max(wanted, 2 * len(self.tensors[short[0]])), self._most[per])
            if not self._resize(short, doubled):
                self._resize(short, wanted)
        return min([wanted, *(len(self.tensors[index]) - 1 for index in indices)])

    def _resize(self, indices: list[int], entries: int) -> bool:
        for index in indices:
            old = self.tensors[index]
            kept = min(len(old), entries + 1)
            try:
                new = old.new_empty((entries + 1, *old.shape[1:]))
            except torch.OutOfMemoryError:
                return False
            new[:kept] = old[:kept]
            self.tensors[index] = new
        return True
