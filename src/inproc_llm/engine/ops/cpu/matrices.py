"""Matrices in the layouts of native/linear.h and native/quantized.h."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import INT8, MXFP4, QuantFormat, Scales
from ..types import Experts, LinearWeight
from .buffers import WeightArena
from .checks import checked, optional
from .program import Argument, CpuRuntime

# As in native/square.h and native/tile.h.
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
SIDE = 16
PANEL = 32

# Weights are converted in pieces, so that loading needs little more memory than they do.
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Quantized:
    number: int
    code_dtype: torch.dtype
    codes_in_byte: int
    piece_bytes: int
    scale_dtype: torch.dtype


_QUANTIZED: dict[QuantFormat | None, _Quantized] = {
    INT8: _Quantized(3, torch.int8, 1, 2, torch.float32),
    MXFP4: _Quantized(4, torch.uint8, 2, 4, torch.uint8),
}


class Matrices:
    """Makes and writes the matrices of one back end, and describes them to its kernels."""

    def __init__(self, runtime: CpuRuntime, dtype: torch.dtype) -> None:
        self._runtime = runtime
        self._dtype = dtype
        self.arena = WeightArena()

    def new(
        self, outputs: int, inputs: int, bias: bool, format: QuantFormat | None
    ) -> LinearWeight:
        data, *scales = (self.arena.zeros(*part) for part in self._parts(outputs, inputs, format))
        vector = torch.zeros(outputs, dtype=torch.float32, device="cpu") if bias else None
        return LinearWeight(
            data, vector, outputs, inputs, format, Scales(*scales) if scales else None
        )

    def write(self, matrix: LinearWeight, first: int, values: Tensor) -> None:
        self._check_outputs(matrix, first, len(values))
        for block in values.detach().split(max(_VALUES_AT_ONCE // matrix.in_features, 1)):
            if kind := _QUANTIZED.get(matrix.format):
                width = matrix.in_features // kind.codes_in_byte
                codes = checked(block.cpu().contiguous(), len(block), width, dtype=kind.code_dtype)
                padding = matrix.data.shape[2] * kind.piece_bytes - width
                self._pack_pieces(matrix.data, first, F.pad(codes, (0, padding)), kind.piece_bytes)
            else:
                plain = block.to("cpu", self._dtype).contiguous()
                checked(plain, len(block), matrix.in_features, dtype=self._dtype)
                layout = (FORMATS[self._dtype], matrix.in_features, matrix.data.shape[1], first)
                self._runtime.call("pack_matrix", len(block), matrix.data, plain, *layout)
            first += len(block)

    def write_scales(self, matrix: LinearWeight, first: int, given: Scales) -> None:
        assert matrix.scales is not None
        scales, packed = given.groups, matrix.scales.groups
        self._check_outputs(matrix, first, len(scales))
        plain = checked(scales.cpu().contiguous(), len(scales), packed.shape[2], dtype=packed.dtype)
        self._pack_pieces(packed, first, plain, packed.element_size())

    def arguments(self, matrix: LinearWeight) -> tuple[Argument, ...]:
        """The fields of the C struct `Matrix`."""
        parts = self._parts(matrix.out_features, matrix.in_features, matrix.format)
        scales = matrix.scales.groups if matrix.scales else None
        tensors = [tensor for tensor in (matrix.data, scales) if tensor is not None]
        for tensor, (shape, dtype) in zip(tensors, parts, strict=True):
            checked(tensor, *shape, dtype=dtype)
        kind = _QUANTIZED.get(matrix.format)
        number = kind.number if kind else FORMATS[self._dtype]
        bias = optional(matrix.bias, matrix.out_features)
        sizes = (matrix.out_features, matrix.in_features, matrix.data.shape[1])
        return matrix.data, scales, bias, number, *sizes

    def of_experts(self, experts: Experts) -> tuple[Argument, ...]:
        """The fields of the C struct `FusedMoe`, from its matrices on."""
        gate_up, down, count = experts.gate_up, experts.down, experts.count
        if not 0 < experts.top_k <= count:
            raise ValueError(f"Cannot choose {experts.top_k} of {count} experts.")
        for stack, outputs in ((gate_up, 2 * down.in_features), (down, gate_up.in_features)):
            if stack.out_features % (count * PANEL) or stack.out_features < count * outputs:
                raise ValueError(f"{stack.out_features} outputs do not stack {count} of {outputs}.")
        settings = (count, experts.top_k, experts.renormalize, experts.limit, experts.alpha)
        return *self.arguments(gate_up), *self.arguments(down), *settings

    def _parts(
        self, outputs: int, inputs: int, format: QuantFormat | None
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of the data, and of any scales."""
        panels, chunks = -(-outputs // PANEL), -(-inputs // SIDE)
        if format is None:
            return [((2, panels, chunks, SIDE * SIDE), self._dtype)]
        kind = _QUANTIZED[format]
        pieces = chunks * SIDE // kind.codes_in_byte // kind.piece_bytes
        return [
            ((2, panels, pieces, SIDE, kind.piece_bytes), kind.code_dtype),
            ((2, panels, -(-inputs // format.group), SIDE), kind.scale_dtype),
        ]

    def _check_outputs(self, matrix: LinearWeight, first: int, count: int) -> None:
        self.arguments(matrix)
        if not 0 <= first <= matrix.out_features - count:
            raise ValueError(f"{count} rows from {first} on are outside the matrix.")

    def _pack_pieces(self, packed: Tensor, first: int, plain: Tensor, piece_bytes: int) -> None:
        layout = (*packed.shape[1:3], piece_bytes, first)
        self._runtime.call("pack_pieces", len(plain), packed, plain, *layout)
