"""Quantising at load: the format that `quantize=` gives a matrix, and the codes nearest to it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import E2M1, INT8, MXFP4, QuantFormat, Scales
from .quantization import EXPONENT_BIAS, QuantizedRows, pack_codes

INT4 = QuantFormat("int", 4, 32, torch.float16)


def format_at_load(quantize: str | None, is_vocabulary: bool) -> QuantFormat | None:
    """The embedding and the output matrix lose the most from few bits, so they keep 8."""
    if quantize is None:
        return None
    return INT4 if quantize == "int4" and not is_vocabulary else INT8


def quantize(weights: Tensor, format: QuantFormat) -> QuantizedRows:
    """Round to a format of `format_at_load`, or to MXFP4."""
    inputs = weights.shape[1]
    # The one float32 copy: further ones would take a third of the time.
    groups = F.pad(weights, (0, -inputs % format.group)).float().unflatten(1, (-1, format.group))
    codes, scales = {INT8: _to_int8, INT4: _to_int4, MXFP4: _to_mxfp4}[format](groups)
    packed = pack_codes(codes.flatten(1)[:, :inputs], format)
    return QuantizedRows(format, inputs, packed, Scales(scales))


def _largest(groups: Tensor) -> Tensor:
    return torch.maximum(groups.amax(dim=2), -groups.amin(dim=2))


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (_largest(groups) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    signed = groups.div_(scales[..., None]).round_().to(torch.int8)
    return signed.view(torch.uint8) ^ 128, scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's weight of greatest size, whatever its sign, gets the code that stands for -8."""
    extremes = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    scales = (extremes / -8).half()
    steps = (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7)
    return steps.add_(8).to(torch.uint8), scales[..., 0]


def _to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(E2M1[:8], device=groups.device)
    exponents = (_largest(groups) / levels[-1]).log2().ceil()
    exponents = exponents.clamp(1 - EXPONENT_BIAS, EXPONENT_BIAS)
    magnitudes = (groups.abs() / exponents.exp2()[..., None]).contiguous()
    nearest = torch.bucketize(magnitudes, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return (nearest + 8 * (groups < 0)).to(torch.uint8), (exponents + EXPONENT_BIAS).to(torch.uint8)
