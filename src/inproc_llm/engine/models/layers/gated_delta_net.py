"""The Gated DeltaNet layer of Qwen3.5: linear attention with a recurrent state."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops import Ops
from ...ops.types import Batch, DeltaHeads
from ..base import CachePart
from ..config import Architecture, DeltaShape
from ..weights import Parameter, Weights


class DeltaNet:
    """Linear attention: a sequence's whole past is a matrix of fixed size for each head."""

    def __init__(
        self, arch: Architecture, ops: Ops, weights: Weights, name: str, shape: DeltaShape
    ):
        self.ops = ops
        hidden, count = arch.hidden_size, shape.value_heads
        values = count * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + values
        self.qkv = weights.matrix(ops, {f"{name}.in_proj_qkv": channels}, hidden)
        self.output_gate = weights.matrix(ops, {f"{name}.in_proj_z": values}, hidden)
        # Small, and its errors would compound along the sequence, so it is never quantised.
        parts = {f"{name}.in_proj_b": count, f"{name}.in_proj_a": count}
        self.gates = weights.matrix(ops, parts, hidden, format="dense")
        self.conv = conv = ops.new_vector(shape.conv_taps * channels).reshape(-1, channels).clone()
        weights.tensors.append(conv)
        weights.parameters[f"{name}.conv1d.weight"] = Parameter(
            (channels, 1, shape.conv_taps), lambda stored: conv.copy_(stored[:, 0].T)
        )
        self.heads = DeltaHeads(
            shape.key_heads,
            count,
            shape.key_dim,
            shape.value_dim,
            log_rates=weights.vector(ops, f"{name}.A_log", count, torch.float32),
            step_bias=weights.vector(ops, f"{name}.dt_bias", count, torch.float32),
        )
        self.norm = weights.norm(ops, f"{name}.norm", shape.value_dim, arch.norm_eps)
        self.output = weights.matrix(ops, {f"{name}.out_proj": hidden}, values)
        self.cache_parts = [
            CachePart((shape.conv_taps - 1, channels), ops.activation_dtype, ops.device, "slot"),
            CachePart((count, shape.key_dim, shape.value_dim), torch.float32, ops.device, "slot"),
        ]

    def __call__(self, x: Tensor, angles: Tensor, caches: Iterator[Tensor], batch: Batch) -> Tensor:
        ops, history, memory = self.ops, next(caches), next(caches)
        qkv = ops.causal_conv(ops.linear(x, self.qkv), self.conv, history, batch)
        mixed = ops.delta_rule(qkv, ops.linear(x, self.gates), self.heads, memory, batch)
        gated = ops.gated_rms_norm(mixed, ops.linear(x, self.output_gate), self.norm)
        return ops.linear(gated, self.output)
