"""Copying entries, second page tables, and what attention sees, on the reference and the C ops."""

from dataclasses import replace

import pytest
import torch

from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.replay import Stage
from tests.engine.ops import cache_cases as cases
from tests.engine.ops.cache_cases import CPU, listed


@pytest.fixture(params=["reference", *instruction_sets()])
def ops(request):
    torch.manual_seed(0)
    if request.param == "reference":
        return Ops(CPU, torch.float32)
    return CpuOps(torch.float32, request.param, threads=2)


@pytest.mark.parametrize(("dtype", "shape"), cases.ENTRIES, ids=str)
def test_copy_entries(ops, dtype, shape):
    cases.check_copy_entries(ops, dtype, shape)


def test_map_slots(ops):
    cases.check_map_slots(ops)


@pytest.mark.parametrize("heads", [*cases.WINDOWED, *cases.NON_CAUSAL[1:]])
def test_pages_before_the_window_are_not_read(ops, heads):
    cases.check_pages_before_the_window_are_not_read(ops, heads)


@pytest.mark.parametrize("heads", cases.NON_CAUSAL)
def test_non_causal_attention(ops, heads):
    cases.check_non_causal_attention(ops, heads)


@pytest.mark.parametrize("heads", cases.TWO_WAY)
def test_two_way_attention(ops, heads):
    cases.check_two_way_attention(ops, heads)


def test_a_recorded_copy_takes_its_moves_at_replay():
    ops, moves, states = CpuOps(torch.float32), listed((0, 0)), torch.arange(4.0)[:, None].clone()
    stage, replayer = (
        Stage(lambda _: ops.copy_entries(moves, states, states), 8),
        ops.new_replayer(),
    )
    for move in ((3, 0), (1, 2)):
        moves.copy_(listed(move))
        replayer.run([(stage, 1)])
    assert states.flatten().tolist() == [3, 1, 1, 3]


def test_the_c_kernels_refuse_what_is_out_of_range():
    ops, source, target = CpuOps(torch.float32), torch.ones(2, 3), torch.zeros(3, 3)
    for moves in (listed((0, 0), (2, 1)), listed((0, 3)), listed((-1, 0)), listed((0, 0))[:5]):
        with pytest.raises(IndexError):
            ops.copy_entries(moves, source, target)
    assert not target.any()
    for other in (torch.zeros(3, 4), target.double()):
        with pytest.raises(ValueError, match="contiguous"):
            ops.copy_entries(listed(), source, other)
    batch = random_batch([(0, 17)], 17, CPU)
    for own, offset in (
        (batch, 1),
        (batch, -1),
        (replace(batch, positions=batch.positions[:9]), 0),
    ):
        with pytest.raises(IndexError):
            ops.map_slots(own, offset)
