"""The kernels that images need, with their trials and fallbacks, in Triton's interpreter."""

import math
from dataclasses import replace

import pytest
import torch

from inproc_llm.engine.ops.cuda import kernels, self_test
from inproc_llm.engine.ops.cuda.image_trials import with_runs
from inproc_llm.engine.ops.cuda.kernels import paged_attention
from inproc_llm.engine.ops.cuda.ops import CudaOps
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.types import AttentionParams
from tests.engine.ops import cache_cases as cases
from tests.engine.ops.cuda.interpreted_cache import with_attention_kernel
from tests.engine.ops.cuda.interpreted_kernels import attention_inputs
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

REFERENCE = Ops(CPU, F32)
# Merging splits takes a program for each row and head, so those get few rows.
RUNS = {1: cases.RUNS, 2: {(130, 1): [], (61, 6): [range(58, 66)]}}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@every_dtype
@pytest.mark.parametrize("add", [False, True])
def test_place_rows(dtype, add):
    ops, (x, vectors) = CudaOps(CPU, dtype), normal(2, 4, 1100, dtype=dtype)
    chosen = ints([0, 1, 0, -2])
    vectors[chosen == 0] = math.nan
    assert_agrees("place_rows", x, vectors, chosen, add)
    assert ops.place_rows(x, vectors, chosen, add)[::2].equal(x[::2])
    assert not ops.fallbacks


def rotary_inputs(pairs):
    offsets = ints([[0, 3, 7], [-900, -870, -899], [-5000] * 3])
    axes, frequencies = ints([(n + 1) % 3 for n in range(pairs)]), torch.rand(pairs)
    return ints([0, 4095, 262_143]), offsets, axes, frequencies, 1.3


@pytest.mark.parametrize("pairs", [1, 11, 64])
def test_rotary_angles_in_three_parts(pairs):
    ops, arguments = CudaOps(CPU, BF16), rotary_inputs(pairs)
    assert ops.mrope_cos_sin(*arguments).equal(REFERENCE.mrope_cos_sin(*arguments))
    positions, offsets, axes, *rest = arguments
    unmoved = ops.mrope_cos_sin(positions, offsets * 0, axes, *rest)
    assert unmoved.equal(ops.rope_cos_sin(positions, *rest))
    assert not ops.fallbacks


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("heads", cases.TWO_WAY)
def test_two_way_attention(monkeypatch, heads, splits):
    ops = with_attention_kernel(monkeypatch, F16, splits)
    cases.check_two_way_attention(ops, heads, F16, RUNS[splits])


def two_way_inputs(heads, spans, rows, run, dtype=F32):
    *inputs, batch = attention_inputs(heads, spans, rows, dtype)
    return *inputs, with_runs(batch, spans, run)


@pytest.mark.parametrize(
    ("dtype", "heads"),
    [
        (F32, AttentionParams(6, 2, 12, 0.4, window=9, soft_cap=2.0)),
        (BF16, AttentionParams(2, 1, 16, 0.4, sinks=torch.tensor([0.0, 3.0]))),
        (F32, AttentionParams(2, 1, 16, 0.4, window=3, causal=False)),
    ],
)
def test_two_way_attention_with_flat_tiles(monkeypatch, dtype, heads):
    monkeypatch.setattr(paged_attention, "split_count", lambda rows, kv_heads: 1)
    spans = [(130, 1), (0, 7), (120, 24)]
    assert_agrees("attention", *two_way_inputs(heads, spans, 35, 20, dtype))


def test_no_row_sees_past_its_sequence():
    *inputs, batch = two_way_inputs(AttentionParams(2, 1, 16, 0.3), [(14, 3)], 3, 99)
    assert_agrees("attention", *inputs, replace(batch, ahead=ints([3, 40, 2**31 - 1])))


@pytest.fixture
def small_trials(monkeypatch):
    """The interpreter is slow at splits, which other tests cover."""
    for module in (paged_attention, self_test):
        monkeypatch.setattr(module, "split_count", lambda rows, kv_heads: 1)
        monkeypatch.setattr(module, "MOST_DECODE_ROWS", 80)


@pytest.mark.usefixtures("small_trials")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_two_way_attention_has_a_trial_of_its_own(monkeypatch, is_faulty):
    def only_causal(*arguments):
        return paged_attention.attention(*arguments[:3], replace(arguments[3], ahead=None))

    if is_faulty:
        monkeypatch.setattr(kernels, "attention", only_causal)
    ops, heads = CudaOps(CPU, BF16), AttentionParams(1, 1, 16, 0.3, window=40)
    *inputs, batch = two_way_inputs(heads, [(0, 6)], 6, 4, BF16)
    ops.attention(*inputs, replace(batch, ahead=None))
    assert not ops.fallbacks
    found = ops.attention(*inputs, batch)
    torch.testing.assert_close(found, REFERENCE.attention(*inputs, batch), atol=0.05, rtol=0)
    assert list(ops.fallbacks) == ["attention"] * is_faulty


def test_a_kernel_that_reads_unchosen_vectors_is_replaced(monkeypatch):
    def blend(x, vectors, chosen, add):
        weights = (chosen != 0)[:, None]
        return x * ~weights + vectors * weights

    monkeypatch.setattr(kernels, "place_rows", blend)
    ops, x = CudaOps(CPU, F32), normal(1, 8)
    assert ops.place_rows(x, x * math.nan, ints([0]), False).equal(x)
    assert list(ops.fallbacks) == ["place_rows"]


def test_each_number_of_frequencies_has_its_own_trial(monkeypatch):
    def wrong_when_wide(positions, offsets, axes, *rest):
        return REFERENCE.mrope_cos_sin(positions, offsets, axes * (len(axes) < 8), *rest)

    monkeypatch.setattr(kernels, "mrope_cos_sin", wrong_when_wide)
    ops = CudaOps(CPU, F32)
    for pairs, fallbacks in ((4, []), (8, ["mrope_cos_sin"])):
        arguments = rotary_inputs(pairs)
        assert ops.mrope_cos_sin(*arguments).equal(REFERENCE.mrope_cos_sin(*arguments))
        assert list(ops.fallbacks) == fallbacks
