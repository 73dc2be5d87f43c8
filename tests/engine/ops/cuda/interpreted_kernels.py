"""Every kernel against its reference operation, in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so `test_interpreted.py` runs this file in
a process of its own.
"""

import dataclasses
import math

import pytest
import torch

from inproc_llm.engine.memory import reserve
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.kernels import matmul, paged_attention
from inproc_llm.engine.ops.cuda.ops import CudaOps
from inproc_llm.engine.ops.cuda.self_test import disagreement
from inproc_llm.engine.ops.cuda.step_trials import random_batch, sample_settings
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.request_table import FLAGS, NUM_LOGPROBS, PROCESSED_LOGPROBS
from inproc_llm.engine.ops.types import AttentionParams, Norm
from tests.engine.ops.cuda.interpreter import (
    BF16,
    CPU,
    F16,
    F32,
    assert_agrees,
    every_dtype,
    normal,
)
from tests.engine.ops.step_calls import STEP_CALLS, assert_same_effects, step_trials

pytestmark = pytest.mark.usefixtures("seeded_and_poisoned")


@every_dtype
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_norms_gates_and_activation(dtype, offset):
    x, other = normal(3, 1100, dtype=dtype), normal(3, 1100, dtype=dtype)
    norm = Norm(normal(1100, dtype=dtype), 0.1, offset)
    assert_agrees("add_rms_norm", x, other, norm)
    assert_agrees("add_rms_norm", x, None, norm)
    assert_agrees("gated_rms_norm", x[:, :60].clone(), other[:, :60].clone(), Norm(x[0, :20], 0.1))
    assert_agrees("silu_and_mul", torch.cat([x, other], dim=1))
    assert_agrees("sigmoid_gate", x, other, None)
    assert_agrees("sigmoid_gate", x, normal(3, 1, dtype=dtype), other)


@pytest.mark.parametrize(
    ("dtype", "rotated", "normed"),
    [(F32, 24, True), (F32, 12, True), (F32, 0, False), (F16, 24, False), (BF16, 24, True)],
)
def test_rotate_and_cache(dtype, rotated, normed):
    heads = AttentionParams(6, 2, 24, 1.0)
    batch = random_batch([(14, 4), (0, 1)], 6, CPU)
    norms = Norm(normal(24, dtype=dtype), 0.1, 1.0), Norm(normal(24, dtype=dtype), 0.3)
    angles = normal(6, rotated) if rotated else None
    cache = normal(4, 2, 2, 16, 24, dtype=dtype)
    qkv = normal(6, 240, dtype=dtype)
    assert_agrees(
        "rotate_and_cache", qkv, angles, norms if normed else None, heads, cache, batch.slot_mapping
    )


def attention_inputs(heads, spans, rows, dtype=F32):
    """Whatever lies in the cache beyond a sequence's end is NaN."""
    batch = random_batch(spans, rows, CPU)
    cache = normal(len(batch.kv_indices) + 1, 2, heads.kv_heads, 16, heads.head_dim, dtype=dtype)
    cache[0] = math.nan
    for span, end in zip(spans, batch.kv_indptr[1:], strict=True):
        cache[batch.kv_indices[end - 1], :, :, (sum(span) - 1) % 16 + 1 :] = math.nan
    return normal(rows, heads.query_heads * heads.head_dim, dtype=dtype), heads, cache, batch


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "heads"),
    [
        (F32, AttentionParams(6, 2, 12, 0.4)),
        (F32, AttentionParams(1, 1, 16, 0.4, window=9, soft_cap=2.0)),
        (F32, AttentionParams(4, 2, 16, 0.4, window=70, sinks=torch.tensor([0.0, 3.0, -2.0, 1.0]))),
        (F32, AttentionParams(20, 1, 16, 0.4, window=1)),
        (F16, AttentionParams(4, 1, 96, 0.1)),
        (BF16, AttentionParams(4, 1, 128, 0.1)),
    ],
)
def test_attention_on_prompt_decode_and_draft_rows(monkeypatch, dtype, heads, splits):
    monkeypatch.setattr(paged_attention, "split_count", lambda rows, kv_heads: splits)
    spans = [(130, 1), (0, 7), (62, 4), (15, 1)]
    assert_agrees("attention", *attention_inputs(heads, spans, 15, dtype))


