"""Adding each row's LoRA adapter to a layer's outputs: the definition that kernels follow."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..types import LoraEntry, LoraSlots


class LoraOps:
    def lora_add(
        self, y: Tensor, x: Tensor, slots: LoraSlots, first_part: int, widths: Sequence[int]
    ) -> None:
        """Add the adapters' products of `x` to `y`, a layer's outputs for it, in place.

        The layer has one to three parts side by side, of these `widths`, whose entries in the table
        begin at `first_part`. For a row of a slot, a part becomes `y + scale * x @ A.T @ B`. If the
        entry has vectors, that is then multiplied by the gains, and the shifts are added. Other
        rows, and parts of rank 0, are not touched. No row's result depends on another's adapter.
        """
        edges = list(pairwise(accumulate(widths, initial=0)))
        for slot, (start, stop) in enumerate(pairwise(slots.starts.tolist())):
            if start == stop:
                continue
            rows = slots.rows[start:stop].long()
            inputs, weights, vectors = x[rows].float(), slots.weights[slot], slots.vectors[slot]
            entries = slots.table[slot, first_part : first_part + len(widths)].tolist()
            for entry, (first, end) in zip(map(LoraEntry.unpack, entries), edges, strict=True):
                if not entry.rank:
                    continue
                a = _matrix(weights, entry.a, entry.rank, x.shape[1])
                b = _matrix(weights, entry.b, entry.rank, end - first)
                own = torch.addmm(y[rows, first:end].float(), entry.scale * (inputs @ a.T), b)
                if entry.vectors >= 0:
                    gains, shifts = _matrix(vectors, entry.vectors, 2, end - first)
                    own = own * gains + shifts
                y[rows, first:end] = own.to(y.dtype)


def _matrix(values: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    return values[offset : offset + rows * columns].view(rows, columns).float()
