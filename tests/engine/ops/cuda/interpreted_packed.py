"""Quantised products, experts and recurrent layers against the reference, in the interpreter."""

import dataclasses
import math

import pytest
import torch
import triton
import triton.language as tl

from inproc_llm.engine.ops import quantization, rounding
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.kernels import chunked_delta, delta, gather, quant_matmul, sequences
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.formats import INT8, MXFP4, Scales
from inproc_llm.engine.ops.types import DeltaParams, Experts, LinearWeight
from tests.engine.ops.cuda.interpreter import (
    BF16,
    CPU,
    F16,
    F32,
    assert_agrees,
    every_dtype,
    normal,
)

pytestmark = pytest.mark.usefixtures("seeded_and_poisoned")


def matrix(outputs, inputs, format, dtype, bias=True):
    weights = normal(outputs, inputs) * torch.rand(outputs, 1) * 3 * inputs**-0.5
    vector = normal(outputs, dtype=dtype) if bias else None
    if format is None:
        return LinearWeight(weights.to(dtype), vector, outputs, inputs)
    rows = rounding.quantize(weights, format)
    return LinearWeight(rows.codes.contiguous(), vector, outputs, inputs, format, rows.scales)


@every_dtype
@pytest.mark.parametrize("rows", [1, 70])
def test_int8_products(dtype, rows):
    weights = matrix(70, 300, INT8, dtype, bias=rows == 1)
    assert_agrees("linear", normal(rows, 300, dtype=dtype), weights)


@pytest.mark.parametrize(
    ("format", "dtype", "rows", "inputs", "splits"),
    [
        (INT8, F16, 8, 1024, 4),
        (INT8, BF16, 9, 700, 3),
        (INT8, F16, 65, 600, 3),
        (INT8, F32, 17, 72, 3),
        (MXFP4, BF16, 3, 288, 2),
        (MXFP4, F16, 3, 288, 2),
        (MXFP4, BF16, 33, 96, 2),
    ],
)
def test_split_products_leave_their_counters_at_zero(format, dtype, rows, inputs, splits):
    arrivals = torch.zeros(8, dtype=torch.int32)
    weights = dataclasses.replace(matrix(70, inputs, format, dtype), arrivals=arrivals)
    assert quant_matmul.plan_product(weights, dtype, rows).splits == splits
    assert_agrees("linear", normal(rows, inputs, dtype=dtype), weights)
    assert not arrivals.any()


@pytest.mark.parametrize(
    ("format", "dtype", "inputs", "bias"),
    [(INT8, F32, 300, True), (INT8, BF16, 40, False), (MXFP4, F16, 288, True)],
)
def test_many_rows_go_through_a_bounded_scratch(monkeypatch, format, dtype, inputs, bias):
    monkeypatch.setattr(quant_matmul, "_SCRATCH_BYTES", 1)
    monkeypatch.setattr(gather, "_UNPACK_OUTPUTS", 128)  # Fewer programs are quicker here.
    weights = matrix(270, inputs, format, dtype, bias)
    assert quant_matmul.scratch_outputs(weights, dtype) == 256
    rows = quant_matmul.FEWEST_UNPACKED_ROWS
    assert_agrees("linear", normal(rows, inputs, dtype=dtype), weights)


@pytest.mark.parametrize(("dtype", "rows"), [(F32, 64), (BF16, 32), (BF16, 64), (BF16, 256)])
def test_every_mxfp4_code_is_unpacked_exactly(dtype, rows):
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    scales = torch.randint(100, 140, (8, 2), dtype=torch.uint8)
    weights = LinearWeight(codes, None, 8, 64, MXFP4, Scales(scales))
    parts = torch.eye(max(rows, 64), 64, dtype=dtype).split(rows)
    found = torch.cat([kernels.linear(x, weights) for x in parts])[:64]
    assert found.T.float().equal(quantization.read(weights, slice(8), F32))


def experts(format, dtype, hidden, width, **options):
    bias, strides = "limit" in options, [size + -size % 32 for size in (2 * width, hidden)]
    gate_up = matrix(5 * strides[0], hidden, format, dtype, bias)
    down = matrix(5 * strides[1], width, format, dtype, bias)
    return Experts(5, 3, gate_up=gate_up, down=down, **options)


