"""Chooses who multiplies: cuBLAS, our product for few rows, or that for quantised weights."""

import torch.nn.functional as F
from torch import Tensor

from ...types import LinearWeight
from . import quant_matmul, skinny_matmul
from .chain import can_chain
from .rowwise import silu_and_mul


def linear(x: Tensor, matrix: LinearWeight) -> Tensor:
    if matrix.format is not None:
        return quant_matmul.linear(x, matrix)
    if _is_skinny(x, skinny_matmul.MOST_ROWS):
        return skinny_matmul.product(x, matrix, gated=False)
    return F.linear(x, matrix.data, matrix.bias)


def gated_linear(x: Tensor, matrix: LinearWeight) -> Tensor:
    if matrix.format is None and _is_skinny(x, skinny_matmul.MOST_GATED_ROWS):
        return skinny_matmul.product(x, matrix, gated=True)
    return silu_and_mul(linear(x, matrix))


def _is_skinny(x: Tensor, most_rows: int) -> bool:
    """Our product wins by joining the layer's chain of launches, which cuBLAS would break."""
    return len(x) <= most_rows and x.itemsize == 2 and can_chain()
