"""Gated DeltaNet in plain torch: the definition that the recurrent kernels follow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import DeltaParams, ForwardBatch

_LENGTH_EPS = 1e-6


class _Sequence(NamedTuple):
    rows: slice
    num_certain: int
    """Its rows before the draft."""
    state: Tensor
    """Cleared if the sequence begins in this step."""
    accepted: Tensor | None
    """The rows of its log that the state has yet to take in."""


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    batch: ForwardBatch,
    log: Tensor | None,
    counts: Tensor | None,
) -> Tensor:
    out, kept = torch.zeros_like(x), len(weight) - 1
    for rows, num_certain, conv_state, accepted in _sequences(batch, state, log, counts):
        if accepted is not None:
            conv_state.copy_(torch.cat([conv_state, accepted[:, : x.shape[1]]])[len(accepted) :])
        count = rows.stop - rows.start
        inputs = torch.cat([conv_state, x[rows]]).float()
        terms = [inputs[tap : tap + count] * weight[tap] for tap in range(len(weight))]
        out[rows] = F.silu(torch.stack(terms).sum(dim=0))
        conv_state.copy_(inputs[num_certain : num_certain + kept])
    return out


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    heads: DeltaParams,
    state: Tensor,
    batch: ForwardBatch,
    log: Tensor | None,
    counts: Tensor | None,
) -> Tensor:
    key_size = heads.key_heads * heads.key_dim
    queries = _unit_heads(qkv[:, :key_size].float(), heads) * heads.key_dim**-0.5
    inputs = torch.cat([qkv[:, key_size:], gates], dim=1)
    updates = _updates(inputs, heads)
    out = queries.new_zeros(len(qkv), heads.value_heads, 1, heads.value_dim)
    for rows, num_certain, recurrent_state, accepted in _sequences(batch, state, log, counts):
        for update in () if accepted is None else _updates(accepted[:, -inputs.shape[1] :], heads):
            _apply(recurrent_state, *update)
        for row in range(rows.start, rows.stop):
            if row == rows.start + num_certain:
                recurrent_state = recurrent_state.clone()
            _apply(recurrent_state, *updates[row])
            out[row] = queries[row] @ recurrent_state
    return torch.flatten(out, 1).to(qkv.dtype)


def _updates(inputs: Tensor, heads: DeltaParams) -> list[tuple[Tensor, ...]]:
    """For each row of keys, values and gates, the arguments of `_apply`."""
    count = heads.value_heads
    widths = [heads.key_heads * heads.key_dim, count * heads.value_dim, count, count]
    keys, values, beta, steps = inputs.float().split(widths, dim=1)
    values = values.unflatten(1, (count, 1, heads.value_dim))
    beta = beta.sigmoid()[..., None, None]
    decays = (-heads.A_log.exp() * F.softplus(steps + heads.dt_bias)).exp()[..., None, None]
    return list(zip(_unit_heads(keys, heads), values, beta, decays, strict=True))


def _apply(state: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay: Tensor) -> None:
    state.mul_(decay)
    state.addcmul_(key.mT, (value - key @ state) * beta)


def _unit_heads(x: Tensor, heads: DeltaParams) -> Tensor:
    """`[rows, value_heads, 1, key_dim]`, each of length one."""
    x = x.unflatten(1, (heads.key_heads, 1, heads.key_dim))
    x = x * (x.square().sum(dim=-1, keepdim=True) + _LENGTH_EPS).rsqrt()
    return x.repeat_interleave(heads.value_heads // heads.key_heads, dim=1)


def _sequences(
    batch: ForwardBatch, state: Tensor, log: Tensor | None, counts: Tensor | None
) -> Iterator[_Sequence]:
    starts, slots = batch.query_start_loc.tolist(), batch.state_indices.tolist()
    pairs = [(0, 0)] * len(slots) if counts is None else counts.tolist()
    for sequence, length in enumerate(batch.seq_lens.tolist()):
        first, end, slot = starts[sequence], starts[sequence + 1], slots[sequence]
        if first == end:
            break
        num_accepted, drafted = pairs[sequence]
        own = state[slot].zero_() if length == end - first else state[slot]
        accepted = log[slot, :num_accepted] if log is not None and num_accepted else None
        yield _Sequence(slice(first, end), end - first - drafted, own, accepted)
