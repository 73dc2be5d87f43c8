# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Gumbel-max sampling in two stages and with no sort, with the reference's filters and noise.

The survey reads the logits once, with the whole card, and gives each block of 128 its maximum and
its mass. Block maxima are real logits, so a top-k or top-p threshold among them is a floor under
the true one. A program for each row then reads only the blocks above that floor, finds the true
threshold by bisection, and draws.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout as rt
from .common import INFINITY, MOST_REGISTERS, OPTIONS

BLOCK = tl.constexpr(128)
TILE = tl.constexpr(32)
"""How many blocks a program reads at once."""
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def new_survey(logits: Tensor) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Room for each block's maximum and mass, as `[num_logits, blocks]`, and the survey's grid."""
    rows, width = logits.shape
    blocks = max(triton.next_power_of_2(triton.cdiv(width, BLOCK.value)), TILE.value)
    tops, masses = (logits.new_empty(rows, blocks, dtype=torch.float32) for _ in range(2))
    return tops, masses, (rows, triton.cdiv(width, BLOCK.value * TILE.value))


def sample(logits: Tensor, settings: Tensor, floors: Tensor | None = None) -> Tensor:
    rows, width = logits.shape
    tops, masses, grid = new_survey(logits)
    lists = torch.empty_like(tops, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _survey_kernel[grid](logits, settings, tops, masses, width, tops.shape[1], **OPTIONS)
    _choose_kernel[(rows,)](
        *(logits, settings, tops, masses, lists, tokens, floors, width, tops.shape[1]),
        num_warps=8,
        maxnreg=MOST_REGISTERS,
        **OPTIONS,
    )
    return tokens


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _survey_kernel(logits, settings, tops, masses, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * WIDTH + token, mask=token < WIDTH, other=-INFINITY).to(tl.float32)
    # A GPU may take a smaller divisor for zero.
    temperature = tl.maximum(load_float(settings + row * rt.SAMPLE_ROW_WORDS), 1e-30)
    top = tl.max(x, 1)
    weights = tl.where(x == top[:, None], 1.0, tl.exp((x - top[:, None]) / temperature))
    tl.store(tops + row * BLOCKS + block, top)
    # A mass of NaN marks a row that holds NaN.
    tl.store(masses + row * BLOCKS + block, tl.sum(tl.where(x == x, weights, x), 1))


@triton.jit
def _choose_kernel(
    logits, settings, tops, masses, lists, tokens, floors, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
):
    SHIFT: tl.constexpr = 16 if logits.dtype.element_ty == tl.bfloat16 else 0
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    logits += row * WIDTH
    settings += row * rt.SAMPLE_ROW_WORDS
    top = tl.load(tops + row * BLOCKS + block, mask=block * BLOCK < WIDTH, other=-INFINITY)
    mass = tl.load(masses + row * BLOCKS + block, mask=block * BLOCK < WIDTH, other=0.0)
    temperature = load_float(settings + rt.TEMPERATURE)
    best = tl.max(top, 0)
    floor = _no_floor(SHIFT)
    if (tl.max((mass != mass).to(tl.int32), 0) > 0) | (best == -INFINITY):
        chosen = tl.full([], rt.NO_TOKEN, tl.int32)
    elif (temperature <= 0) | (best == INFINITY):
        own = tl.min(tl.where(top == best, block, BLOCKS), 0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(logits + own, mask=own < WIDTH, other=-INFINITY).to(tl.float32)
        chosen = tl.min(tl.where(values == best, own, WIDTH), 0)
    else:
        chosen, floor = _draw(
            logits, lists + row * BLOCKS, settings, top, mass, best,
            tl.maximum(temperature, 1e-30), WIDTH, SHIFT,
        )  # fmt: skip
    tl.store(tokens + row, chosen)
    if floors is not None:
        tl.store(floors + row, tl.where(floor > _no_floor(SHIFT), _logit(floor, SHIFT), -INFINITY))


@triton.jit
def _draw(
    logits, listed, settings, top, mass, best, temperature, WIDTH: tl.constexpr, SHIFT: tl.constexpr
):
    """The token, and the key of the lowest logit that top-k and top-p keep."""
    top_p, min_p = load_float(settings + rt.TOP_P), load_float(settings + rt.MIN_P)
    top_k = tl.load(settings + rt.TOP_K)
    has_top_k = (top_k > 0) & (top_k < WIDTH)
    top_keys, top_weights = _key(top, SHIFT), tl.exp((top - best) / temperature)
    total = tl.sum(mass * top_weights, 0)
    floor = _no_floor(SHIFT)
    if has_top_k | (top_p < 1):
        worth = tl.where(has_top_k, 1.0, top_weights)
        wanted = tl.where(has_top_k, top_k.to(tl.float32), top_p * total * 1.0001)
        if not has_top_k:
            # All tokens under this logit together weigh less than what top-p leaves out.
            least = best + temperature * (tl.log((1 - top_p) / WIDTH) - 1)
            floor = _key(tl.maximum(least, _LOWEST), SHIFT)
        high = _key(best, SHIFT)
        while floor < high:
            middle = _upper_middle(floor, high)
            enough = tl.sum(tl.where(top_keys >= middle, worth, 0.0), 0) >= wanted
            floor, high = tl.where(enough, middle, floor), tl.where(enough, high, middle - 1)
    kept = (top_keys >= floor).to(tl.int32)
    count = tl.sum(kept, 0)
    tl.store(listed + tl.cumsum(kept, 0) - 1, tl.arange(0, top.shape[0]), mask=kept > 0)
    tl.debug_barrier()  # Each thread reads the list at other places than it wrote.
    _, tile = _read(logits, listed, 0, count, WIDTH)
    if has_top_k:
        floor = _threshold(floor, top_k, logits, listed, count, tile, best, None, WIDTH, SHIFT)
        total = _weight_from(floor, logits, listed, count, tile, best, temperature, WIDTH, SHIFT)
    if top_p < 1:
        floor = _threshold(
            floor, top_p * total, logits, listed, count, tile, best, temperature, WIDTH, SHIFT
        )

    position = tl.load(settings + rt.POSITION).to(tl.uint32, bitcast=True)
    seed_low = tl.load(settings + rt.SEED_LOW).to(tl.uint32, bitcast=True)
    first_key = _mix(seed_low + position * 0x9E3779B9)
    second_key = _mix(tl.load(settings + rt.SEED_HIGH).to(tl.uint32, bitcast=True) ^ first_key)
    lane_score = tl.full([TILE, BLOCK], -1.0, tl.float32)
    lane_token = tl.zeros([TILE, BLOCK], tl.int32)
    for first in tl.range(0, count, TILE, num_stages=3):
        token, x = _read(logits, listed, first, count, WIDTH)
        weight = tl.exp((x - best) / temperature)
        score = weight / _exponential_noise(token, first_key, second_key)
        score = tl.where((_key(x, SHIFT) >= floor) & (weight >= min_p), score, -1.0)
        lane_token = tl.where(score > lane_score, token, lane_token)
        lane_score = tl.where(score > lane_score, score, lane_score)
    return tl.min(tl.where(lane_score == tl.max(lane_score), lane_token, WIDTH)), floor


@triton.jit
def _key(x, SHIFT: tl.constexpr):
    """An integer that sorts as `x` does. bf16 has 16 bits, so its search takes half the rounds."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> SHIFT


