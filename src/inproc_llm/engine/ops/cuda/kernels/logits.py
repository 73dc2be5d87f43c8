# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Penalties and masks before sampling, and logprobs after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout as rt
from .common import INFINITY, OPTIONS
from .sampling import BLOCK, TILE, load_float, new_survey

_COLUMNS = tl.constexpr(2048)


def edit_logits(
    logits: Tensor,
    settings: Tensor,
    table: Tensor,
    token_state: Tensor | None,
    masks: Tensor,
    mask_rows: Tensor,
) -> Tensor:
    rows, width = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _edit_kernel[rows, triton.cdiv(width, _COLUMNS.value)](
        *(logits, settings, table, token_state, masks, mask_rows, out),
        *(width, table.shape[1], masks.shape[1]),
        **OPTIONS,
    )
    return out


@triton.jit
def _edit_kernel(
    logits, settings, table, token_state, masks, mask_rows, out,
    WIDTH: tl.constexpr, TABLE_COLUMNS: tl.constexpr, MASK_WORDS: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    real = token < WIDTH
    x = tl.load(logits + row * WIDTH + token, mask=real, other=0.0).to(tl.float32)
    if token_state is not None:
        settings += row * rt.SAMPLE_ROW_WORDS
        flags = tl.load(settings + rt.FLAGS)
        if (flags & rt.HAS_COUNTS) != 0:
            slot = tl.load(settings + rt.SLOT).to(tl.int64)
            own = token_state + 2 * slot * WIDTH + token
            state = tl.load(own, mask=real, other=0)
            # The counts do not yet include the draft tokens before this row.
            for place in range(tl.load(settings + rt.DRAFT_INDEX)):
                drafted = tl.load(table + slot * TABLE_COLUMNS + rt.DRAFT + place)
                state += tl.where(token == drafted, rt.ONE_COUNT, 0)
            count = state // rt.ONE_COUNT
            repetition = load_float(settings + rt.REPETITION_PENALTY)
            seen = (count > 0) | ((state & rt.IN_PROMPT) != 0)
            x = tl.where(seen, tl.where(x < 0, x * repetition, x / repetition), x)
            biased = tl.where((flags & rt.HAS_BIAS) != 0, WIDTH, 0)
            bias = tl.load(own + WIDTH, mask=token < biased, other=0)
            frequency = load_float(settings + rt.FREQUENCY_PENALTY) * count
            penalty = tl.where(
                count > 0, load_float(settings + rt.PRESENCE_PENALTY) + frequency, 0.0
            )
            x += bias.to(tl.float32, bitcast=True) - penalty
            too_early = tl.load(settings + rt.POSITION) < tl.load(settings + rt.MIN_LENGTH)
            banned = tl.where(
                too_early & (tl.load(mask_rows + 2 * row + 1) == 0), rt.IS_STOP_TOKEN, 0
            )
            x = tl.where((state & banned) != 0, -INFINITY, x)
    mask = tl.load(mask_rows + 2 * row).to(tl.int64)
    masked = tl.where(mask >= 0, WIDTH, 0)
    words = tl.load(masks + mask * MASK_WORDS + token // 32, mask=token < masked, other=-1)
    x = tl.where(((words >> (token % 32)) & 1) != 0, x, -INFINITY)
    tl.store(out + row * WIDTH + token, x, mask=real)


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    settings: Tensor,
    ids: Tensor,
    values: Tensor,
    scores: Tensor | None = None,
    floors: Tensor | None = None,
) -> None:
    """As in sampling, a survey of blocks comes first. Each alternative then reads one block."""
    rows, width = logits.shape
    tops, masses, grid = new_survey(logits)
    inputs = (logits, scores, floors, tokens, settings, tops, masses)
    _logprob_survey_kernel[grid](*inputs, width, tops.shape[1], **OPTIONS)
    _logprob_kernel[(rows,)](*inputs, ids, values, ids.shape[1], width, tops.shape[1], **OPTIONS)


@triton.jit
def _load(logits, scores, row, token, processed, WIDTH: tl.constexpr):
    """Some of the row's raw logits, or of its edited scores if its logprobs are `processed`."""
    places = row * WIDTH + token
    if scores is None:
        x = tl.load(logits + places, mask=token < WIDTH, other=-INFINITY).to(tl.float32)
    else:
        # One of the two loads is masked off whole.
        from_scores = tl.where(processed != 0, WIDTH, 0)
        raw = tl.load(logits + places, mask=token < WIDTH - from_scores, other=-INFINITY)
        edited = tl.load(scores + places, mask=token < from_scores, other=-INFINITY)
        x = tl.where(token < from_scores, edited, raw.to(tl.float32))
    return x


@triton.jit
def _filters(settings, floors, row):
    """Whether the row's logprobs are processed, and their temperature, floor and min-p."""
    processed = tl.load(settings + rt.FLAGS) & rt.PROCESSED_LOGPROBS
    temperature, min_p = tl.full([], 1.0, tl.float32), tl.full([], 0.0, tl.float32)
    floor = tl.full([], -INFINITY, tl.float32)
    if floors is not None:
        own = load_float(settings + rt.TEMPERATURE)
        filtered = (processed != 0) & (own > 0)
        temperature = tl.where(filtered, tl.maximum(own, 1e-30), temperature)
        floor = tl.where(filtered, tl.load(floors + row), floor)
        min_p = tl.where(filtered, load_float(settings + rt.MIN_P), min_p)
    return processed, temperature, floor, min_p


@triton.jit
def _log_weight(x, best, temperature, floor, min_p):
    scaled = (x - best) / temperature
    return tl.where((x < floor) | (tl.exp(scaled) < min_p), -INFINITY, scaled)


@triton.jit
def _logprob_survey_kernel(
    logits,
    scores,
    floors,
    tokens,
    settings,
    tops,
    masses,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    settings += row * rt.SAMPLE_ROW_WORDS
    if (tl.load(settings + rt.NUM_LOGPROBS) < 0) | (tl.load(tokens + row) < 0):
        return
    processed, temperature, floor, _ = _filters(settings, floors, row)
    x = _load(logits, scores, row, block[:, None] * BLOCK + tl.arange(0, BLOCK), processed, WIDTH)
    top = tl.max(x, 1)
    weights = tl.exp((x - top[:, None]) / temperature)
    tl.store(tops + row * BLOCKS + block, top)
    tl.store(
        masses + row * BLOCKS + block,
        tl.sum(tl.where((x < floor) | (x == -INFINITY), 0.0, weights), 1),
    )


@triton.jit(do_not_specialize=["entries"])
def _logprob_kernel(
    logits, scores, floors, tokens, settings, tops, masses, ids, values, entries,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    settings += row * rt.SAMPLE_ROW_WORDS
    wanted, token = tl.load(settings + rt.NUM_LOGPROBS), tl.load(tokens + row)
    if (wanted < 0) | (token < 0):
        return
    processed, temperature, floor, min_p = _filters(settings, floors, row)
    top = tl.load(tops + row * BLOCKS + block, mask=block * BLOCK < WIDTH, other=-INFINITY)
    mass = tl.load(masses + row * BLOCKS + block, mask=block * BLOCK < WIDTH, other=0.0)
    best = tl.max(top, 0)
    total = tl.sum(mass * tl.exp((top - best) / temperature), 0)
    if min_p > 0:
        # Min-p's threshold depends on the best logit, which the survey did not know.
        sums = tl.zeros([_COLUMNS], tl.float32)
        for first in range(0, WIDTH, _COLUMNS):
            some = _load(logits, scores, row, first + tl.arange(0, _COLUMNS), processed, WIDTH)
            sums += tl.exp(_log_weight(some, best, temperature, floor, min_p))
        total = tl.sum(sums, 0)
    log_total = tl.log(total)
    ids += row * entries
    values += row * entries
    logit = _load(logits, scores, row, token, processed, WIDTH)
    tl.store(ids, token)
    tl.store(values, _log_weight(logit, best, temperature, floor, min_p) - log_total)

    # Tokens are taken in order of falling logit and rising id. `top` follows what is left.
    last_logit, last_id = tl.full([], INFINITY, tl.float32), tl.full([], -1, tl.int32)
    for rank in range(1, tl.minimum(wanted + 1, entries)):
        chosen = tl.min(tl.where(top == tl.max(top, 0), block, BLOCKS - 1), 0)
        own = chosen * BLOCK + tl.arange(0, BLOCK)
        x = _load(logits, scores, row, own, processed, WIDTH)
        x = tl.where((x < last_logit) | ((x == last_logit) & (own > last_id)), x, -INFINITY)
        last_logit = tl.max(x, 0)
        last_id = tl.min(tl.where(x == last_logit, own, WIDTH - 1), 0)
        top = tl.where(block == chosen, tl.max(tl.where(own == last_id, -INFINITY, x), 0), top)
        value = _log_weight(last_logit, best, temperature, floor, min_p) - log_total
        tl.store(ids + rank, tl.where(value == -INFINITY, 0, last_id))
        tl.store(values + rank, value)