@pytest.mark.parametrize(
    "heads",
    [
        AttentionParams(3, 1, 16, 0.3, window=80),
        AttentionParams(4, 2, 16, 0.3),
        AttentionParams(3, 1, 24, 0.3, soft_cap=2.0, sinks=torch.tensor([0.0, 3.0, -2.0])),
    ],
)
def test_attention_with_tall_tiles(monkeypatch, heads):
    monkeypatch.setattr(paged_attention, "MOST_DECODE_ROWS", 100)
    monkeypatch.setattr(paged_attention, "_PROGRAMS_WANTED", 100)
    spans = [(3, 1), (70, 75), (0, 22), (127, 1), (63, 2)]
    assert_agrees("attention", *attention_inputs(heads, spans, 128, F16))


def test_attention_with_the_most_splits():
    assert paged_attention.split_count(1, 1) == 32
    assert_agrees("attention", *attention_inputs(AttentionParams(2, 1, 16, 0.3), [(2100, 1)], 1))


def test_attention_finds_sequences_past_its_first_block(monkeypatch):
    monkeypatch.setattr(paged_attention, "_SEQUENCES_AT_ONCE", paged_attention.tl.constexpr(4))
    monkeypatch.setattr(paged_attention, "_PROGRAMS_WANTED", 1)
    spans = [(past, 1) for past in range(10)]
    assert_agrees("attention", *attention_inputs(AttentionParams(2, 1, 16, 0.3), spans, 12))


def test_cache_offsets_past_32_bits():
    heads, page = AttentionParams(1, 1, 16, 0.3), 2**31 // 512 + 5
    cache = reserve((page + 1, 2, 1, 16, 16), F16)  # Untouched pages take no memory.
    batch = random_batch([(0, 1)], 1, CPU)
    batch.kv_indices[0], batch.slot_mapping[0] = page, page * 16
    qkv = normal(1, 48, dtype=F16)
    queries = kernels.rotate_and_cache(qkv, None, None, heads, cache, batch.slot_mapping)
    assert cache[page, 1, 0, 0].equal(qkv[0, 32:])
    assert kernels.attention(queries, heads, cache, batch).equal(qkv[:, 32:])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inputs", "bias"),
    [(F16, 1, 128, 256, False), (BF16, 16, 70, 1100, True), (F16, 5, 2, 7, True)],
)
def test_the_product_for_few_rows(monkeypatch, dtype, rows, outputs, inputs, bias, gated):
    monkeypatch.setattr(matmul, "can_chain", lambda: True)
    monkeypatch.setattr(matmul, "F", None)  # So that cuBLAS cannot stand in.
    matrix = CudaOps(CPU, dtype).new_matrix(outputs, inputs, bias)
    matrix.data.copy_(normal(outputs, inputs) * inputs**-0.5)
    if bias:
        matrix.bias.normal_()
    x = normal(rows * 3 if gated else rows, inputs, dtype=dtype)
    for own in (matrix, matrix, dataclasses.replace(matrix, arrivals=None)):
        assert_agrees("gated_linear" if gated else "linear", x, own)
    assert not matrix.arrivals.any()


FILTERS = [
    (0, 1, 0, 0),
    (1, 1, 0, 0),
    (0.6, 0.95, 0, 20),
    (5, 1, 0, 1),
    (5, 1, 0, 3),
    (2, 0.5, 0, 0),
    (0.7, 0.9, 0, 0),
    (9, 0.0, 0, 0),
    (3, 1, 0.4, 0),
    (3, 1, 1.0, 0),
    (9, 0.3, 0.01, 4500),
    (9, 1, 0, 2**31 - 1),
    (1e-42, 0.9, 0, 0),
]