@pytest.mark.parametrize(
    ("format", "dtype", "rows", "hidden", "width", "options"),
    [
        (None, F32, 3, 40, 20, {"renormalize": False}),
        (None, F16, 100, 40, 20, {"renormalize": True}),
        (None, F16, 2, 136, 36, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
        (INT8, F16, 2, 140, 20, {"renormalize": False, "limit": 1.0, "alpha": 1.7}),
        (MXFP4, BF16, 27, 32, 32, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
        (INT8, BF16, 26, 40, 20, {"renormalize": True}),
        (MXFP4, F32, 2, 64, 32, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
        (MXFP4, BF16, 1, 96, 64, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
    ],
)
def test_experts(format, dtype, rows, hidden, width, options):
    logits = torch.randint(4, (rows, 5)).to(dtype)  # With ties.
    logits[:, 2] += 2  # More than a tile's worth of rows for one expert.
    mixture = experts(format, dtype, hidden, width, **options)
    assert_agrees("fused_moe", normal(rows, hidden, dtype=dtype), logits, mixture)


def test_a_row_of_nan_spoils_no_other_row():
    x, logits = normal(3, 40), normal(3, 5)
    x[1] = logits[1] = math.nan
    logits[2, :4] = -math.inf
    assert_agrees("fused_moe", x, logits, experts(None, F32, 40, 20, renormalize=True))


SHORT = [(5, 1), (0, 2), (1, 17)]
# A decode, a new prompt, the longest and shortest sequences of each kind, and whole chunks.
MIXED = [(5, 1), (0, 131), (3, 16), (2, 17), (7, 64)]


def recurrent_inputs(*shape, dtype, spans=SHORT):
    """The second sequence is new, in a slot that holds NaN."""
    batch = random_batch(spans, sum(new for _, new in spans) + 2, CPU)
    state = normal(len(spans) + 2, *shape, dtype=dtype)
    state[batch.state_indices[1]] = math.nan
    return state, batch


@every_dtype
@pytest.mark.parametrize("taps", [2, 4])
def test_causal_conv(dtype, taps):
    x, weight = normal(22, 140, dtype=dtype), normal(taps, 140, dtype=dtype)
    assert_agrees("causal_conv", x, weight, *recurrent_inputs(taps - 1, 140, dtype=dtype))


@pytest.mark.parametrize(("dtype", "key_heads", "value_dim"), [(F32, 2, 8), (BF16, 1, 20)])
def test_delta_rule(dtype, key_heads, value_dim):
    count = key_heads**2
    heads = DeltaParams(key_heads, count, 12, value_dim, normal(count) - 1, normal(count))
    qkv = normal(22, 24 * key_heads + count * value_dim, dtype=dtype)
    state, batch = recurrent_inputs(count, 12, value_dim, dtype=F32)
    assert_agrees("delta_rule", qkv, normal(22, 2 * count, dtype=dtype), heads, state, batch)


def test_causal_conv_of_prompts_among_decodes():
    state, batch = recurrent_inputs(3, 20, dtype=F32, spans=[*MIXED, (1, 65)])
    assert_agrees("causal_conv", normal(len(batch.positions), 20), normal(4, 20), state, batch)


def delta_inputs(dtype, key_heads, count, key_dim, value_dim, spans):
    """The state decays slowly, so that it matters to the last rows too."""
    heads = DeltaParams(key_heads, count, key_dim, value_dim, normal(count) - 4, normal(count))
    state, batch = recurrent_inputs(count, key_dim, value_dim, dtype=F32, spans=spans)
    rows = len(batch.positions)
    qkv = normal(rows, 2 * key_heads * key_dim + count * value_dim, dtype=dtype)
    qkv[-1] = math.nan  # Padding
    return qkv, normal(rows, 2 * count, dtype=dtype), heads, state, batch


@pytest.mark.parametrize(
    ("dtype", "sizes", "spans"),
    [
        (F32, (1, 1, 40, 12), MIXED),
        (F16, (2, 4, 12, 8), [(5, 1), (0, 66)]),
        (BF16, (1, 1, 16, 36), [(5, 1), (0, 17), (2, 65)]),
    ],
)
def test_delta_rule_of_prompts_among_decodes(monkeypatch, dtype, sizes, spans):
    if dtype == F32:  # Which the interpreter multiplies exactly, so that small slips show.
        monkeypatch.setattr(delta, "can_chunk", lambda heads, dtype: True)
    # Two programs, so that they take turns at three prompts.
    monkeypatch.setattr(chunked_delta, "MULTIPROCESSORS", 2)
    assert_agrees("delta_rule", *delta_inputs(dtype, *sizes, spans))


def test_a_prompt_that_repeats_one_key_stays_exact():
    """The worst case for inverting a chunk: every row overwrites all that the last one wrote."""
    qkv, gates, heads, state, batch = delta_inputs(F16, 1, 1, 16, 16, [(0, 64), (0, 17)])
    qkv[:, 16:32], gates[:, 0], gates[:, 1] = 30 * qkv[0, 16:32], 9, -9
    qkv[:, :16] = qkv[:, 16:32]
    assert_agrees("delta_rule", qkv, gates, heads, state, batch)


def test_a_prompt_of_nan_spoils_no_other_sequence():
    qkv, gates, heads, state, batch = delta_inputs(F16, 1, 1, 16, 16, [(1, 30), (0, 20), (1, 20)])
    qkv[30:50] = gates[30:50] = math.nan
    assert_agrees("delta_rule", qkv, gates, heads, state, batch)


@triton.jit
def _find_kernel(starts, count, out):
    sequence, chunk = sequences.find_chunk(starts, count, tl.program_id(0), 16, 64)
    tl.store(out + 2 * tl.program_id(0), sequence)
    tl.store(out + 2 * tl.program_id(0) + 1, chunk)


@pytest.mark.parametrize("counts", [[65, *[1] * 254, 17, 16, 129, 0], [65, 65, 17], [16, 16]])
def test_every_chunk_is_found_within_the_launch(counts):
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    expected = [[s, c] for s, n in enumerate(counts) if n > 16 for c in range(-(-n // 64))]
    assert sequences.most_chunks(sum(counts), len(counts), 16, 64) >= len(expected)
    out = torch.empty(len(expected) + 1, 2, dtype=torch.int32)
    _find_kernel[(len(out),)](starts, len(counts), out)
    assert out[:-1].tolist() == expected
    assert out[-1, 0] == len(counts)
