"""The C kernels for experts and Gated DeltaNet, against the reference ops."""

import dataclasses
import itertools
import math

import pytest
import torch

from inproc_llm.engine.models.parameters import write_weights
from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from inproc_llm.engine.ops.formats import INT8, MXFP4
from inproc_llm.engine.ops.types import DeltaParams, Experts, ForwardBatch, Norm

REFERENCE = Ops(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module", params=instruction_sets())
def ops(request):
    return CpuOps(torch.float32, request.param, threads=2)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(found, expected, tolerance=1e-4):
    """Relative to each row's largest value, as the rounding of activations is."""
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all()


def new_matrix(ops, outputs, inputs, format, bias=True):
    if format is None:
        matrix = ops.new_matrix(outputs, inputs, bias)
    else:
        matrix = ops.new_quantized_matrix(outputs, inputs, bias, format)
    weights = (randn(outputs, inputs) * inputs**-0.5).to(torch.bfloat16)
    # In two parts that meet inside a panel, the later one first.
    for first, end in ((outputs // 3, outputs), (0, outputs // 3)):
        write_weights(ops, matrix, first, weights[first:end])
    if bias:
        matrix.bias.copy_(randn(outputs))
    return matrix


def new_experts(ops, format, hidden, inner, count=7, top_k=3, renormalize=True, **activation):
    gate_up, down = (
        new_matrix(ops, count * (outputs + -outputs % 32), inputs, format, bias=bool(activation))
        for outputs, inputs in ((2 * inner, hidden), (hidden, inner))
    )
    return Experts(count, top_k, renormalize, gate_up, down, **activation)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": None, "hidden": 37, "inner": 21},
        {"format": None, "hidden": 70, "inner": 9, "renormalize": False, "top_k": 1},
        {"format": None, "hidden": 33, "inner": 50, "top_k": 7, "limit": 0.7, "alpha": 1.7},
        {"format": INT8, "hidden": 150, "inner": 131, "renormalize": False},
        {"format": MXFP4, "hidden": 96, "inner": 160, "limit": 1.0, "alpha": 1.702},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_experts_match_and_ignore_other_rows(ops, settings):
    experts, x, logits = new_experts(ops, **settings), randn(40, settings["hidden"]), randn(40, 7)
    logits[:, 2] -= 50  # An expert with no rows, and then ties.
    logits[5], logits[6] = 0, logits[6].round()
    found = ops.fused_moe(x, logits, experts)
    assert_close(found, REFERENCE.fused_moe(x, logits, new_experts(REFERENCE, **settings)), 2e-4)
    for rows in (slice(0, 1), slice(3, 9), slice(9, 40)):
        assert ops.fused_moe(x[rows], logits[rows], experts).equal(found[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_in_16_bits(ops, dtype):
    narrow = CpuOps(dtype, ops.runtime.instruction_set, threads=2)
    x, logits = randn(15, 70), randn(15, 7)
    found, expected = (
        o.fused_moe(x, logits, new_experts(o, None, 70, 45)) for o in (narrow, REFERENCE)
    )
    assert_close(found, expected, 2e-2)


def test_nan_router_logits_spoil_only_their_row(ops):
    experts, x, logits = new_experts(ops, None, 37, 21), randn(4, 37), randn(4, 7)
    expected = ops.fused_moe(x, logits, experts)
    logits[1] = math.nan
    found = ops.fused_moe(x, logits, experts)
    assert found[1].isnan().all()
    assert found[[0, 2, 3]].equal(expected[[0, 2, 3]])


def test_experts_that_do_not_fit_their_matrices_are_refused(ops):
    experts = new_experts(ops, None, 37, 21)
    for wrong in ({"count": 14}, {"count": 6}, {"top_k": 8}):
        changed = dataclasses.replace(experts, **wrong)
        with pytest.raises(ValueError, match=r"do not stack|Cannot choose"):
            ops.fused_moe(randn(2, 37), randn(2, changed.count), changed)


@pytest.mark.parametrize("width", [1, 19, 64])
def test_gates(ops, width):
    x, gate, addend = (randn(5, 3 * width, seed=seed) * 30 for seed in range(3))
    for inputs in ((x, gate), (x, randn(5, 1), addend)):
        assert_close(ops.sigmoid_gate(*inputs), REFERENCE.sigmoid_gate(*inputs), 1e-5)
    inputs = (x, gate, Norm(randn(width), 1e-6))
    assert_close(ops.gated_rms_norm(*inputs), REFERENCE.gated_rms_norm(*inputs), 1e-5)


def recurrent_batch(chunks):
    """From each sequence's slot, start and end, with two unused entries after them."""
    starts = [0, *itertools.accumulate(end - start for _, start, end in chunks)]
    fields = dict.fromkeys((field.name for field in dataclasses.fields(ForwardBatch)), ints([]))
    fields["query_start_loc"] = ints(starts + starts[-1:] * 2)
    fields["seq_lens"] = ints([end for _, _, end in chunks] + [0, 0])
    fields["state_indices"] = ints([slot for slot, _, _ in chunks] + [0, 0])
    return ForwardBatch(**fields)


def run_in_steps(operation, inputs, state_shape, steps):
    """Each slot's outputs. `inputs[slot]` are its rows; unwritten state and padding are NaN."""
    state = torch.full((len(inputs), *state_shape), math.nan)
    outputs = {}
    for chunks in steps:
        rows = [inputs[slot, start:end] for slot, start, end in chunks]
        padded = torch.cat([*rows, torch.full_like(inputs[0, :2], math.nan)])
        result = operation(padded, state, recurrent_batch(chunks))
        *parts, padding = result.split([*map(len, rows), 2])
        assert not padding.any()
        for (slot, start, _), part in zip(chunks, parts, strict=True):
            outputs[slot] = torch.cat([outputs[slot], part]) if start else part
    return torch.cat([outputs[slot] for slot in sorted(outputs)])


WHOLE = [[(1, 0, 20), (2, 0, 9), (3, 0, 4)]]
# Chunks shorter than the convolution, and a sequence that starts again in its used slot.
CHUNKED = [
    [(3, 0, 1), (1, 0, 2), (2, 0, 7)],
    [(1, 2, 3), (3, 1, 2)],
    [(2, 0, 8), (1, 3, 19), (3, 2, 4)],
    [(1, 19, 20), (2, 8, 9)],
]


def assert_recurrence_matches(ops, operation_of, width, state_shape):
    inputs = randn(4, 20, width) * 2
    found = run_in_steps(operation_of(ops), inputs, state_shape, WHOLE)
    assert run_in_steps(operation_of(ops), inputs, state_shape, CHUNKED).equal(found)
    assert_close(found, run_in_steps(operation_of(REFERENCE), inputs, state_shape, CHUNKED))


@pytest.mark.parametrize(("taps", "width"), [(4, 7), (2, 64), (4, 1100)])
def test_the_convolution_however_it_is_chunked(ops, taps, width):
    def operation_of(ops):
        return lambda x, state, batch: ops.causal_conv(x, randn(taps, width), state, batch)

    assert_recurrence_matches(ops, operation_of, width, (taps - 1, width))


@pytest.mark.parametrize("shape", [(1, 1, 3, 5), (2, 6, 17, 83), (2, 2, 128, 128)])
def test_the_delta_rule_however_it_is_chunked(ops, shape):
    key_heads, count, key_dim, value_dim = shape
    heads = DeltaParams(*shape, randn(count) - 1, torch.linspace(-3, 25, count))
    width = 2 * key_heads * key_dim + count * value_dim

    def operation_of(ops):
        return lambda x, state, batch: ops.delta_rule(
            x[:, :width].contiguous(), x[:, width:].contiguous(), heads, state, batch
        )

    assert_recurrence_matches(ops, operation_of, width + 2 * count, (count, key_dim, value_dim))


@pytest.mark.parametrize("chunk", [(2, 0, 3), (-1, 0, 3), (1, 0, 4)])
def test_a_slot_or_row_out_of_range_is_an_error(ops, chunk):
    with pytest.raises(IndexError):
        ops.causal_conv(randn(3, 8), randn(4, 8), torch.zeros(2, 3, 8), recurrent_batch([chunk]))