@triton.jit
def _logit(key, SHIFT: tl.constexpr):
    """The inverse of `_key`."""
    bits = tl.where(key < 0, key ^ (0x7FFFFFFF >> SHIFT), key) << SHIFT
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _no_floor(SHIFT: tl.constexpr):
    """The key that keeps every token but those that are ruled out."""
    return _key(tl.full([], _LOWEST, tl.float32), SHIFT) + 1


@triton.jit
def _upper_middle(low, high):
    """The mean, rounded up, without the overflow of `low + high`."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _read(logits, listed, first, count, WIDTH: tl.constexpr):
    """The tokens and logits of `TILE` listed blocks, from place `first` of the list on."""
    place = first + tl.arange(0, TILE)
    block = tl.load(listed + place, mask=place < count, other=0)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)
    real = (place < count)[:, None] & (token < WIDTH)
    return token, tl.load(logits + token, mask=real, other=-INFINITY).to(tl.float32)


@triton.jit
def _weight_from(
    key, logits, listed, count, tile, best, temperature, WIDTH: tl.constexpr, SHIFT: tl.constexpr
):
    """The weight of the listed tokens from `key` up. With no temperature, each weighs one.

    `tile` has the logits of the first listed blocks, which are usually all of them.
    """
    own = 1.0 if temperature is None else tl.exp((tile - best) / temperature)
    sums = tl.where(_key(tile, SHIFT) >= key, own, 0.0)
    for first in range(TILE, count, TILE):
        _, x = _read(logits, listed, first, count, WIDTH)
        weight = 1.0 if temperature is None else tl.exp((x - best) / temperature)
        sums += tl.where(_key(x, SHIFT) >= key, weight, 0.0)
    return tl.sum(sums)


@triton.jit
def _threshold(
    low, wanted, logits, listed, count, tile, best, temperature,
    WIDTH: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """The highest key from which the listed tokens weigh `wanted`, or else `low`."""
    high = _key(best, SHIFT)
    while low < high:
        middle = _upper_middle(low, high)
        weight = _weight_from(middle, logits, listed, count, tile, best, temperature, WIDTH, SHIFT)
        enough = weight >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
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
