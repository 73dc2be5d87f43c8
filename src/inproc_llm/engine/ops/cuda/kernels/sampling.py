# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Sampling without a sort: a program for each row, with the reference's filters and noise.

Top-k and top-p each keep the logits from some threshold up. One pass finds the best logit and a
floor under both thresholds; a second lists the tokens above the floor, usually few; the thresholds
are then found by bisection on that list, and the token is drawn from it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...types import SAMPLE_ROW_WORDS
from .common import INFINITY, OPTIONS

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_MOST_LANES = 4096


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, width = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    # Rounded up, so that graphs of nearby sizes share one block of their pool.
    lists = logits.new_empty(triton.next_power_of_2(rows), width, dtype=torch.int32)
    lanes = min(triton.next_power_of_2(width), _MOST_LANES)
    _sample_kernel[(rows,)](
        *(logits, settings, lists, tokens, width, SAMPLE_ROW_WORDS, lanes),
        num_warps=16,
        maxnreg=128,  # All that 16 warps can have.
        **OPTIONS,
    )
    return tokens


@triton.jit
def _sample_kernel(
    logits, settings, lists, tokens, WIDTH: tl.constexpr, WORDS: tl.constexpr, LANES: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    listed = lists + row * WIDTH
    settings += row * WORDS
    temperature = tl.load(settings).to(tl.float32, bitcast=True)

    lane = tl.arange(0, LANES)
    lane_best = tl.full([LANES], -INFINITY, tl.float32)
    lane_token = lane
    broken = tl.zeros([LANES], tl.int32)
    for first in tl.range(0, WIDTH, LANES, num_stages=3):
        x = tl.load(logits + first + lane, mask=first + lane < WIDTH, other=-INFINITY)
        x = x.to(tl.float32)
        broken |= (x != x).to(tl.int32)
        lane_token = tl.where(x > lane_best, first + lane, lane_token)
        lane_best = tl.where(x > lane_best, x, lane_best)
    best = tl.max(lane_best, 0)
    token = tl.min(tl.where(lane_best == best, lane_token, WIDTH), 0)
    if (tl.max(broken, 0) > 0) | (best == -INFINITY):
        token = -1
    elif (temperature > 0) & (best < INFINITY):
        tl.store(listed + lane, lane_token, mask=lane < WIDTH)
        # A GPU may take a smaller divisor for zero.
        token = _draw(logits, listed, settings, best, tl.maximum(temperature, 1e-30), WIDTH, LANES)
    tl.store(tokens + row, token)


@triton.jit
def _draw(logits, listed, settings, best, temperature, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """`listed` starts with each lane's best token."""
    top_p = tl.load(settings + 1).to(tl.float32, bitcast=True)
    min_p = tl.load(settings + 2).to(tl.float32, bitcast=True)
    top_k = tl.load(settings + 3)
    has_top_k = (top_k > 0) & (top_k < WIDTH)
    lane = tl.arange(0, LANES)
    # The barriers are for `listed`, which each thread reads and writes at different places.
    tl.debug_barrier()
    floor = tl.full([], _LOWEST, tl.float32)
    if has_top_k:
        lanes = tl.minimum(LANES, WIDTH)
        floor = _threshold(logits, listed, lanes, floor, best, top_k, None, LANES)
    elif top_p < 1:
        # All tokens under this together weigh less than what top-p leaves out.
        floor = tl.maximum(best + temperature * (tl.log((1 - top_p) / WIDTH) - 1), floor)
    tl.debug_barrier()

    count = 0
    masses = tl.zeros([LANES], tl.float32)
    for first in range(0, WIDTH, LANES):
        x = tl.load(logits + first + lane, mask=first + lane < WIDTH, other=-INFINITY)
        x = x.to(tl.float32)
        masses += tl.exp((x - best) / temperature)
        above = (x >= floor).to(tl.int32)
        tl.store(listed + count + tl.cumsum(above, 0) - 1, first + lane, mask=above > 0)
        count += tl.sum(above, 0)
    tl.debug_barrier()

    if has_top_k:
        floor = _threshold(logits, listed, count, floor, best, top_k, None, LANES)
        masses = tl.zeros([LANES], tl.float32)
        for first in range(0, count, LANES):
            _, x = _read(logits, listed, first + lane, count)
            masses += tl.where(x >= floor, tl.exp((x - best) / temperature), 0.0)
    if top_p < 1:
        wanted = top_p * tl.sum(masses, 0)
        floor = _threshold(logits, listed, count, floor, best, wanted, temperature, LANES)

    position = tl.load(settings + 6).to(tl.uint32, bitcast=True)
    first_key = _mix(tl.load(settings + 4).to(tl.uint32, bitcast=True) + position * 0x9E3779B9)
    second_key = _mix(tl.load(settings + 5).to(tl.uint32, bitcast=True) ^ first_key)
    lane_score = tl.full([LANES], -1.0, tl.float32)
    lane_token = tl.zeros([LANES], tl.int32)
    for first in range(0, count, LANES):
        token, x = _read(logits, listed, first + lane, count)
        weight = tl.exp((x - best) / temperature)
        score = weight / _exponential_noise(token, first_key, second_key)
        score = tl.where((x >= floor) & (weight >= min_p), score, -1.0)
        lane_token = tl.where(score > lane_score, token, lane_token)
        lane_score = tl.where(score > lane_score, score, lane_score)
    return tl.min(tl.where(lane_score == tl.max(lane_score, 0), lane_token, WIDTH), 0)


@triton.jit
def _read(logits, listed, places, count):
    token = tl.load(listed + places, mask=places < count, other=0)
    return token, tl.load(logits + token, mask=places < count, other=-INFINITY).to(tl.float32)


@triton.jit
def _threshold(logits, listed, count, low, best, wanted, temperature, LANES: tl.constexpr):
    """The highest logit from which the listed tokens weigh `wanted`, or else `low`.

    With no temperature each weighs one. Both bounds move to real logits, so the search takes
    about as many rounds as the list's length has bits.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        weights = tl.zeros([LANES], tl.float32)
        next_up = tl.full([LANES], INFINITY, tl.float32)
        next_down = tl.full([LANES], -INFINITY, tl.float32)
        for first in range(0, count, LANES):
            _, x = _read(logits, listed, first + tl.arange(0, LANES), count)
            if temperature is None:
                weights += tl.where(x >= middle, 1.0, 0.0)
            else:
                weights += tl.where(x >= middle, tl.exp((x - best) / temperature), 0.0)
            next_up = tl.minimum(next_up, tl.where(x >= middle, x, INFINITY))
            next_down = tl.maximum(next_down, tl.where(x >= middle, -INFINITY, x))
        if tl.sum(weights, 0) >= wanted:
            low = tl.min(next_up, 0)
        else:
            high = tl.max(next_down, 0)
    return low


@triton.jit
def _exponential_noise(token, first_key, second_key):
    bits = _mix(_mix(token.to(tl.uint32, bitcast=True) ^ first_key) + second_key)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners have small values, where `1 - u` would lose the digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
