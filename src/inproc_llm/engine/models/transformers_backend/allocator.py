"""Allocates a meta model's weights: large matrices in the back end's layout, others as tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...ops import Ops
from ...ops.quantization import row_bytes
from ..parameters import Parameter, stacked_parameter
from ..placement import Placement
from ..stored import expert_modules
from ..weights import Weights
from .weight_proxy import WeightProxy

# A small error in a router changes the expert, and some models read its weight directly.
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


class Allocator:
    """Replaces a module's meta tensors with real, empty ones, and lists them in `weights`."""

    def __init__(
        self,
        weights: Weights,
        placement: Placement,
        ops: Mapping[torch.device, Ops],
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._placement, self._ops, self._dtype = weights, placement, ops, dtype

    def allocate(self, root: Any) -> None:
        in_float32 = root._get_dtype_plan(self._dtype)
        first_use: dict[Tensor, tuple[str, Any]] = {}
        for path, module in root.named_modules():
            own = {**module._parameters, **module._buffers}
            for leaf, meta in own.items():
                name = f"{path}.{leaf}".lstrip(".")
                if meta is None:
                    continue
                ops = self._ops[self._placement.device_of(name)]
                value: Any
                if leaf in module._non_persistent_buffers_set:
                    value = meta.to(ops.device)
                elif meta in first_use:
                    self._weights.aliases[name], value = first_use[meta]
                else:
                    wide = any(re.search(pattern, name) for pattern in in_float32)
                    if wide or not _can_proxy(path, module, meta, root.config.vocab_size):
                        dtype = torch.float32 if wide else self._dtype
                        value = self._tensor(name, module, meta, ops, dtype)
                    elif meta.ndim == 3:
                        value = self._experts(name, module, meta, ops)
                    else:
                        value = self._matrix(path, module, meta, ops, _is_vocabulary(root, module))
                    first_use[meta] = name, value
                delattr(module, leaf)
                setattr(module, leaf, value)

    def _tensor(
        self, name: str, module: nn.Module, meta: Tensor, ops: Ops, dtype: torch.dtype
    ) -> Tensor:
        tensor = torch.zeros(meta.shape, dtype=dtype, device=ops.device)
        self._weights.tensors.append(tensor)
        self._weights.parameters[name] = Parameter(
            tuple(meta.shape), tensor.copy_, is_transposed=_is_transposed(module)
        )
        return tensor

    def _matrix(
        self, path: str, module: nn.Module, meta: Tensor, ops: Ops, is_vocabulary: bool
    ) -> WeightProxy:
        weights, (outputs, inputs) = self._weights, _sizes(module, meta)
        linear = weights.unlisted_linear(ops, {path: outputs}, inputs, is_vocabulary=is_vocabulary)
        if not isinstance(module, nn.Embedding):
            weights.linears.append(linear)
        if _is_transposed(module):
            weights.parameters[f"{path}.weight"] = weights.parameters[f"{path}.weight"].transposed()
        return WeightProxy(linear, self._dtype, _is_transposed(module))

    def _experts(self, name: str, module: nn.Module, meta: Tensor, ops: Ops) -> list[WeightProxy]:
        """A stack of experts becomes a list, which transformers' loop indexes in the same way."""
        weights, (outputs, inputs) = self._weights, _sizes(module, meta)
        transposed, stack, pieces = _is_transposed(module), [], {}
        for parts in _expert_parts(name, module, meta):
            linear = weights.unlisted_linear(
                ops, dict.fromkeys(parts, outputs // len(parts)), inputs
            )
            stack.append(WeightProxy(linear, self._dtype, transposed))
            for key in (f"{part}.weight" for part in parts):
                piece = weights.parameters.pop(key)
                pieces[key] = piece.transposed() if transposed else piece
        weights.parameters[name] = stacked_parameter(tuple(meta.shape), pieces)
        weights.pieces[name] = pieces
        return stack


def parameter_bytes(root: Any, weights: Weights, dtype: torch.dtype) -> dict[str, int]:
    """The memory that each of a meta model's parameters will take, in the formats of `weights`."""
    sizes = {}
    for name, meta in root.named_parameters():
        path = name.rpartition(".")[0]
        module = root.get_submodule(path)
        if not _can_proxy(path, module, meta, root.config.vocab_size):
            sizes[name] = meta.numel() * dtype.itemsize
            continue
        experts = _expert_parts(name, module, meta) if meta.ndim == 3 else [[path]]
        is_vocabulary, (outputs, inputs) = _is_vocabulary(root, module), _sizes(module, meta)
        formats = [
            weights.format_of(f"{part}.weight", is_vocabulary) for one in experts for part in one
        ]
        rows = (row_bytes(one, inputs) if one else inputs * dtype.itemsize for one in formats)
        sizes[name] = sum(rows) * (outputs // len(experts[0]))
    return sizes


def _can_proxy(path: str, module: nn.Module, meta: Tensor, vocab_size: int) -> bool:
    if meta.ndim == 3:
        return hasattr(module, "is_transposed")  # The mark of transformers' expert modules.
    if meta.ndim != 2 or _ROUTER.search(path):
        return False
    if isinstance(module, nn.Embedding):
        return module.num_embeddings >= vocab_size  # Not the small table of positions.
    return type(module) in (nn.Linear, Conv1D)


def _is_vocabulary(root: Any, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or module is root.get_output_embeddings()


def _is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))


def _sizes(module: nn.Module, meta: Tensor) -> torch.Size:
    """The outputs and the inputs of a matrix, or of one expert's."""
    return (meta.mT if _is_transposed(module) else meta).shape[-2:]


def _expert_parts(name: str, module: nn.Module, meta: Tensor) -> list[list[str]]:
    """For each expert of a stack, the modules that a checkpoint may hold its projections as."""
    if _is_transposed(module) or not getattr(module, "is_concatenated", True):
        # Separate projections do not lie end to end here, so no checkpoint has these names.
        return [[f"{name}.{expert}"] for expert in range(len(meta))]
    return [expert_modules(name, expert) for expert in range(len(meta))]
