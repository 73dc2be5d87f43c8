"""The operation that adds adapters, on the C kernels."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..reference.ops import Ops
from ..types import LORA_ENTRY_WORDS, MAX_LORA_PARTS, LoraSlots
from .checks import checked, indices
from .program import CpuRuntime
from .quantized import FORMATS


class CpuLoraOps(Ops):
    runtime: CpuRuntime

    def lora_add(
        self, y: Tensor, x: Tensor, slots: LoraSlots, first_part: int, widths: Sequence[int]
    ) -> None:
        (rows, inputs), (count, parts, _) = x.shape, slots.table.shape
        if len(widths) > MAX_LORA_PARTS or not 0 <= first_part <= parts - len(widths):
            raise ValueError(f"A table of {parts} parts lacks {len(widths)} from {first_part} on.")
        weights, vectors = slots.weights.shape[1], slots.vectors.shape[1]
        self.runtime.call(
            "lora_add",
            rows,
            checked(y, rows, sum(widths)),
            checked(x, rows, inputs),
            checked(slots.weights, count, weights, dtype=self.dtype),
            checked(slots.vectors, count, vectors),
            indices(slots.table, count, parts, LORA_ENTRY_WORDS),
            indices(slots.starts, count + 1),
            indices(slots.rows, len(slots.rows)),
            *(FORMATS[self.dtype], count, weights, vectors, parts, slots.max_rank, len(slots.rows)),
            *(first_part, inputs, len(widths), *widths, *[0] * (MAX_LORA_PARTS - len(widths))),
        )
