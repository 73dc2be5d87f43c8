"""A mixture of experts, and how each family's checkpoints store the experts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...ops import Ops
from ...ops.formats import MXFP4, Scales
from ...ops.types import EXPERT_ALIGNMENT, Experts, LinearWeight
from ..config import ModelConfig, MoEShape
from ..parameters import (
    Parameter,
    Target,
    matrix_parameter,
    stacked_parameter,
    write_bias,
    write_weights,
)
from ..stored import expert_modules
from ..weights import Weights
from .mlp import GatedMlp


class MoE:
    """A mixture-of-experts layer: a router, the routed experts, and perhaps a shared expert."""

    def __init__(
        self, model_config: ModelConfig, ops: Ops, weights: Weights, name: str, shape: MoEShape
    ):
        self.ops = ops
        hidden = model_config.hidden_size
        # Routers are never quantised: they are small, and a slight error changes the chosen expert.
        router = {f"{name}.router" if shape.gpt_oss else f"{name}.gate": shape.count}
        self.router = weights.linear(ops, router, hidden, shape.gpt_oss, dense=True)
        stack = partial(_gpt_oss_stack if shape.gpt_oss else _qwen_stack, ops, weights, shape)
        self.experts = Experts(
            shape.count,
            shape.top_k,
            shape.renormalize,
            gate_up=stack(f"{name}.experts", ("gate", "up"), shape.size, hidden),
            down=stack(f"{name}.experts", ("down",), hidden, shape.size),
            limit=shape.limit,
            alpha=shape.alpha,
        )
        self.shared = None
        if shape.shared_size:
            self.shared = (
                GatedMlp(model_config, ops, weights, f"{name}.shared_expert", shape.shared_size),
                weights.linear(ops, {f"{name}.shared_expert_gate": 1}, hidden, dense=True),
            )

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        mixed = ops.fused_moe(x, self.router(x), self.experts)
        if self.shared is None:
            return mixed
        mlp, gate = self.shared
        return ops.sigmoid_gate(mlp(x), gate(x), mixed)


def _stride(outputs: int) -> int:
    return outputs + -outputs % EXPERT_ALIGNMENT


def _qwen_stack(
    ops: Ops,
    weights: Weights,
    shape: MoEShape,
    name: str,
    parts: tuple[str, ...],
    part_outputs: int,
    inputs: int,
) -> LinearWeight:
    """Qwen's experts as one matrix.

    A checkpoint stores `[num_experts, out_features, in_features]`, or a tensor for each expert and
    projection.
    """
    outputs = len(parts) * part_outputs
    stride = _stride(outputs)
    whole = f"{name}.{'_'.join(parts)}_proj"
    firsts = {
        f"{module}.weight": expert * stride + place * part_outputs
        for expert in range(shape.count)
        for place, module in enumerate(expert_modules(whole, expert))
    }
    format = weights.common_format(list(firsts))
    matrix = weights.new_matrix(ops, shape.count * stride, inputs, False, format)
    weights.pieces[whole] = pieces = {
        key: matrix_parameter((part_outputs, inputs), [Target(ops, matrix, first)])
        for key, first in firsts.items()
    }
    weights.parameters[whole] = stacked_parameter((shape.count, outputs, inputs), pieces)
    return matrix


def _gpt_oss_stack(
    ops: Ops,
    weights: Weights,
    shape: MoEShape,
    name: str,
    parts: tuple[str, ...],
    part_outputs: int,
    inputs: int,
) -> LinearWeight:
    """gpt-oss's experts as one matrix.

    A checkpoint stores `[num_experts, in_features, out_features]` or MXFP4 blocks, with the gate
    and up outputs interleaved.
    """
    outputs = len(parts) * part_outputs
    stride = _stride(outputs)
    whole = f"{name}.{'_'.join(parts)}_proj"
    format = MXFP4 if shape.mxfp4 else weights.format_of(whole)
    matrix = weights.new_matrix(ops, shape.count * stride, inputs, True, format)

    def write_scales(matrix: LinearWeight, first: int, exponents: Tensor) -> None:
        ops.write_scales(matrix, first, Scales(exponents))

    def write_all(write: Callable[[LinearWeight, int, Tensor], None], values: Tensor) -> None:
        for expert, own in enumerate(values):
            in_order = torch.cat([own[place :: len(parts)] for place in range(len(parts))])
            write(matrix, expert * stride, in_order)

    weights.parameters[whole] = Parameter(
        (shape.count, inputs, outputs),
        lambda values: write_all(partial(write_weights, ops), values.mT),
    )
    weights.parameters[f"{whole}_bias"] = Parameter(
        (shape.count, outputs), partial(write_all, write_bias)
    )
    if shape.mxfp4:
        group = MXFP4.group
        scales_shape = (shape.count, outputs, inputs // group)
        weights.pieces[whole] = {
            f"{whole}_blocks": Parameter(
                (*scales_shape, group // 2),
                lambda blocks: write_all(ops.write_matrix, blocks.flatten(2)),
                packed=True,
            ),
            f"{whole}_scales": Parameter(
                scales_shape, partial(write_all, write_scales), packed=True
            ),
        }
    return matrix
