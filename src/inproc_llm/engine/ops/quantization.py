"""The quantised formats in plain torch, with a row of codes and a row of scales for each output.

int8 has an int8 code for each weight and a float32 scale for each group. MXFP4 has two E2M1 codes
in a byte, the even input's in the low half, and for each group a byte `s` that scales by
`2 ** (s - 127)`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .types import GROUP_SIZES, LinearWeight, QuantFormat

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127
_BLOCK_WEIGHTS = 2**21


def empty(
    outputs: int, inputs: int, format: QuantFormat, device: torch.device
) -> tuple[Tensor, Tensor]:
    groups = -(-inputs // GROUP_SIZES[format])
    if format == "int8":
        codes = torch.empty(outputs, inputs, dtype=torch.int8, device=device)
        return codes, torch.zeros(outputs, groups, dtype=torch.float32, device=device)
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=device)
    return codes, torch.zeros(outputs, groups, dtype=torch.uint8, device=device)


def block_outputs(inputs: int) -> int:
    """How many outputs to convert at a time, so that a large matrix is never expanded whole."""
    return max(_BLOCK_WEIGHTS // inputs // 32, 1) * 32


def quantize(weights: Tensor, format: QuantFormat) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their scales."""
    size, inputs = GROUP_SIZES[format], weights.shape[1]
    # The one float32 copy: further ones would take a third of the time.
    groups = F.pad(weights, (0, -inputs % size)).float().unflatten(1, (-1, size))
    largest = torch.maximum(groups.amax(dim=2), -groups.amin(dim=2))
    if format == "int8":
        scales = (largest / 127).clamp(min=torch.finfo(torch.float32).tiny)
        codes = groups.div_(scales[..., None]).round_().to(torch.int8)
        return codes.flatten(1)[:, :inputs], scales
    exponents = (largest / _E2M1[-1]).log2().ceil().clamp(1 - _EXPONENT_BIAS, _EXPONENT_BIAS)
    levels = torch.tensor(_E2M1, device=weights.device)
    magnitudes = (groups.abs() / exponents.exp2()[..., None]).contiguous()
    nearest = torch.bucketize(magnitudes, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponents + _EXPONENT_BIAS).to(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, format: QuantFormat) -> Tensor:
    """The weights, in float32."""
    if format == "mxfp4":
        levels = torch.tensor(_E2M1, device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        codes = torch.cat([levels, -levels])[nibbles.int()]
        scales = (scales.float() - _EXPONENT_BIAS).exp2()
    return codes * scales.repeat_interleave(GROUP_SIZES[format], dim=1)[:, : codes.shape[1]]


def read(matrix: LinearWeight, outputs: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Some outputs' weights, of a matrix in any format."""
    if matrix.scales is None:
        return matrix.data[outputs]
    return dequantize(matrix.data[outputs], matrix.scales[outputs], matrix.format).to(dtype)


def linear(x: Tensor, matrix: LinearWeight, first: int, count: int) -> Tensor:
    """The product with `count` outputs from `first`, of a matrix in any format."""
    end, step = first + count, block_outputs(matrix.in_features)
    products = []
    for start in range(first, end, step):
        block = slice(start, min(start + step, end))
        bias = None if matrix.bias is None else matrix.bias[block]
        products.append(F.linear(x, read(matrix, block, x.dtype), bias))
    return torch.cat(products, dim=1)
