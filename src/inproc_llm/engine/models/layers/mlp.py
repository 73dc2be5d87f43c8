"""The gated MLP (SwiGLU), with its gate and up projections merged."""

from __future__ import annotations

from torch import Tensor

from ...ops import Ops
from ..config import Architecture
from ..weights import Weights


class GatedMlp:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, name: str, size: int):
        self.ops = ops
        hidden = arch.hidden_size
        parts = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self.gate_up = weights.matrix(ops, parts, hidden, arch.mlp_bias)
        self.down = weights.matrix(ops, {f"{name}.down_proj": hidden}, size, arch.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        return ops.linear(ops.gated_activation(ops.linear(x, self.gate_up)), self.down)
