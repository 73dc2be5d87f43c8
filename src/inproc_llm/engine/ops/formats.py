"""The formats in which quantised weights run, whichever scheme a checkpoint stored them in.

One formula covers them all. For input `k` of an output, in group `g` and block `b`:

    scale  = scales.groups[g] * scales.blocks[b]
    weight = scale * value(code[k])                                      with no offset
             scale * (code[k] - scales.offsets[g])                       with a zero point
             scale * code[k] + scales.offsets[g] * scales.block_offsets[b]  with a minimum

A format without blocks leaves their factors out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

GROUP_SIZES = (16, 32, 64, 128)
"""A checkpoint's larger groups, and its scales for a whole row or tensor, are repeated."""
BLOCK_SIZE = 256
"""Consecutive inputs whose groups share a second scale, in a format that has one."""
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SCALE_DTYPES = (*_FLOATS, torch.float8_e4m3fn, torch.int8, torch.uint8)


@dataclass(frozen=True)
class QuantFormat:
    """How a matrix keeps its weights: a code for each, and scales for groups of an output's."""

    kind: Literal["int", "table", "e4m3"]
    """A code's value: itself less `2 ** (bits - 1)`, its entry in `table`, or an 8-bit float."""
    bits: int
    group: int
    """Consecutive inputs that share a scale. The last group, and the last block, may be shorter."""
    scale_dtype: torch.dtype = torch.float32
    """Of the groups' scales and minimums. A `uint8` scale `s` stands for `2 ** (s - 127)`."""
    offset: Literal["zero_point", "minimum"] | None = None
    """Only integer codes have one. Zero points are `uint8`."""
    block_dtype: torch.dtype | None = None
    """Of the blocks' scales, if there are any."""
    table: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        widths = {"int": (4, 5, 6, 8), "table": (4,), "e4m3": (8,)}[self.kind]
        if not (
            self.bits in widths
            and self.group in GROUP_SIZES
            and self.scale_dtype in _SCALE_DTYPES
            and self.block_dtype in (None, *_FLOATS)
            and (self.offset is None or self.kind == "int")
            and len(self.table) == (16 if self.kind == "table" else 0)
        ):
            raise ValueError(f"There is no such format: {self!r}.")

    def __str__(self) -> str:
        if self.kind == "table":
            return "fp4" if self.table == E2M1 else "table4"
        return "fp8" if self.kind == "e4m3" else f"int{self.bits}"


class Scales(NamedTuple):
    """What turns codes into weights. A tensor is None if the format has no use for it."""

    groups: Tensor
    offsets: Tensor | None = None
    blocks: Tensor | None = None
    block_offsets: Tensor | None = None

    def of_outputs(self, outputs: slice | Tensor) -> Scales:
        """A part of scales that have a row for each output."""
        others = self[1:]
        return Scales(self.groups[outputs], *(x if x is None else x[outputs] for x in others))


INT8 = QuantFormat("int", 8, 128)
MXFP4 = QuantFormat("table", 4, 32, torch.uint8, table=E2M1)
