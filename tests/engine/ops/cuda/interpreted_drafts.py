"""Drafts through the kernels of a recurrent layer, in Triton's interpreter."""

import pytest

from inproc_llm.engine.models.layers.gated_delta_net import MAX_LOGGED_DRAFT
from inproc_llm.engine.ops.cuda import kernels
from inproc_llm.engine.ops.cuda.kernels import chunked_delta, delta, draft_log
from inproc_llm.engine.ops.cuda.ops import CudaOps
from inproc_llm.engine.ops.reference.ops import Ops
from tests.engine.ops.cuda.interpreter import CPU, F16, F32
from tests.engine.ops.draft_cases import Layer, assert_drafts_leave_no_trace, chunk

pytestmark = [
    pytest.mark.usefixtures("seeded_and_poisoned"),
    pytest.mark.filterwarnings("ignore:invalid value"),  # Wrong drafts are NaN.
]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    monkeypatch.setattr(chunked_delta, "MULTIPROCESSORS", 1)
    monkeypatch.setattr(draft_log, "_BLOCK_COLUMNS", draft_log.tl.constexpr(32))


def test_drafts_leave_no_trace(monkeypatch):
    """The interpreter multiplies float32 exactly, so small slips show in the chunked form too."""
    monkeypatch.setattr(delta, "can_chunk", lambda heads, dtype: True)
    assert_drafts_leave_no_trace(kernels, Ops(CPU, F32), (1, 2, 12, 14), tolerance=1e-5)


def test_the_kernels_pass_their_trials():
    ops = CudaOps(CPU, F16)
    Layer(ops, (1, 1, 8, 8), F16).step([chunk(1, 0, 1)])
    assert not ops.fallbacks


def test_the_longest_draft_is_not_taken_for_a_prompt():
    assert MAX_LOGGED_DRAFT < chunked_delta.MOST_SHORT_ROWS
