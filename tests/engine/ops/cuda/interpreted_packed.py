"""Quantised products, experts and recurrent layers against the reference, in the interpreter."""

import math

import pytest
import torch

from inproc_llm.engine.ops import quantization
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.step_trials import random_batch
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
    if format == "dense":
        return LinearWeight(weights.to(dtype), vector, outputs, inputs)
    codes, scales = quantization.quantize(weights, format)
    return LinearWeight(codes.contiguous(), vector, outputs, inputs, format, scales)


@every_dtype
@pytest.mark.parametrize("rows", [1, 70])
def test_int8_products(dtype, rows):
    weights = matrix(70, 300, "int8", dtype, bias=rows == 1)
    assert_agrees("linear", normal(rows, 300, dtype=dtype), weights)


def test_every_mxfp4_code_is_unpacked_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    scales = torch.randint(100, 140, (8, 2), dtype=torch.uint8)
    found = kernels.linear(torch.eye(64), LinearWeight(codes, None, 8, 64, "mxfp4", scales))
    assert found.T.equal(quantization.dequantize(codes, scales, "mxfp4"))


def experts(format, dtype, hidden, width, **options):
    bias, strides = "limit" in options, [size + -size % 32 for size in (2 * width, hidden)]
    gate_up = matrix(5 * strides[0], hidden, format, dtype, bias)
    down = matrix(5 * strides[1], width, format, dtype, bias)
    return Experts(5, 3, gate_up=gate_up, down=down, **options)


@pytest.mark.parametrize(
    ("format", "dtype", "rows", "hidden", "width", "options"),
    [
        ("dense", F32, 3, 40, 20, {"renormalize": False}),
        ("dense", F16, 100, 40, 20, {"renormalize": True}),
        ("int8", BF16, 26, 40, 20, {"renormalize": True}),
        ("mxfp4", F32, 2, 64, 32, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
        ("mxfp4", BF16, 1, 96, 64, {"renormalize": True, "limit": 1.0, "alpha": 1.7}),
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
    assert_agrees("fused_moe", x, logits, experts("dense", F32, 40, 20, renormalize=True))


def recurrent_inputs(*shape, dtype):
    """The second sequence is new, in a slot that holds NaN."""
    batch = random_batch([(5, 1), (0, 2), (1, 17)], 22, CPU)
    state = normal(5, *shape, dtype=dtype)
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
