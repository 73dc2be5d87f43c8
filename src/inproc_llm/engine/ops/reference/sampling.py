"""Sampling in plain torch: the definition that the fused kernels follow."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..types import LogitEdits

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    logits = logits.float()
    best, tokens = logits.max(dim=-1)
    temperature = settings[:, 0].view(torch.float32)
    drawn = ((temperature > 0) & best.isfinite()).nonzero()[:, 0]
    if len(drawn):
        tokens[drawn] = _draw(logits[drawn], settings[drawn])
    return torch.where(best > -math.inf, tokens, -1).int()


def _draw(logits: Tensor, settings: Tensor) -> Tensor:
    """Filter in transformers' order (top-k, top-p, min-p), keeping ties, and draw."""
    temperature, top_p, min_p = settings[:, :3].view(torch.float32).split(1, dim=1)
    width = logits.shape[1]
    top_k = torch.where(settings[:, 3:4] > 0, settings[:, 3:4], width).clamp(max=width).long()
    ranked = logits.sort(dim=-1, descending=True).values
    best = ranked[:, :1]
    kept = ranked >= ranked.gather(1, top_k - 1)
    mass = (((ranked - best) / temperature).exp() * kept).cumsum(dim=-1)
    within_top_p = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True)
    last = torch.where(top_p < 1, within_top_p.minimum(top_k - 1), top_k - 1)
    weights = ((logits - best) / temperature).exp()
    allowed = (logits >= ranked.gather(1, last)) & (weights >= min_p)
    # Gumbel-max sampling: `-log(noise)` is Gumbel noise, so this argmax draws from the weights.
    return torch.argmax(weights * allowed / _exponential_noise(settings, width), dim=-1)


def _exponential_noise(settings: Tensor, width: int) -> Tensor:
    seed_low, seed_high, position = (settings[:, 4:7].long() & _WORD).split(1, dim=1)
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


def edit(scores: Tensor, edits: LogitEdits) -> Tensor:
    rows = torch.repeat_interleave(edits.starts.diff(), output_size=len(edits.tokens))
    old = scores[rows, edits.tokens]
    penalised = torch.where(old < 0, old * edits.penalties, old / edits.penalties)
    scores[rows, edits.tokens] = penalised + edits.shifts
    if edits.masks is not None:
        bits = torch.arange(32, dtype=torch.int32, device=scores.device)
        allowed = ((edits.masks[:, :, None] >> bits) & 1).flatten(1)[:, : scores.shape[1]]
        scores.masked_fill_(allowed == 0, -math.inf)
    return scores
