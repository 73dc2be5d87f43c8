"""Sampling in plain torch: the definition that the fused kernels follow."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import request_table as rt

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, settings: Tensor, floors: Tensor | None) -> Tensor:
    logits = logits.float()
    best, tokens = logits.max(dim=-1)
    temperature = settings[:, rt.TEMPERATURE].view(torch.float32)
    drawn = ((temperature > 0) & best.isfinite()).nonzero()[:, 0]
    own_floors = torch.full_like(best, -math.inf)
    if len(drawn):
        tokens[drawn], own_floors[drawn] = _draw(logits[drawn], settings[drawn])
    if floors is not None:
        floors.copy_(own_floors)
    return torch.where(best > -math.inf, tokens, rt.NO_TOKEN).int()


def _draw(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """Filter in transformers' order (top-k, top-p, min-p), keeping ties, and draw."""
    temperature, top_p, min_p = _floats(settings, rt.TEMPERATURE, rt.TOP_P, rt.MIN_P)
    width, asked = logits.shape[1], settings[:, rt.TOP_K, None]
    top_k = torch.where(asked > 0, asked, width).clamp(max=width).long()
    ranked = logits.sort(dim=-1, descending=True).values
    best = ranked[:, :1]
    kept = ranked >= ranked.gather(1, top_k - 1)
    mass = (((ranked - best) / temperature).exp() * kept).cumsum(dim=-1)
    within_top_p = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
    last = torch.where(top_p < 1, within_top_p.minimum(top_k - 1), top_k - 1)
    floor = torch.where((top_p < 1) | (top_k < width), ranked.gather(1, last), -math.inf)
    weights = ((logits - best) / temperature).exp()
    allowed = (logits >= floor) & (weights >= min_p)
    # Gumbel-max sampling: `-log(noise)` is Gumbel noise, so this argmax draws from the weights.
    scores = weights * allowed / _exponential_noise(settings, width)
    return scores.argmax(dim=-1), floor[:, 0]


def _floats(settings: Tensor, *words: int) -> list[Tensor]:
    return [settings.view(torch.float32)[:, word, None] for word in words]


def _exponential_noise(settings: Tensor, width: int) -> Tensor:
    seed_low, seed_high, position = (
        settings[:, word, None].long() & _WORD for word in (rt.SEED_LOW, rt.SEED_HIGH, rt.POSITION)
    )
    first_key = _mix(seed_low + position * 0x9E3779B9)
    second_key = _mix(seed_high ^ first_key)
    tokens = torch.arange(width, device=settings.device)
    bits = _mix(_mix(tokens ^ first_key) + second_key)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64 tensors."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)


def edit_logits(
    logits: Tensor,
    settings: Tensor,
    table: Tensor,
    token_state: Tensor | None,
    masks: Tensor,
    mask_rows: Tensor,
) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    width, bits = scores.shape[1], torch.arange(32, dtype=torch.int32, device=scores.device)
    penalties = _floats(settings, rt.REPETITION_PENALTY, rt.PRESENCE_PENALTY, rt.FREQUENCY_PENALTY)
    for row, (words, (mask, may_stop)) in enumerate(
        zip(settings.tolist(), mask_rows.tolist(), strict=True)
    ):
        x, slot = scores[row], words[rt.SLOT]
        if token_state is not None and words[rt.FLAGS] & rt.HAS_COUNTS:
            repetition, presence, frequency = (column[row] for column in penalties)
            draft = table[slot, rt.DRAFT :][: words[rt.DRAFT_INDEX]]
            state = token_state[2 * slot].index_add(0, draft, torch.full_like(draft, rt.ONE_COUNT))
            counts = state // rt.ONE_COUNT
            seen = (counts > 0) | (state & rt.IN_PROMPT > 0)
            x = torch.where(seen, torch.where(x < 0, x * repetition, x / repetition), x)
            has_bias = words[rt.FLAGS] & rt.HAS_BIAS
            bias = token_state[2 * slot + 1].view(torch.float32) if has_bias else 0.0
            x = x + (bias - torch.where(counts > 0, presence + frequency * counts, 0.0))
            if words[rt.POSITION] < words[rt.MIN_LENGTH] and not may_stop:
                x = x.masked_fill(state & rt.IS_STOP_TOKEN > 0, -math.inf)
        if mask >= 0:
            x = x.masked_fill((masks[mask, :, None] >> bits & 1).flatten()[:width] == 0, -math.inf)
        scores[row] = x
    return scores


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    settings: Tensor,
    ids: Tensor,
    values: Tensor,
    scores: Tensor | None,
    floors: Tensor | None,
) -> None:
    temperature, min_p = _floats(settings, rt.TEMPERATURE, rt.MIN_P)
    for row, (words, token) in enumerate(zip(settings.tolist(), tokens.tolist(), strict=True)):
        if token < 0 or words[rt.NUM_LOGPROBS] < 0:
            continue
        x = logits[row].float()
        if words[rt.FLAGS] & rt.PROCESSED_LOGPROBS:
            x = x if scores is None else scores[row]
            if floors is not None and temperature[row] > 0:
                scaled = (x - x.max()) / temperature[row]
                x = scaled.masked_fill((x < floors[row]) | (scaled.exp() < min_p[row]), -math.inf)
        top = min(words[rt.NUM_LOGPROBS], ids.shape[1] - 1)
        likeliest = x.argsort(descending=True, stable=True)[:top] if top else tokens[:0]
        own = torch.cat([tokens[row, None], likeliest])
        values[row, : top + 1] = found = x.log_softmax(dim=0)[own]
        own[1:].masked_fill_(found[1:] == -math.inf, 0)
        ids[row, : top + 1] = own
