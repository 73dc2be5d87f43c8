"""Allocates a meta model's weights: large matrices in the back end's layout, others as tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...ops import Ops
from ..linear import Linear, Part, Product
from ..placement import Placement
from ..weights import Parameter, Weights, write_weights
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
                    if not wide and _can_proxy(path, module, meta, root.config.vocab_size):
                        is_vocabulary = len(meta) >= root.config.vocab_size
                        value = self._matrices(name, module, meta, ops, is_vocabulary)
                    else:
                        value = self._tensor(name, meta, ops, torch.float32 if wide else None)
                    first_use[meta] = name, value
                delattr(module, leaf)
                setattr(module, leaf, value)

    def _tensor(self, name: str, meta: Tensor, ops: Ops, dtype: torch.dtype | None) -> Tensor:
        tensor = torch.zeros(meta.shape, dtype=dtype or self._dtype, device=ops.device)
        self._weights.tensors.append(tensor)
        self._weights.parameters[name] = Parameter(tuple(meta.shape), tensor.copy_)
        return tensor

    def _matrices(
        self, name: str, module: nn.Module, meta: Tensor, ops: Ops, is_vocabulary: bool
    ) -> WeightProxy | list[WeightProxy]:
        """A stack of experts becomes a list, which transformers' loop indexes in the same way."""
        transposed = isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))
        outputs, inputs = (meta.mT if transposed else meta).shape[-2:]
        weights, format = self._weights, self._weights.format_of(name, is_vocabulary)
        count = len(meta) if meta.ndim == 3 else 1
        matrices = [weights.new_matrix(ops, outputs, inputs, False, format) for _ in range(count)]

        def write(values: Tensor) -> None:
            for matrix, own in zip(matrices, values.reshape(count, *meta.shape[-2:]), strict=True):
                write_weights(ops, matrix, 0, own.T if transposed else own)

        weights.parameters[name] = Parameter(tuple(meta.shape), write)
        parts = [Part(name.removesuffix(".weight"), outputs)]
        linears = [Linear(ops, parts, [Product(matrix)]) for matrix in matrices]
        if meta.ndim == 2 and not isinstance(module, nn.Embedding):
            weights.linears += linears
        stack = [WeightProxy(linear, self._dtype, transposed) for linear in linears]
        return stack if meta.ndim == 3 else stack[0]


def _can_proxy(path: str, module: nn.Module, meta: Tensor, vocab_size: int) -> bool:
    if meta.ndim == 3:
        return hasattr(module, "is_transposed")  # The mark of transformers' expert modules.
    if meta.ndim != 2 or _ROUTER.search(path):
        return False
    if isinstance(module, nn.Embedding):
        return module.num_embeddings >= vocab_size  # Not the small table of positions.
    return type(module) in (nn.Linear, Conv1D)
