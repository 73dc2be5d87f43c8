# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Chooses each row's experts and lists each expert's rows, with no host read.

A *pair* is one row's use of one expert, numbered `row * top_k + rank`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import Experts
from .chain import chaining, wait_for_inputs
from .common import INFINITY, OPTIONS

_PAIRS_AT_ONCE = 1024


class Routing(NamedTuple):
    shares: Tensor
    """`[pairs]`: each pair's weight in its row's sum."""
    members: Tensor
    """`[experts, rows]`: each expert's pairs, in order."""
    counts: Tensor
    """`[experts]`: how many those are."""


def route(logits: Tensor, experts: Experts) -> Routing:
    rows, count, top_k = len(logits), experts.count, experts.top_k
    chosen = logits.new_empty(rows * top_k, dtype=torch.int32)
    shares = logits.new_empty(rows * top_k, dtype=torch.float32)
    _route_kernel[(rows,)](
        *(logits, chosen, shares, count, top_k, experts.renormalize),
        *(triton.next_power_of_2(count), triton.next_power_of_2(top_k)),
        num_warps=1,
        **OPTIONS,
        **chaining(),
    )
    members, counts = chosen.new_empty(count, rows), chosen.new_empty(count)
    _list_kernel[(count,)](
        chosen, members, counts, rows, top_k, _PAIRS_AT_ONCE, **OPTIONS, **chaining()
    )
    return Routing(shares, members, counts)


@triton.jit
def _route_kernel(
    logits, chosen, shares, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_TOP_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_TOP_K)
    free = expert < EXPERTS
    raw = tl.load(logits + row * EXPERTS + expert, mask=free, other=-INFINITY).to(tl.float32)
    # NaN goes first, as in a sort, and spoils the shares but not the choice.
    x = tl.where(raw == raw, raw, INFINITY)
    best = tl.max(x, 0)
    picks = tl.zeros([BLOCK_TOP_K], tl.int32)
    weights = tl.zeros([BLOCK_TOP_K], tl.float32)
    for place in range(TOP_K):
        logit = tl.max(tl.where(free, x, -INFINITY), 0)
        pick = tl.min(tl.where(free & (x == logit), expert, EXPERTS), 0)
        free = free & (expert != pick)
        picks = tl.where(rank == place, pick, picks)
        weights = tl.where(rank == place, tl.exp(logit - best), weights)
    if RENORMALIZE:
        weights /= tl.sum(weights, 0)
    else:
        weights /= tl.sum(tl.exp(x - best), 0)
    tl.store(chosen + row * TOP_K + rank, picks, mask=rank < TOP_K)
    tl.store(shares + row * TOP_K + rank, weights, mask=rank < TOP_K)


@triton.jit(do_not_specialize=["rows"])
def _list_kernel(
    chosen, members, counts, rows, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    wait_for_inputs(CHAINED)
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * rows
    count = 0
    for first in range(0, rows * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pair, mask=pair < rows * TOP_K, other=-1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(own, 0) - 1, pair, mask=own > 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)
