"""The gated MLP (SwiGLU), with its gate and up projections merged."""

from __future__ import annotations

from torch import Tensor

from ...ops import Ops
from ..config import ModelConfig
from ..weights import Weights


class GatedMlp:
    def __init__(self, model_config: ModelConfig, ops: Ops, weights: Weights, name: str, size: int):
        hidden = model_config.hidden_size
        parts = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self.gate_up = weights.linear(ops, parts, hidden, model_config.mlp_bias)
        self.down = weights.linear(ops, {f"{name}.down_proj": hidden}, size, model_config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up.gated(x))
