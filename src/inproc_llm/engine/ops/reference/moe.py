"""A mixture of experts in plain torch: the definition that the grouped kernels follow."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import linear
from ..types import Experts


def mix(x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    chosen, weights = route(router_logits.float(), experts)
    hidden, width = experts.gate_up.in_features, experts.down.in_features
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        gate_up = linear(x[rows], experts.gate_up, expert * experts.gate_up_stride, 2 * width)
        inner = _activate(gate_up.float(), experts).to(x.dtype)
        result = linear(inner, experts.down, expert * experts.down_stride, hidden)
        out[rows] += result * weights[rows, ranks, None]
    return out.to(x.dtype)


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights."""
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
    if experts.renormalize:
        return chosen, logits.gather(1, chosen).softmax(dim=1)
    return chosen, logits.softmax(dim=1).gather(1, chosen)


def _activate(gate_up: Tensor, experts: Experts) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if not experts.limit:
        return F.silu(gate) * up
    gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
    return gate * (experts.alpha * gate).sigmoid() * (up + 1)
