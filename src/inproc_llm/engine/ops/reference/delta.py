"""Gated DeltaNet in plain torch: the definition that the recurrent kernels follow."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import DeltaParams, ForwardBatch

_LENGTH_EPS = 1e-6


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
    out = torch.zeros_like(x)
    for rows, conv_state in _sequences(batch, state):
        count = rows.stop - rows.start
        inputs = torch.cat([conv_state, x[rows]]).float()
        terms = [inputs[tap : tap + count] * weight[tap] for tap in range(len(weight))]
        out[rows] = F.silu(torch.stack(terms).sum(dim=0))
        conv_state.copy_(inputs[count:])
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, heads: DeltaParams, state: Tensor, batch: ForwardBatch
) -> Tensor:
    key_size = heads.key_heads * heads.key_dim
    queries, keys, values = qkv.float().tensor_split([key_size, 2 * key_size], dim=1)
    queries, keys = _unit_heads(queries, heads) * heads.key_dim**-0.5, _unit_heads(keys, heads)
    values = values.unflatten(1, (heads.value_heads, 1, heads.value_dim))
    beta, steps = gates.float().chunk(2, dim=1)
    beta = beta.sigmoid()[..., None, None]
    decays = (-heads.A_log.exp() * F.softplus(steps + heads.dt_bias)).exp()[..., None, None]
    out = torch.zeros_like(values)
    for rows, recurrent_state in _sequences(batch, state):
        for row in range(rows.start, rows.stop):
            recurrent_state.mul_(decays[row])
            change = (values[row] - keys[row] @ recurrent_state) * beta[row]
            recurrent_state.addcmul_(keys[row].mT, change)
            out[row] = queries[row] @ recurrent_state
    return out.flatten(1).to(qkv.dtype)


def _unit_heads(x: Tensor, heads: DeltaParams) -> Tensor:
    """`[rows, value_heads, 1, key_dim]`, each of length one."""
    x = x.unflatten(1, (heads.key_heads, 1, heads.key_dim))
    x = x * (x.square().sum(dim=-1, keepdim=True) + _LENGTH_EPS).rsqrt()
    return x.repeat_interleave(heads.value_heads // heads.key_heads, dim=1)


def _sequences(batch: ForwardBatch, state: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's rows and its state, cleared if the sequence begins in this step."""
    starts, slots = batch.query_start_loc.tolist(), batch.state_indices.tolist()
    for sequence, length in enumerate(batch.seq_lens.tolist()):
        first, end = starts[sequence], starts[sequence + 1]
        if first == end:
            break
        own = state[slots[sequence]]
        yield slice(first, end), own.zero_() if length == end - first else own
