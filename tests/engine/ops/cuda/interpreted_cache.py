"""Copying entries, second page tables, and what attention sees, in Triton's interpreter."""

import pytest
import torch

from inproc_llm.engine.memory import reserve
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.kernels import cache, paged_attention
from inproc_llm.engine.ops.cuda.ops import CudaOps
from inproc_llm.engine.ops.reference.ops import Ops
from tests.engine.ops import cache_cases as cases
from tests.engine.ops.cuda.interpreter import CPU, F16, F32

pytestmark = pytest.mark.usefixtures("seeded_and_poisoned")

# The interpreter is slow, and merging splits takes a program for each row and head.
SPANS = {1: [(130, 1), (45, 64)], 2: [(130, 1), (60, 6)]}


@pytest.fixture
def ops(monkeypatch):
    """Its kernels must also pass their trials."""
    monkeypatch.setattr(cache, "MULTIPROCESSORS", 2)
    ops = CudaOps(CPU, F32)
    yield ops
    assert not ops.fallbacks


def with_attention_kernel(monkeypatch, dtype, splits):
    """In float16 and unsplit, the tiles are tall."""
    monkeypatch.setattr(paged_attention, "split_count", lambda rows, kv_heads: splits)
    monkeypatch.setattr(paged_attention, "MOST_DECODE_ROWS", 50 if splits == 1 else 512)
    ops = Ops(CPU, dtype)
    ops.attention = kernels.attention
    return ops


@pytest.mark.parametrize(("dtype", "shape"), cases.ENTRIES, ids=str)
def test_copy_entries(ops, dtype, shape):
    cases.check_copy_entries(ops, dtype, shape)


def test_entries_past_32_bits_are_copied_and_no_others_are_touched(ops):
    states = reserve((2**21 + 2, 1024), torch.uint8)  # Untouched pages take no memory.
    states[-1] = 7
    ops.copy_entries(cases.listed((len(states) - 1, len(states) - 2)), states, states)
    assert states[-3:, -1].tolist() == [0, 7, 7]


def test_map_slots(ops):
    cases.check_map_slots(ops)


@pytest.mark.parametrize(
    ("heads", "splits"), [(cases.WINDOWED[1], 1), (cases.WINDOWED[2], 2), (cases.NON_CAUSAL[2], 1)]
)
def test_pages_before_the_window_are_not_read(monkeypatch, heads, splits):
    ops = with_attention_kernel(monkeypatch, F16, splits)
    cases.check_pages_before_the_window_are_not_read(ops, heads, F16, SPANS[splits])


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("heads", cases.NON_CAUSAL)
def test_non_causal_attention(monkeypatch, heads, splits):
    ops = with_attention_kernel(monkeypatch, F16, splits)
    cases.check_non_causal_attention(ops, heads, F16, SPANS[splits])
