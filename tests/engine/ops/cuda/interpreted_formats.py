"""Each format of weights, and adapters, against the reference in the interpreter."""

import dataclasses
import math

import pytest
import torch

from benchmarks.gpu.format_shapes import FORMATS, random_matrix
from inproc_llm.engine.ops import quantization
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.kernels import lora, quant_matmul
from inproc_llm.engine.ops.cuda.random_adapters import random_slots
from inproc_llm.engine.ops.formats import MXFP4, QuantFormat
from inproc_llm.engine.ops.rounding import INT4
from inproc_llm.engine.ops.types import Experts
from tests.engine.ops.cuda.interpreter import BF16, CPU, F16, F32, assert_agrees, normal

pytestmark = pytest.mark.usefixtures("seeded_and_poisoned")

EVERY_FORMAT = {
    **FORMATS,
    "W4A16": QuantFormat("int", 4, 64, BF16),
    "GPTQ-8": QuantFormat("int", 8, 32, F32, "zero_point"),
    "FP8 in small blocks": QuantFormat("e4m3", 8, 32),
    "int4": INT4,
    "Q4_1": QuantFormat("int", 4, 32, F16, "minimum"),
    "Q5_0": QuantFormat("int", 5, 32, F16),
    "Q5_K": QuantFormat("int", 5, 32, torch.int8, "minimum", F16),
    "MXFP4": MXFP4,
}
every_format = pytest.mark.parametrize("format", EVERY_FORMAT.values(), ids=EVERY_FORMAT)


@every_format
@pytest.mark.parametrize("inputs", [512, 288, 275])  # Whole tiles, whole words, and neither.
def test_every_weight_is_decoded_as_the_reference_does(format, inputs):
    table = random_matrix(format, 7, inputs, CPU)
    ids = torch.tensor([6, 0, 3, 3, 1, 2, 5, 4], dtype=torch.int32)
    found = torch.empty(len(ids), inputs)
    kernels.read_rows(found, table, ids)
    expected = quantization.read(table, ids, F32)
    # Only a float32 scale's product with a zero point is rounded, where the reference subtracts.
    is_rounded = (format.offset, format.scale_dtype) == ("zero_point", F32)
    allowed = 2e-7 * float(expected.abs().max()) if is_rounded else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


@every_format
@pytest.mark.parametrize(
    ("dtype", "rows", "inputs"), [(F16, 2, 512), (BF16, 9, 275), (F16, 33, 288), (F32, 3, 80)]
)
def test_products_in_each_tiling(format, dtype, rows, inputs):
    matrix = random_matrix(format, 20, inputs, CPU)
    matrix = dataclasses.replace(matrix, bias=normal(20, dtype=dtype))
    assert_agrees("linear", normal(rows, inputs, dtype=dtype), matrix)
    assert not matrix.arrivals.any()


def test_many_rows_of_a_gated_product():
    rows, matrix = quant_matmul.FEWEST_UNPACKED_ROWS, random_matrix(FORMATS["Q4_K"], 20, 256, CPU)
    assert_agrees("gated_linear", normal(rows, 256, dtype=F16), matrix)


@pytest.mark.parametrize(("name", "rows"), [("AWQ", 2), ("FP8", 2), ("Q6_K", 2), ("NVFP4", 30)])
def test_experts(name, rows):
    gate_up = random_matrix(FORMATS[name], 3 * 64, 48, CPU)
    down = random_matrix(FORMATS[name], 3 * 64, 20, CPU)
    x, logits = normal(rows, 48, dtype=F16), normal(rows, 3, dtype=F16)
    assert_agrees("fused_moe", x, logits, Experts(3, 2, True, gate_up, down))


def test_gathering_columns():
    assert_agrees("gather_columns", normal(2, 1030), torch.randperm(1030, dtype=torch.int32))


# Seventeen rows of one slot, a slot with none, and rows with no adapter.
MIXTURE = [2, -1, 0, *[2] * 16, 3, -1, 0]


@pytest.mark.parametrize(
    ("dtype", "inputs", "widths", "ranks", "slot_of"),
    [
        (F32, 131, (130, 7, 33), [(3, 0, 17), (1, 1, 1), (2, 16, 5), (0, 0, 0)], MIXTURE),
        (F16, 520, (16, 16), [(37, 4), (8, 8), (1, 64), (32, 33)], MIXTURE),
        (BF16, 40, (24,), [(4,)], [0]),
        (F32, 40, (24,), [(4,), (4,), (4,)], [2, 1, 0]),
    ],
)
def test_adapters(dtype, inputs, widths, ranks, slot_of):
    x, y = (normal(len(slot_of), width, dtype=dtype) for width in (inputs, sum(widths)))
    slots = random_slots(ranks, max(map(max, ranks)), slot_of, x, widths)
    assert_agrees("lora_add", y, x, slots, 1, widths)


def test_adapters_of_many_rows_are_not_split(monkeypatch):
    monkeypatch.setattr(lora, "MOST_SPLIT_ROWS", 2)
    test_adapters(F32, 131, (24,), [(4,), (9,)], [1, 0, -1])


def test_a_row_depends_on_no_other_and_one_with_no_adapter_keeps_its_bits():
    x, y = normal(4, 70), normal(4, 20)
    alone, mixed = y.clone(), y.clone()
    for out, slot_of in ((alone, [1, -1, -1, -1]), (mixed, [1, 0, 1, -1])):
        slots = random_slots([(3,), (5,)], 5, slot_of, x, (20,), torch.Generator())
        kernels.lora_add(out, x, slots, 1, (20,))
        x[1:] = math.nan
    assert mixed[0].equal(alone[0])
    assert not alone[0].equal(y[0])
    assert alone[1:].equal(y[1:])
    assert mixed[3].equal(y[3])
