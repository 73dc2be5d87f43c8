"""The ways in which merging an adapter changes one of the base's tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .peft import LoraModule

Edit = Callable[[Tensor], Tensor]


def wide(tensor: Tensor) -> Tensor:
    """A copy to edit, since the base may be the user's live model."""
    return tensor.to("cpu", torch.float32, copy=True)


def replace_with(values: Tensor, base: Tensor) -> Tensor:
    return values


def add_to(values: Tensor, base: Tensor) -> Tensor:
    return wide(base) + wide(values)


def merge_matrix(module: LoraModule, scale: float, base: Tensor) -> Tensor:
    merged = wide(base)
    by_output = merged.T if module.is_embedding else merged
    by_output.addmm_(wide(module.b), wide(module.a), alpha=scale)
    if module.magnitudes is not None:
        by_output *= (wide(module.magnitudes) / by_output.norm(dim=1))[:, None]
    return merged
