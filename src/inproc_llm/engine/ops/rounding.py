"""Quantising at load: the format that `quantize=` gives a matrix, and the codes nearest to it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCK_SIZE, E2M1, INT8, MXFP4, QuantFormat, Scales
from .quantization import EXPONENT_BIAS, QuantizedRows, pack_codes

INT4 = QuantFormat("int", 4, 32, torch.int8, "minimum", torch.bfloat16)
"""4.625 bits a weight. A minimum for each group removes a quarter of the squared error."""

_TINY = torch.finfo(torch.float32).tiny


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
    return QuantizedRows(format, inputs, packed, scales)


def _largest(groups: Tensor) -> Tensor:
    return torch.maximum(groups.amax(dim=2), -groups.amin(dim=2))


def _to_int8(groups: Tensor) -> tuple[Tensor, Scales]:
    scales = (_largest(groups) / 127).clamp(min=_TINY)
    signed = groups.div_(scales[..., None]).round_().to(torch.int8)
    return signed.view(torch.uint8) ^ 128, Scales(scales)


def _to_int4(groups: Tensor) -> tuple[Tensor, Scales]:
    """Spread codes over each group's range, fit a line to them, and round again on that line."""
    least = groups.amin(dim=2)
    codes = _nearest_codes(groups, (groups.amax(dim=2) - least) / 15, least)
    mean_code = codes.mean(dim=2)
    codes -= mean_code[..., None]
    dot = torch.linalg.vecdot
    steps = dot(codes, groups) / dot(codes, codes).clamp(min=_TINY)
    scales, blocks, steps = _in_blocks(steps)
    offsets, block_offsets, least = _in_blocks(groups.mean(dim=2) - steps * mean_code)
    codes = _nearest_codes(groups, steps, least).to(torch.uint8)
    return codes, Scales(scales, offsets, blocks, block_offsets)


def _nearest_codes(groups: Tensor, steps: Tensor, least: Tensor) -> Tensor:
    inverse = steps.clamp(min=_TINY).reciprocal()
    return (groups - least[..., None]).mul_(inverse[..., None]).round_().clamp_(0, 15)


def _in_blocks(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A value for each group as an `int8`, each block's factor for those, and what they come to."""
    count, in_block = values.shape[1], BLOCK_SIZE // INT4.group
    blocks = F.pad(values, (0, -count % in_block)).unflatten(1, (-1, in_block))
    factors = (_largest(blocks) / 127).clamp(min=_TINY).bfloat16()
    repeated = factors.float().repeat_interleave(in_block, dim=1)[:, :count]
    whole = (values / repeated).round().clamp(-127, 127)
    return whole.to(torch.int8), factors, whole * repeated


def _to_mxfp4(groups: Tensor) -> tuple[Tensor, Scales]:
    levels = torch.tensor(E2M1[:8], device=groups.device)
    exponents = (_largest(groups) / levels[-1]).log2().ceil()
    exponents = exponents.clamp(1 - EXPONENT_BIAS, EXPONENT_BIAS)
    magnitudes = (groups.abs() / exponents.exp2()[..., None]).contiguous()
    nearest = torch.bucketize(magnitudes, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8)
    return codes, Scales((exponents + EXPONENT_BIAS).to(torch.uint8))
