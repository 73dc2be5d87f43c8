"""The C kernels for quantised weights, against the weights that plain torch expands them to."""

import math

import pytest
import torch

from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from inproc_llm.engine.ops.formats import E2M1, INT8, MXFP4, QuantFormat, Scales
from inproc_llm.engine.ops.quantization import QuantizedRows, pack_codes, row_layout
from inproc_llm.engine.ops.rounding import INT4
from inproc_llm.engine.ops.types import Experts

HALF, BFLOAT, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
UNEVEN = tuple(torch.linspace(-1, 0.9, 16).tan().tolist())
FORMATS = {
    "int8": INT8,
    "int4": INT4,
    "mxfp4": MXFP4,
    "awq": QuantFormat("int", 4, 128, HALF, "zero_point"),
    "w4a16": QuantFormat("int", 4, 64, BFLOAT),
    "gptq8": QuantFormat("int", 8, 64, HALF, "zero_point"),
    "fp8": QuantFormat("e4m3", 8, 128),
    "nf4": QuantFormat("table", 4, 64, table=UNEVEN),
    "nvfp4": QuantFormat("table", 4, 16, E4M3, block_dtype=torch.float32, table=E2M1),
    "q8_0": QuantFormat("int", 8, 32, HALF),
    "q4_0": QuantFormat("int", 4, 32, HALF),
    "q5_0": QuantFormat("int", 5, 32, HALF),
    "q5_1": QuantFormat("int", 5, 32, HALF, "minimum"),
    "q4_k": QuantFormat("int", 4, 32, torch.int8, "minimum", HALF),
    "q6_k": QuantFormat("int", 6, 16, torch.int8, block_dtype=HALF),
    "wide6": QuantFormat("int", 6, 128, torch.float32, "zero_point", BFLOAT),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(
    scope="module",
    params=[(dtype, isa) for isa in instruction_sets() for dtype in (torch.float32, BFLOAT)],
    ids=lambda param: f"{param[1]}-{param[0].itemsize * 8}",
)
def ops(request):
    return CpuOps(*request.param, threads=2)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_scales(shape, dtype):
    if dtype == torch.uint8:
        return torch.randint(120, 126, shape, dtype=dtype)
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype)
    return (torch.randn(shape) / 16).to(dtype)


def random_rows(format, outputs, inputs):
    codes = torch.randint(2**format.bits, (outputs, inputs), dtype=torch.uint8)
    if format.kind == "e4m3":
        codes[codes % 128 == 127] = 0  # These two stand for NaN.
    _, *parts = row_layout(format, inputs)
    scales = Scales(*(part and random_scales((outputs, part[0]), part[1]) for part in parts))
    if format.offset == "zero_point":
        points = torch.randint(2**format.bits, scales.groups.shape, dtype=torch.uint8)
        scales = scales._replace(offsets=points)
    return QuantizedRows(format, inputs, pack_codes(codes, format), scales)


