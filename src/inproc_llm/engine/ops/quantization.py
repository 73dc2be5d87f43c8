"""Quantised weights in plain torch, with a row of codes and a row of each scale for each output.

This layout is what readers hand to every back end. A row of codes is bytes:

- 8 bits: a code in each. Integers are stored less 128, as `int8`.
- 4 bits: two in each, the even input's in the low half.
- 5 and 6 bits: the low four bits of all codes in that way, and then their high bits, eight or four
  inputs in a byte, the first input's lowest.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCK_SIZE, QuantFormat, Scales
from .types import LinearWeight

EXPONENT_BIAS = 127
_BLOCK_WEIGHTS = 2**21


@dataclass(frozen=True)
class QuantizedRows:
    """Some outputs of a quantised matrix."""

    format: QuantFormat
    inputs: int
    codes: Tensor
    """Packed, as `pack_codes` gives them."""
    scales: Scales

    def __post_init__(self) -> None:
        found = [x if x is None else (x.shape, x.dtype) for x in (self.codes, *self.scales)]
        wanted = [x and ((len(self), x[0]), x[1]) for x in row_layout(self.format, self.inputs)]
        if found != wanted:
            raise ValueError(f"Rows of {self.format!r} have the tensors {wanted}, not {found}.")

    @classmethod
    def empty(
        cls, format: QuantFormat, outputs: int, inputs: int, device: torch.device
    ) -> QuantizedRows:
        """Rows whose weights are all zero."""
        codes, groups, *others = (
            part and torch.zeros(outputs, part[0], dtype=part[1], device=device)
            for part in row_layout(format, inputs)
        )
        assert codes is not None and groups is not None
        return cls(format, inputs, codes, Scales(groups, *others))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> QuantizedRows:
        scales = self.scales.of_outputs(outputs)
        return QuantizedRows(self.format, self.inputs, self.codes[outputs], scales)

    def dequantize(self) -> Tensor:
        """The weights, in float32."""
        format, scales = self.format, self.scales
        codes = unpack_codes(self.codes, format, self.inputs)
        if format.kind == "table":
            values = torch.tensor(format.table, device=codes.device)[codes.int()]
        elif format.kind == "e4m3":
            values = codes.view(torch.float8_e4m3fn).float()
        elif format.offset == "zero_point":
            assert scales.offsets is not None
            values = codes - self._for_each_input(scales.offsets.float(), None)
        else:
            values = codes.float() - (0 if format.offset else 2 ** (format.bits - 1))
        weights = values * self._for_each_input(_as_floats(scales.groups), scales.blocks)
        if format.offset == "minimum":
            assert scales.offsets is not None
            weights += self._for_each_input(_as_floats(scales.offsets), scales.block_offsets)
        return weights

    def _for_each_input(self, groups: Tensor, blocks: Tensor | None) -> Tensor:
        size = self.format.group
        if blocks is not None:
            repeated = blocks.float().repeat_interleave(BLOCK_SIZE // size, dim=1)
            groups = groups * repeated[:, : groups.shape[1]]
        return groups.repeat_interleave(size, dim=1)[:, : self.inputs]


def row_layout(format: QuantFormat, inputs: int) -> list[tuple[int, torch.dtype] | None]:
    """The length and dtype of one output's codes, and then of each of its `Scales`."""
    is_signed = format.kind == "int" and format.bits == 8
    size = inputs if format.bits == 8 else -(-inputs // 2) + -(-inputs * (format.bits - 4) // 8)
    groups = -(-inputs // format.group)
    offset_dtype = torch.uint8 if format.offset == "zero_point" else format.scale_dtype
    blocks = (-(-inputs // BLOCK_SIZE), format.block_dtype) if format.block_dtype else None
    return [
        (size, torch.int8 if is_signed else torch.uint8),
        (groups, format.scale_dtype),
        (groups, offset_dtype) if format.offset else None,
        blocks,
        blocks if format.offset == "minimum" else None,
    ]


def row_bytes(format: QuantFormat, inputs: int) -> int:
    """The memory of one output's codes and scales."""
    return sum(part[0] * part[1].itemsize for part in row_layout(format, inputs) if part)


def pack_codes(codes: Tensor, format: QuantFormat) -> Tensor:
    """From `uint8` codes, one for each weight, to their rows of bytes."""
    if format.bits == 8:
        return (codes ^ 128).view(torch.int8) if format.kind == "int" else codes
    if format.bits == 4:
        return _pack_fields(codes, 4)
    return torch.cat([_pack_fields(codes & 15, 4), _pack_fields(codes >> 4, format.bits - 4)], 1)


def unpack_codes(packed: Tensor, format: QuantFormat, inputs: int) -> Tensor:
    if format.bits == 8:
        return packed.view(torch.uint8) ^ 128 if format.kind == "int" else packed
    low_bytes = -(-inputs // 2)
    codes = unpack_fields(packed[:, :low_bytes], 4)[:, :inputs]
    if format.bits == 4:
        return codes
    return codes | unpack_fields(packed[:, low_bytes:], format.bits - 4)[:, :inputs] << 4


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    """Each byte's fields of so many bits, the lowest first, along the last dimension."""
    fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    in_byte = 8 // bits
    padded = F.pad(fields, (0, -fields.shape[1] % in_byte))
    packed = padded[:, ::in_byte].clone(memory_format=torch.contiguous_format)
    for place in range(1, in_byte):
        packed |= padded[:, place::in_byte] << place * bits
    return packed


def _as_floats(scales: Tensor) -> Tensor:
    wide = scales.float()
    return (wide - EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else wide


def block_outputs(inputs: int) -> int:
    """How many outputs to convert at a time, so that a large matrix is never expanded whole."""
    return max(_BLOCK_WEIGHTS // inputs // 32, 1) * 32


def read(matrix: LinearWeight, outputs: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Some outputs' weights, of a matrix in any format."""
    if matrix.format is None:
        return matrix.data[outputs]
    assert matrix.scales is not None
    rows = QuantizedRows(matrix.format, matrix.in_features, matrix.data, matrix.scales)
    return rows[outputs].dequantize().to(dtype)


def linear(x: Tensor, matrix: LinearWeight, first: int, count: int) -> Tensor:
    """The product with `count` outputs from `first`, of a matrix in any format."""
    end, step = first + count, block_outputs(matrix.in_features)
    products = []
    for start in range(first, end, step):
        block = slice(start, min(start + step, end))
        bias = None if matrix.bias is None else matrix.bias[block]
        products.append(F.linear(x, read(matrix, block, x.dtype), bias))
    return torch.cat(products, dim=1)
