"""Drafts through the operations of a recurrent layer, on the reference and the C ops."""

import pytest
import torch

from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from tests.engine.ops.draft_cases import (
    CPU,
    LONGEST,
    SLOTS,
    Layer,
    Rows,
    assert_drafts_leave_no_trace,
    chunk,
)

REFERENCE = Ops(CPU, torch.float32)
SMALL = (1, 1, 3, 5)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("shape", [SMALL, (2, 6, 17, 83)], ids=str)
def test_on_the_c_kernels_drafts_change_no_bit(isa, shape):
    ops = CpuOps(torch.float32, isa, threads=2)
    assert_drafts_leave_no_trace(ops, ops, shape)
    assert_drafts_leave_no_trace(ops, REFERENCE, shape, tolerance=1e-5)


def test_on_the_reference_drafts_leave_no_trace():
    assert_drafts_leave_no_trace(REFERENCE, REFERENCE, (2, 4, 5, 7), tolerance=1e-5)


@pytest.mark.parametrize("ops", [REFERENCE, CpuOps(torch.float32)], ids=lambda ops: ops.name)
def test_a_zeroed_span_replays_nothing(ops):
    layer, plain = Layer(ops, SMALL, torch.float32), Layer(ops, SMALL, torch.float32)
    for own in (layer, plain):
        own.step([chunk(1, 0, 3)], logs=False)
    layer.cache[-1].zero_()
    assert layer.step([Rows(1, 3, 2)])[0].equal(plain.step([chunk(1, 3, 2)], logs=False)[0])


def test_the_c_kernels_refuse_what_does_not_fit_a_log():
    layer = Layer(CpuOps(torch.float32), SMALL, torch.float32)
    for part in (Rows(1, 4, LONGEST + 2), Rows(SLOTS, 4, 1)):
        with pytest.raises(IndexError):
            layer.step([part])
    layer.cache[-1][2] = torch.tensor([1, 99])
    with pytest.raises(IndexError):
        layer.step([Rows(2, LONGEST + 2, 1)])
    layer.cache = (*layer.cache[:2], torch.zeros(SLOTS, LONGEST, 4), layer.cache[-1])
    with pytest.raises(ValueError, match="shape"):
        layer.step([chunk(1, 0, 1)])
