"""Slots of random adapters. It needs no Triton, so the tests of every back end share it."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..types import LORA_ALIGNMENT, LORA_ENTRY_WORDS, LoraEntry, LoraSlots


def random_slots(
    ranks: Sequence[Sequence[int]],
    max_rank: int,
    slot_of: Sequence[int],
    x: Tensor,
    widths: Sequence[int],
    generator: torch.Generator | None = None,
) -> LoraSlots:
    """Adapters of the layer whose parts begin at 1 and take `x`, with NaN where nothing points.

    `ranks` has each slot's for each part, and `slot_of` each row's slot, or -1. Every other part
    has gains and shifts.
    """
    inputs, entries = x.shape[1], []
    weights, vectors = [_Slot(generator) for _ in ranks], [_Slot(generator) for _ in ranks]
    for slot, own in enumerate(ranks):
        entries.append(LoraEntry())
        for part, (rank, width) in enumerate(zip(own, widths, strict=True)):
            a = weights[slot].add(rank * inputs, inputs**-0.5)
            b = weights[slot].add(rank * width, max(rank, 1) ** -0.5)
            gains = vectors[slot].add(2 * width, 1) if (slot + part) % 2 == 0 else -1
            entries.append(LoraEntry(rank, 0.75 + part / 2, a, b, gains))
    words = array("i", b"".join(entry.pack() for entry in entries))
    members = [
        [row for row, own in enumerate(slot_of) if own == slot] for slot in range(len(ranks))
    ]

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=x.device)

    return LoraSlots(
        _stack(weights, x.dtype, x.device),
        _stack(vectors, torch.float32, x.device),
        integers(words).view(len(ranks), -1, LORA_ENTRY_WORDS),
        max_rank,
        integers(list(accumulate(map(len, members), initial=0))),
        integers([row for rows in members for row in rows] + [0] * slot_of.count(-1)),
    )


class _Slot:
    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator
        self.pieces: dict[int, Tensor] = {}
        self.length = LORA_ALIGNMENT

    def add(self, size: int, deviation: float) -> int:
        offset = self.length
        self.pieces[offset] = deviation * torch.randn(size, generator=self._generator, device="cpu")
        self.length += size + -size % LORA_ALIGNMENT
        return offset


def _stack(slots: Sequence[_Slot], dtype: torch.dtype, device: torch.device) -> Tensor:
    length = max(slot.length for slot in slots)
    stacked = torch.full((len(slots), length), math.nan, dtype=dtype, device=device)
    for row, slot in zip(stacked, slots, strict=True):
        for offset, values in slot.pieces.items():
            row[offset : offset + len(values)] = values.to(row)
    return stacked
