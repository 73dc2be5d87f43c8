# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Moving and addressing the cache's entries."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import ForwardBatch
from . import layout as rt
from .common import MULTIPROCESSORS, OPTIONS, PAGE

_COPY_BYTES = 16 * 1024
_BLOCK_ROWS = tl.constexpr(256)


def copy_entries(moves: Tensor, source: Tensor, target: Tensor) -> None:
    size = math.prod(source.shape[1:])
    block = min(_COPY_BYTES // max(source.itemsize, 2), triton.next_power_of_2(size))
    pieces = triton.cdiv(size, block)
    # Small entries would leave the card idle, so several are copied side by side.
    _copy_kernel[pieces, triton.cdiv(MULTIPROCESSORS, pieces)](
        moves, source, target, size, block, **OPTIONS
    )


@triton.jit(do_not_specialize_on_alignment=["moves"])
def _copy_kernel(moves, source, target, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for index in range(tl.program_id(1), tl.load(moves), tl.num_programs(1)):
        move = moves + rt.LIST_START + 2 * index
        old, new = tl.load(move).to(tl.int64), tl.load(move + 1).to(tl.int64)
        values = tl.load(source + old * SIZE + place, mask=place < SIZE)
        tl.store(target + new * SIZE + place, values, mask=place < SIZE)


def map_slots(batch: ForwardBatch, offset: int) -> Tensor:
    slot_mapping, rows = torch.empty_like(batch.positions), len(batch.positions)
    _map_kernel[(min(rows, len(batch.seq_lens)),)](
        *(batch.positions, batch.query_start_loc, batch.kv_indptr, batch.kv_indices),
        *(slot_mapping, rows, offset),
        **OPTIONS,
    )
    return slot_mapping


@triton.jit(
    do_not_specialize=["rows", "offset"],
    do_not_specialize_on_alignment=["positions", "query_start_loc", "kv_indptr", "kv_indices"],
)
def _map_kernel(positions, query_start_loc, kv_indptr, kv_indices, slot_mapping, rows, offset):
    """A program maps one sequence, and takes a share of the padding."""
    sequence, sequences, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, _BLOCK_ROWS)
    used_rows = tl.load(query_start_loc + sequences)
    for first in range(used_rows + sequence * _BLOCK_ROWS, rows, sequences * _BLOCK_ROWS):
        tl.store(slot_mapping + first + lane, 0, mask=first + lane < rows)
    table = kv_indices + tl.load(kv_indptr + sequence) + offset
    end = tl.load(query_start_loc + sequence + 1)
    for first in range(tl.load(query_start_loc + sequence), end, _BLOCK_ROWS):
        live = first + lane < end
        position = tl.load(positions + first + lane, mask=live, other=0)
        page = tl.load(table + position // PAGE, mask=live, other=0)
        tl.store(slot_mapping + first + lane, page * PAGE + position % PAGE, mask=live)
