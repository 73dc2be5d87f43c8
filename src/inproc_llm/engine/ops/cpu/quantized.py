"""Where a quantised column keeps its codes and scales, and how the kernels multiply by it."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import E2M1, QuantFormat
from ..quantization import row_layout
from .checks import checked

# As in native/square.h.
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
SIDE = 16

# As in native/codes.h.
_SCALE_TYPES = {**FORMATS, torch.float8_e4m3fn: 3, torch.int8: 4, torch.uint8: 5}
_ZERO_POINTS, _NO_SCALE = 6, 7
_FIELDS = struct.Struct("4i 8i 2i 16f 16h f")

_LINE = 64
# The largest level whose products with 32 activations of 16 bits still sum to 32 bits.
_LARGEST_LEVEL = 2047


class _Codes(IntEnum):
    BYTES = 0
    SHORTS = 1
    FLOATS = 2
    INT4 = 3
    INT5 = 4
    INT6 = 5
    INT8 = 6
    TABLE = 7
    E4M3 = 8


class Pieces(NamedTuple):
    """Plain rows for the kernel `pack_pieces`, and where they go."""

    values: Tensor
    start: int
    piece_bytes: int
    high_bits: int = 0


class Quantization:
    """The layout of a column of 16 outputs in one format, as native/codes.h describes it."""

    def __init__(self, format: QuantFormat, inputs: int, dtype: torch.dtype) -> None:
        self._format, self._inputs = format, inputs
        self._plain_codes, *self._plain_scales = row_layout(format, inputs)
        self._chunks = -(-inputs // SIDE)
        sections: list[int] = []
        self._starts, end = [], 0
        for number, part in enumerate(self._plain_scales):
            is_zero_point = number == 1 and format.offset == "zero_point"
            kind = _ZERO_POINTS if is_zero_point else _SCALE_TYPES[part[1]] if part else _NO_SCALE
            self._starts.append(end)
            sections += (kind, end)
            end += SIDE * part[0] * part[1].itemsize if part else 0
        self._codes_start = end + -end % _LINE
        end = self._codes_start + self._chunks * SIDE * SIDE * format.bits // 8
        self.column_bytes = end + -end % _LINE

        codes = _Codes[f"INT{format.bits}" if format.kind == "int" else format.kind.upper()]
        arithmetic, span = _arithmetic(format, dtype)
        table = format.table or (0.0,) * 16
        unit = 0.5 if table == E2M1 else max(map(abs, table)) / _LARGEST_LEVEL or 1.0
        fields = _FIELDS.pack(
            *(codes, arithmetic, format.group, span),
            *sections,
            *(self._codes_start, self.column_bytes),
            *table,
            *(round(value / unit) for value in table),
            unit,
        )
        self.fields = torch.from_numpy(np.frombuffer(fields, np.int32).copy())
        """The C struct `Quantization`."""

    def pieces_of_codes(self, codes: Tensor) -> Pieces:
        """From codes in the plain layout, whose low and high bits are each padded to chunks."""
        assert self._plain_codes is not None
        width, dtype = self._plain_codes
        plain = checked(codes.cpu().contiguous(), len(codes), width, dtype=dtype)
        bits = self._format.bits
        low_bits = 8 if bits == 8 else 4
        if self._inputs % SIDE:
            low_bytes = -(-self._inputs * low_bits // 8)
            planes = ((plain[:, :low_bytes], low_bits), (plain[:, low_bytes:], bits - low_bits))
            padded = [F.pad(x, (0, 2 * size * self._chunks - x.shape[1])) for x, size in planes]
            plain = torch.cat(padded, dim=1)
        piece_bytes = 4 if bits < 8 else 2 if self._format.kind == "int" else 1
        return Pieces(plain, self._codes_start, piece_bytes, bits - low_bits)

    def pieces_of_scales(self, scales: tuple[Tensor | None, ...]) -> list[Pieces]:
        found = []
        for given, part, start in zip(scales, self._plain_scales, self._starts, strict=True):
            if given is not None and part is not None:
                plain = checked(given.cpu().contiguous(), len(given), part[0], dtype=part[1])
                found.append(Pieces(plain, start, plain.element_size()))
        return found


def _arithmetic(format: QuantFormat, dtype: torch.dtype) -> tuple[_Codes, int]:
    """What codes and activations are multiplied as, and how many products make one exact sum."""
    if format.table == E2M1 or (format.kind, format.bits) == ("int", 8):
        return _Codes.SHORTS, format.group
    if format.kind == "e4m3" or dtype == torch.float32:
        return _Codes.FLOATS, format.group
    if format.kind == "table":
        return _Codes.SHORTS, min(format.group, 32)
    return _Codes.BYTES, min(format.group, 16 if format.bits == 6 else 32)
