"""The Gated DeltaNet layer of Qwen3.5: linear attention with a recurrent state.

A state cannot be rewound, so it never takes in a draft. Draft rows run on a copy and go to a log,
from which the sequence's next step replays those that were accepted.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import Ops
from ...ops.types import DeltaParams, ForwardBatch
from ..base import CacheSpec
from ..config import DeltaShape, ModelConfig
from ..parameters import Parameter
from ..weights import Weights

MAX_LOGGED_DRAFT = 15
"""With a longer draft, a GPU would take the rows for a prompt, whose kernel keeps no log."""


class DraftLogs(NamedTuple):
    """A step's `Ops.count_drafts`, and the logs of the layers that are still to run."""

    counts: Tensor
    logs: Iterator[Tensor]


class GatedDeltaNet:
    """Linear attention, whose state is `[value_heads, key_dim, value_dim]` for each sequence."""

    def __init__(
        self, model_config: ModelConfig, ops: Ops, weights: Weights, name: str, shape: DeltaShape
    ):
        self.ops = ops
        hidden, count = model_config.hidden_size, shape.value_heads
        values = count * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + values
        self.qkv = weights.linear(ops, {f"{name}.in_proj_qkv": channels}, hidden)
        self.output_gate = weights.linear(ops, {f"{name}.in_proj_z": values}, hidden)
        # The gate projection is small, and its errors would compound along the sequence, so it is
        # never quantised.
        parts = {f"{name}.in_proj_b": count, f"{name}.in_proj_a": count}
        self.gates = weights.linear(ops, parts, hidden, dense=True)
        self.conv = conv = ops.new_vector(shape.conv_taps * channels).reshape(-1, channels).clone()
        weights.tensors.append(conv)
        weights.parameters[f"{name}.conv1d.weight"] = Parameter(
            (channels, 1, shape.conv_taps), lambda stored: conv.copy_(stored[:, 0].T)
        )
        self.heads = DeltaParams(
            shape.key_heads,
            count,
            shape.key_dim,
            shape.value_dim,
            A_log=weights.vector(ops, f"{name}.A_log", count, torch.float32),
            dt_bias=weights.vector(ops, f"{name}.dt_bias", count, torch.float32),
        )
        self.norm = weights.norm(ops, f"{name}.norm", shape.value_dim, model_config.norm_eps)
        self.output = weights.linear(ops, {f"{name}.out_proj": hidden}, values)
        self.cache_specs = [
            CacheSpec((shape.conv_taps - 1, channels), ops.activation_dtype, ops.device, "slot"),
            CacheSpec((count, shape.key_dim, shape.value_dim), torch.float32, ops.device, "slot"),
        ]

    def draft_log_spec(self, longest: int) -> CacheSpec:
        ops, query_width = self.ops, self.heads.key_heads * self.heads.key_dim
        width = 2 * self.qkv.out_features - query_width + self.gates.out_features
        return CacheSpec((longest, width), ops.activation_dtype, ops.device, "slot", draft_log=True)

    def __call__(
        self, x: Tensor, caches: Iterator[Tensor], batch: ForwardBatch, drafts: DraftLogs | None
    ) -> Tensor:
        ops, conv_state, recurrent_state = self.ops, next(caches), next(caches)
        log, counts = (None, None) if drafts is None else (next(drafts.logs), drafts.counts)
        inputs = self.qkv(x)
        qkv = ops.causal_conv(inputs, self.conv, conv_state, batch, log, counts)
        gates = self.gates(x)
        mixed = ops.delta_rule(qkv, gates, self.heads, recurrent_state, batch, log, counts)
        if log is not None and counts is not None:
            ops.log_drafts(inputs, qkv, gates, log, batch, counts)
        gated = ops.gated_rms_norm(mixed, self.output_gate(x), self.norm)
        return self.output(gated)