def filled_matrix(ops, rows, bias=None):
    matrix = ops.new_quantized_matrix(len(rows), rows.inputs, bias is not None, rows.format)
    # In two parts that meet inside a panel, the later one first.
    for part in (slice(len(rows) // 3, len(rows)), slice(0, len(rows) // 3)):
        ops.write_matrix(matrix, part.start, rows[part].codes)
        ops.write_scales(matrix, part.start, rows[part].scales)
    if bias is not None:
        matrix.bias.copy_(bias)
    return matrix


def rounds_to_bytes(ops, format):
    return ops.dtype != torch.float32 and format.kind == "int" and format.bits < 8


def tolerance(ops, format):
    if rounds_to_bytes(ops, format):
        return 2e-2
    return 1e-3 if ops.dtype != torch.float32 and format.table == UNEVEN else 2e-4


def assert_close(found, expected, tolerance):
    """Relative to each row's largest value, as the rounding of activations is."""
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all()


@each_format
def test_a_product_matches_and_ignores_other_rows(ops, format):
    for outputs, inputs in ((3, 1), (33, 17), (32, 128), (75, 288), (40, 531)):
        rows, bias, x = random_rows(format, outputs, inputs), torch.randn(outputs), randn(inputs)
        matrix = filled_matrix(ops, rows, bias)
        found = ops.linear(x, matrix)
        assert_close(found, x @ rows.dequantize().T + bias, tolerance(ops, format))
        for count in range(1, 14):
            assert ops.linear(x[count : 2 * count], matrix).equal(found[count : 2 * count])


def randn(inputs):
    x = torch.randn(29, inputs)
    x[1], x[2, 0], x[3] = 0, 3000, x[3] * 1e-20
    return x


@each_format
def test_activations_that_need_no_rounding_give_the_exact_product(ops, format):
    rows, x = random_rows(format, 40, 531), torch.randint(-127, 128, (7, 531)).float()
    x[:, ::16] = 127
    allowed = 2e-6 if rounds_to_bytes(ops, format) else tolerance(ops, format)
    expected = x.double() @ rows.dequantize().double().T
    assert_close(ops.linear(x, filled_matrix(ops, rows)), expected, allowed)


@each_format
def test_the_largest_codes_and_activations_do_not_overflow(ops, format):
    extremes = [126, 254] if format.kind == "e4m3" else [0, 7, 2**format.bits - 1]
    codes = torch.tensor(extremes, dtype=torch.uint8)[:, None].repeat(1, 512)
    scales = random_rows(format, len(codes), 512).scales
    rows = QuantizedRows(format, 512, pack_codes(codes, format), scales)
    x = torch.tensor([[1e25], [-1e25]]).repeat(1, 512)
    assert_close(ops.linear(x, filled_matrix(ops, rows)), x @ rows.dequantize().T, 1e-3)


@each_format
def test_rounding_activations_does_not_hide_a_nan(ops, format):
    x = torch.randn(5, 160)
    x[1, 137], x[3, 2] = math.nan, math.inf
    found = ops.linear(x, filled_matrix(ops, random_rows(format, 40, 160)))
    assert not found[1::2].isfinite().any()
    assert found[::2].isfinite().all()


@each_format
def test_an_embedding_has_the_weights(ops, format):
    rows, token_ids = random_rows(format, 75, 275), ints([0, 74, 31, 32, 17, 0])
    table = filled_matrix(ops, rows)
    expected = rows.dequantize()[token_ids]
    assert_close(ops.embed(table, token_ids), expected, 1e-6 if format.offset else 0)
    with pytest.raises(IndexError):
        ops.embed(table, ints([75]))


@each_format
def test_experts_match_and_ignore_other_rows(ops, format):
    reference = Ops(torch.device("cpu"), torch.float32)
    stacks = [random_rows(format, 3 * 96, 70), random_rows(FORMATS["q6_k"], 3 * 96, 48)]
    own, plain = (
        Experts(3, 2, True, *(filled_matrix(o, rows) for rows in stacks)) for o in (ops, reference)
    )
    x, logits = torch.randn(20, 70), torch.randn(20, 3)
    found = ops.fused_moe(x, logits, own)
    allowed = 1e-3 if ops.dtype == torch.float32 else 5e-2
    assert_close(found, reference.fused_moe(x, logits, plain), allowed)
    for rows in (slice(0, 1), slice(3, 9)):
        assert ops.fused_moe(x[rows], logits[rows], own).equal(found[rows])


@each_format
def test_weights_take_no_more_memory_than_in_plain_rows(ops, format):
    rows = random_rows(format, 32, 2048)
    plain = sum(x.nbytes for x in (rows.codes, *rows.scales) if x is not None)
    assert sum(x.nbytes for x in filled_matrix(ops, rows).tensors) == plain


def test_codes_and_scales_of_another_shape_are_refused(ops):
    rows, other = (random_rows(FORMATS["q4_k"], 5, inputs) for inputs in (64, 96))
    matrix = filled_matrix(ops, rows)
    for call in (
        lambda: ops.write_matrix(matrix, 0, other.codes),
        lambda: ops.write_scales(matrix, 0, other.scales),
        lambda: ops.write_matrix(matrix, 1, rows.codes),
        lambda: ops.write_scales(matrix, 1, rows.scales),
    ):
        with pytest.raises(ValueError, match=r"Expected a contiguous|outside the matrix"):
            call()


def test_gathering_columns(ops):
    x = torch.randn(3, 5)
    assert ops.gather_columns(x, ints([4, 0, 4, 2])).equal(x[:, [4, 0, 4, 2]])
    for column in (5, -1):
        with pytest.raises(IndexError):
            ops.gather_columns(x, ints([column]))
