"""The C kernel that adds adapters, against the reference, on every instruction set at hand."""

import random

import pytest
import torch

from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from inproc_llm.engine.ops.cuda.random_adapters import random_slots
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.types import LoraEntry

RANKS = [(16, 16, 16), (1, 0, 37), (0, 0, 0), (5, 8, 3)]
ROWS, FIRST_PART = 90, 1


def added(ops, y, x, slots, widths):
    y = y.clone()
    ops.lora_add(y, x, slots, FIRST_PART, widths)
    return y


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "widths"), [(1, [1]), (64, [128, 64]), (131, [1100, 17, 70])])
def test_each_row_gets_its_adapter_whatever_its_neighbours(isa, dtype, inputs, widths):
    def slots_for(slot_of_row):
        ranks = [own[: len(widths)] for own in RANKS]
        most, generator = max(map(max, ranks)), torch.Generator().manual_seed(0)
        return random_slots(ranks, most, slot_of_row, x.to(dtype), widths, generator)

    torch.manual_seed(0)
    x, y = torch.randn(ROWS, inputs), torch.randn(ROWS, sum(widths))
    slot_of_row = random.Random(0).choices(range(-1, len(RANKS)), k=ROWS)
    slots = slots_for(slot_of_row)
    whole = added(CpuOps(dtype, isa, threads=3), y, x, slots, widths)
    expected = added(Ops(torch.device("cpu"), dtype), y, x, slots, widths)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-5)
    untouched = [slot in (-1, 2) for slot in slot_of_row]
    assert whole.eq(y).all(1).tolist() == untouched
    ops = CpuOps(dtype, isa, threads=1)
    for count in (1, 2, 3, 7, 20):
        slots = slots_for(slot_of_row[-count:])
        assert added(ops, y[-count:], x[-count:], slots, widths).equal(whole[-count:])


@pytest.mark.parametrize(
    ("tensor", "place", "value"),
    [
        ("rows", 0, 4),
        ("rows", 0, -1),
        ("starts", 1, 300),
        ("starts", 1, -1),
        *(("table", (0, FIRST_PART, LoraEntry._fields.index(field)), 2**30) for field in "ab"),
        ("table", (0, FIRST_PART, 0), 9),
        ("table", (0, FIRST_PART, 4), 2**30),
    ],
)
def test_an_index_out_of_range_is_refused(tensor, place, value):
    slots = random_slots([(8,)], 8, [0] * 4, torch.zeros(4, 16), [16])
    getattr(slots, tensor)[place] = value
    with pytest.raises(IndexError):
        added(CpuOps(torch.float32), torch.zeros(4, 16), torch.zeros(4, 16), slots, [16])
