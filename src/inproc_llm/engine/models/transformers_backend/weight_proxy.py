"""Stands in for a transformers module's weight, which the back end keeps in its own layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import Ops
from ...ops.types import LinearWeight
from ..linear import Linear
from ..placement import using


class WeightProxy:
    """Stands in for a weight, and sends its matmuls and embedding lookups to the back end.

    It is not a tensor, so any other use raises and cannot be silently wrong.
    """

    def __init__(self, linear: Linear, dtype: torch.dtype, transposed: bool) -> None:
        self._ops, self._linear, self._transposed = linear.ops, linear, transposed
        self.dtype = dtype
        """The activations' dtype, which models read from their weights."""
        self.device = linear.ops.device
        sizes = (linear.out_features, linear.in_features)
        self.shape = torch.Size(reversed(sizes) if transposed else sizes)

    def matrix_on(self, ops: Ops) -> LinearWeight | None:
        return self._linear.matrix if ops is self._ops else None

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
            result = self._linear(rows)
        result = result.to(x.device, x.dtype).view(*x.shape[:-1], self._linear.out_features)
        return result if bias is None else result + bias

    def _embed(self, ids: Tensor) -> Tensor:
        ops, table = self._ops, self._linear.matrix
        assert table is not None
        with using(ops.device):
            rows = ops.embed(table, ids.flatten().to(ops.device, torch.int32).contiguous())
        return rows.to(ids.device, self.dtype).view(*ids.shape, table.in_features)
