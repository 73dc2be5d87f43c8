"""Slots of random adapters, for the kernels of every back end."""

import random
from array import array
from itertools import accumulate

import torch

from inproc_llm.engine.ops.types import LORA_ALIGNMENT, LORA_ENTRY_WORDS, LoraEntry, LoraSlots

FIRST_PART = 2


def random_slots(ranks, inputs, widths, dtype=torch.float32, seed=0):
    """A slot for each of `ranks`, which has a rank for each part. Odd slots have vectors too.

    No row uses them yet, and what no entry points to is NaN.
    """
    generator, most = torch.Generator().manual_seed(seed), max(map(max, ranks))
    length = _aligned(len(widths) * (most * (inputs + max(widths)) + 2 * LORA_ALIGNMENT))
    weights = torch.full((len(ranks), length), torch.nan)
    vectors = torch.full((len(ranks), _aligned(2 * max(widths)) * len(widths)), torch.nan)
    table = torch.zeros(len(ranks), FIRST_PART + len(widths), LORA_ENTRY_WORDS, dtype=torch.int32)

    def fill(values, offset, count, size):
        values[offset : offset + count] = size * torch.randn(count, generator=generator)
        return offset + _aligned(count)

    for slot, own in enumerate(ranks):
        a = affine = 0
        for part, (rank, width) in enumerate(zip(own, widths, strict=True)):
            b = fill(weights[slot], a, rank * inputs, inputs**-0.5)
            entry = LoraEntry(rank, 0.5 + part, a, b, affine if slot % 2 else -1)
            table[slot, FIRST_PART + part] = torch.tensor(array("i", entry.pack()))
            a = fill(weights[slot], b, rank * width, max(rank, 1) ** -0.5)
            affine = fill(vectors[slot], affine, 2 * width, 1)
    starts, rows = (torch.zeros(size, dtype=torch.int32) for size in (len(ranks) + 1, 256))
    return LoraSlots(weights.to(dtype), vectors, table, most, starts, rows)


def assign_rows(slots, slot_of_row):
    """Give each row its slot, or none for -1."""
    own = [
        [n for n, of in enumerate(slot_of_row) if of == slot] for slot in range(len(slots.table))
    ]
    listed = [row for rows in own for row in rows]
    slots.starts.copy_(torch.tensor(list(accumulate(map(len, own), initial=0))))
    slots.rows[: len(listed)] = torch.tensor(listed, dtype=torch.int32)


def random_assignment(rows, num_slots, seed=0):
    return random.Random(seed).choices(range(-1, num_slots), k=rows)


def _aligned(count):
    return count + -count % LORA_ALIGNMENT
