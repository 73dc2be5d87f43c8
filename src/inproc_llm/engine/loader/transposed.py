"""Qwen3-VL's mixtures are published with each expert as `[inputs, outputs]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .wrappers import Renamed

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")


class _Transposed(Renamed):
    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = super().__getitem__(name)
        # FP8's scales have a name that begins with their stack's, and its layout.
        return tensor.mT if tensor.ndim == 3 and any(stack in name for stack in _STACKS) else tensor


def upright(tensors: Mapping[str, Tensor], config: Any) -> Mapping[str, Tensor]:
    """The tensors with the experts as transformers' modules have them. It may save either way."""
    if config.model_type != "qwen3_vl_moe":
        return tensors
    hidden, inner = config.text_config.hidden_size, config.text_config.moe_intermediate_size
    # One of the two may be square, but never both.
    firsts = (next((name for name in tensors if name.endswith(end)), None) for end in _STACKS)
    shapes = [tensors[name].shape[1:] for name in firsts if name]
    if shapes != [(hidden, 2 * inner), (inner, hidden)]:
        return tensors
    return _Transposed(tensors, {name: name for name in tensors})
