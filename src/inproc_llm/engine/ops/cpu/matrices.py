"""Matrices in the layouts of native/linear.h and native/codes.h."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats import QuantFormat, Scales
from ..types import Experts, LinearWeight
from .buffers import WeightArena
from .checks import checked, optional
from .program import Argument, CpuRuntime
from .quantized import FORMATS, SIDE, Pieces, Quantization

# As in native/tile.h.
PANEL = 32

# Weights are converted in pieces, so that loading needs little more memory than they do.
_VALUES_AT_ONCE = 1 << 22


class Matrices:
    """Makes and writes the matrices of one back end, and describes them to its kernels."""

    def __init__(self, runtime: CpuRuntime, dtype: torch.dtype) -> None:
        self._runtime = runtime
        self._dtype = dtype
        self._quantizations: dict[tuple[QuantFormat, int], Quantization] = {}
        self.arena = WeightArena()

    def new(
        self, outputs: int, inputs: int, bias: bool, format: QuantFormat | None
    ) -> LinearWeight:
        data = self.arena.zeros(*self._layout(outputs, inputs, format))
        vector = torch.zeros(outputs, dtype=torch.float32, device="cpu") if bias else None
        return LinearWeight(data, vector, outputs, inputs, format)

    def write(self, matrix: LinearWeight, first: int, values: Tensor) -> None:
        self._check_outputs(matrix, first, len(values))
        for block in values.detach().split(max(_VALUES_AT_ONCE // matrix.in_features, 1)):
            if matrix.format:
                quantization = self._quantization(matrix.format, matrix.in_features)
                self._pack_pieces(matrix, first, quantization.pieces_of_codes(block))
            else:
                plain = block.to("cpu", self._dtype).contiguous()
                checked(plain, len(block), matrix.in_features, dtype=self._dtype)
                layout = (FORMATS[self._dtype], matrix.in_features, matrix.data.shape[1], first)
                self._runtime.call("pack_matrix", len(block), matrix.data, plain, *layout)
            first += len(block)

    def write_scales(self, matrix: LinearWeight, first: int, scales: Scales) -> None:
        assert matrix.format is not None
        quantization = self._quantization(matrix.format, matrix.in_features)
        for pieces in quantization.pieces_of_scales(scales):
            self._check_outputs(matrix, first, len(pieces.values))
            self._pack_pieces(matrix, first, pieces)

    def arguments(self, matrix: LinearWeight) -> tuple[Argument, ...]:
        """The fields of the C struct `Matrix`."""
        outputs, inputs, format = matrix.out_features, matrix.in_features, matrix.format
        shape, dtype = self._layout(outputs, inputs, format)
        data, bias = checked(matrix.data, *shape, dtype=dtype), optional(matrix.bias, outputs)
        quantization = self._quantization(format, inputs).fields if format else None
        return data, quantization, bias, FORMATS[self._dtype], outputs, inputs, shape[1]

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

    def _quantization(self, format: QuantFormat, inputs: int) -> Quantization:
        if (format, inputs) not in self._quantizations:
            self._quantizations[format, inputs] = Quantization(format, inputs, self._dtype)
        return self._quantizations[format, inputs]

    def _layout(
        self, outputs: int, inputs: int, format: QuantFormat | None
    ) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the data. A quantised matrix has its scales there too."""
        panels = -(-outputs // PANEL)
        if format is None:
            return (2, panels, -(-inputs // SIDE), SIDE * SIDE), self._dtype
        return (2, panels, self._quantization(format, inputs).column_bytes), torch.uint8

    def _check_outputs(self, matrix: LinearWeight, first: int, count: int) -> None:
        self.arguments(matrix)
        if not 0 <= first <= matrix.out_features - count:
            raise ValueError(f"{count} rows from {first} on are outside the matrix.")

    def _pack_pieces(self, matrix: LinearWeight, first: int, pieces: Pieces) -> None:
        values, start, piece_bytes, high_bits = pieces
        place = (*matrix.data.shape[1:], first, start)
        row = (values.shape[1] * values.element_size(), piece_bytes, high_bits)
        self._runtime.call("pack_pieces", len(values), matrix.data, values, *place, *row)
