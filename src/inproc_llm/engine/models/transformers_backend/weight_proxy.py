"""Allocates a meta model's weights: large matrices in the back end's layout, others as tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...ops import Ops
from ...ops.types import LinearWeight
from ..placement import Placement, using
from ..weights import Parameter, Weights, write_weights

# A small error in a router changes the expert, and some models read its weight directly.
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


class WeightProxy:
    """Stands in for a weight, and sends its matmuls and embedding lookups to the back end.

    It is not a tensor, so any other use raises and cannot be silently wrong.
    """

    def __init__(
        self, ops: Ops, matrix: LinearWeight, dtype: torch.dtype, transposed: bool
    ) -> None:
        self._ops, self._matrix, self._transposed = ops, matrix, transposed
        self.dtype = dtype
        """The activations' dtype, which models read from their weights."""
        self.device = ops.device
        sizes = (matrix.out_features, matrix.in_features)
        self.shape = torch.Size(reversed(sizes) if transposed else sizes)

    def matrix_on(self, ops: Ops) -> LinearWeight | None:
        return self._matrix if ops is self._ops else None

    def write(self, values: Tensor) -> None:
        write_weights(self._ops, self._matrix, 0, values.T if self._transposed else values)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Tensor:
        named = dict(kwargs or {})
        match args:
            case (x, WeightProxy(_transposed=False) as weight, *bias) if function is F.linear:
                return weight._matmul(x, bias[0] if bias else named.get("bias"))
            case (bias, x, WeightProxy(_transposed=True) as weight) if (
                function is torch.addmm and not named
            ):
                return weight._matmul(x, bias)
            case (x, WeightProxy(_transposed=True) as weight) if function.__name__ == "matmul":
                return weight._matmul(x, None)
            case (ids, WeightProxy() as table) if function is F.embedding and not named["max_norm"]:
                return table._embed(ids)
        raise NotImplementedError(f"it passes a weight matrix to `{function.__name__}`")

    def _matmul(self, x: Tensor, bias: Any) -> Tensor:
        ops = self._ops
        rows = x.reshape(-1, x.shape[-1]).to(ops.device, ops.activation_dtype).contiguous()
        with using(ops.device):
            result = ops.linear(rows, self._matrix)
        result = result.to(x.device, x.dtype).view(*x.shape[:-1], self._matrix.out_features)
        return result if bias is None else result + bias

    def _embed(self, ids: Tensor) -> Tensor:
        ops = self._ops
        with using(ops.device):
            rows = ops.embed(self._matrix, ids.flatten().to(ops.device, torch.int32).contiguous())
        return rows.to(ids.device, self.dtype).view(*ids.shape, self._matrix.in_features)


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
                        value = self._matrices(name, module, meta, ops)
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
        self, name: str, module: nn.Module, meta: Tensor, ops: Ops
    ) -> WeightProxy | list[WeightProxy]:
        """A stack of experts becomes a list, which transformers' loop indexes in the same way."""
        transposed = isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))
        outputs, inputs = (meta.mT if transposed else meta).shape[-2:]
        stack = [
            WeightProxy(
                ops, self._weights.new_matrix(ops, outputs, inputs, False), self._dtype, transposed
            )
            for _ in range(len(meta) if meta.ndim == 3 else 1)
        ]
        write: Callable[[Tensor], None] = partial(_write_stack, stack)
        self._weights.parameters[name] = Parameter(tuple(meta.shape), write)
        return stack if meta.ndim == 3 else stack[0]


def _write_stack(stack: list[WeightProxy], values: Tensor) -> None:
    for matrix, own in zip(stack, values if values.ndim == 3 else [values], strict=True):
        matrix.write(own)


def _can_proxy(path: str, module: nn.Module, meta: Tensor, vocab_size: int) -> bool:
    if meta.ndim == 3:
        return hasattr(module, "is_transposed")  # The mark of transformers' expert modules.
    if meta.ndim != 2 or _ROUTER.search(path):
        return False
    if isinstance(module, nn.Embedding):
        return module.num_embeddings >= vocab_size  # Not the small table of positions.
    return type(module) in (nn.Linear, Conv1D)