@pytest.mark.parametrize(("dtype", "width"), [(F32, 275), (F16, 64), (BF16, 9000)])
def test_sampling_draws_the_reference_token(dtype, width):
    logits = 3 * normal(len(FILTERS), width, dtype=dtype)
    assert_agrees("sample", logits, sample_settings(FILTERS, CPU))


def test_sampling_keeps_ties_and_skips_what_is_ruled_out():
    logits = torch.randint(3, (24, 70)).float()
    logits[:, ::3] = -math.inf
    logits[16:, 5:] = -math.inf  # Fewer tokens than top_k.
    filters = [(4, 1, 0, 2), (4, 0.2, 0, 0), (0, 1, 0, 0), (4, 0.9, 0, 30)] * 6
    assert_agrees("sample", logits, sample_settings(filters, CPU))


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_rows_that_are_not_finite(temperature):
    logits = normal(3, 50)
    logits[0, 7], logits[1], logits[2, [9, 30]] = math.nan, -math.inf, math.inf
    settings = sample_settings([(temperature, 0.9, 0, 5)] * 3, CPU)
    assert kernels.sample(logits, settings).tolist() == [-1, -1, 9]


def wrong(gate_up):
    return gate_up[:, : gate_up.shape[1] // 2].clone()


def raising(gate_up):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(("kernel", "reason"), [(wrong, "values differ"), (raising, "shared")])
def test_a_kernel_that_fails_its_trial_is_replaced(monkeypatch, caplog, kernel, reason):
    ops, x = CudaOps(CPU, F32), normal(2, 8)
    monkeypatch.setattr(kernels, "silu_and_mul", kernel)
    ops.sigmoid_gate(x, x)
    assert ops.name == "cuda"
    for rows in (x, x, x[:, :4]):
        assert ops.silu_and_mul(rows).equal(Ops(CPU, F32).silu_and_mul(rows))
    assert (ops.name, list(ops.fallbacks)) == ("reference", ["silu_and_mul"])
    [warning] = caplog.messages
    assert "silu_and_mul" in warning
    assert reason in warning


def test_a_trial_notices_a_stray_write():
    def stray(x, state):
        state[0, 0] += 1
        return x

    assert "1 of its 6 values" in disagreement(stray, lambda x, _: x, [normal(2), normal(2, 3)])


@pytest.mark.parametrize("name", STEP_CALLS)
@pytest.mark.parametrize(("dtype", "width", "max_seqs"), [(F32, 9, 3), (BF16, 4200, 7)])
def test_the_operations_around_the_model(name, dtype, width, max_seqs):
    reference = getattr(Ops(CPU, dtype), name)
    for arguments in step_trials(name, width, max_seqs, dtype):
        assert_same_effects(getattr(kernels, name), reference, arguments)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_processed_logprobs_follow_the_samplers_own_floors(dtype):
    """Of negative logits with many ties, some of which are ruled out."""
    logits = (3 * normal(len(FILTERS), 300) - 20).round().to(dtype)
    logits[::2, 4:] = -math.inf
    settings = sample_settings(FILTERS, CPU)
    settings[:, FLAGS], settings[:, NUM_LOGPROBS] = PROCESSED_LOGPROBS, 7

    def report(ops):
        floors, values = torch.zeros(len(logits)), torch.zeros(len(logits), 8)
        tokens, ids = ops.sample(logits, settings, floors), torch.zeros_like(values).int()
        ops.logprobs(logits, tokens, settings, ids, values, None, floors)
        return ids[:-1], values[:-1]  # The last temperature is one that the kernels round up.

    torch.testing.assert_close(report(kernels), report(Ops(CPU, dtype)), atol=1e-4, rtol=1e-4)
