"""A checkpoint's tensors as a model sees them: their shapes, and where their values go."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ops import Ops, quantization, rounding
from ..ops.types import LinearWeight
from .stored import StoredMatrix


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint, and how to put its values in place."""

    shape: tuple[int, ...]
    write: Callable[[Tensor], object]
    packed: bool = False
    """Whether the tensor holds bytes of a quantised format, and not floating-point numbers."""
    write_stored: Callable[[StoredMatrix], object] | None = None
    """Takes a checkpoint's quantised matrix as it is. Without it, that is expanded for `write`."""
    is_transposed: bool = False
    """Whether the tensor is `[inputs, outputs]`. A quantised matrix never is."""

    def load(self, values: Tensor | StoredMatrix) -> None:
        if isinstance(values, Tensor):
            self.write(values)
        elif self.write_stored:
            self.write_stored(values)
        else:
            self.write(values.dequantize().T if self.is_transposed else values.dequantize())

    def transposed(self) -> Parameter:
        """The same matrix, as GPT-2's `Conv1D` keeps it."""
        write = self.write
        return replace(
            self, shape=self.shape[::-1], write=lambda values: write(values.T), is_transposed=True
        )

    def mismatch(self, name: str, values: object) -> str | None:
        """Why the parameter cannot take these values, or None if it can."""
        if not isinstance(values, Tensor | StoredMatrix):
            return f"{name} is a {type(values).__name__}, not a tensor."
        if isinstance(values, Tensor) and values.is_meta:
            return f"{name} is on the meta device, and holds no values."
        is_stored = isinstance(values, StoredMatrix)
        shape = self.shape[::-1] if is_stored and self.is_transposed else self.shape
        if tuple(values.shape) != shape:
            return f"{name} has the shape {tuple(values.shape)}, but the model's is {shape}."
        if isinstance(values, StoredMatrix):
            return None
        if self.packed:
            fits, wanted = values.dtype == torch.uint8, "torch.uint8"
        else:  # An 8-bit float is a quantised code too, whose scale lies elsewhere.
            fits = values.is_floating_point() and values.element_size() > 1
            wanted = "floating-point numbers of 16 bits or more"
        return None if fits else f"{name} holds {values.dtype}, but the model takes {wanted}."


@dataclass(frozen=True, eq=False)
class Target:
    """Where a parameter's outputs, or only its `rows`, go: into `matrix` from `first` on."""

    ops: Ops
    matrix: LinearWeight
    first: int
    rows: Tensor | None = None

    def write(self, values: Tensor) -> None:
        write_weights(self.ops, self.matrix, self.first, self._own(values))

    def write_bias(self, values: Tensor) -> None:
        write_bias(self.matrix, self.first, self._own(values))

    def write_stored(self, stored: StoredMatrix) -> None:
        own = stored if self.rows is None else stored.select(self.rows)
        if self.matrix.format != own.format:
            for first, weights in own.expanded_pieces():
                write_weights(self.ops, self.matrix, self.first + first, weights)
            return
        for first, rows in own.pieces():
            self.ops.write_matrix(self.matrix, self.first + first, rows.codes)
            self.ops.write_scales(self.matrix, self.first + first, rows.scales)

    def _own(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values[self.rows]


def matrix_parameter(shape: tuple[int, int], targets: Sequence[Target]) -> Parameter:
    def write(values: Tensor) -> None:
        for target in targets:
            target.write(values)

    def write_stored(stored: StoredMatrix) -> None:
        for target in targets:
            target.write_stored(stored)

    return Parameter(shape, write, write_stored=write_stored)


def bias_parameter(outputs: int, targets: Sequence[Target]) -> Parameter:
    def write(values: Tensor) -> None:
        for target in targets:
            target.write_bias(values)

    return Parameter((outputs,), write)


def stacked_parameter(shape: tuple[int, ...], pieces: Mapping[str, Parameter]) -> Parameter:
    """A tensor of all experts, in which `pieces` follow each other along the outputs."""

    def write(values: Tensor) -> None:
        in_expert = len(pieces) // len(values)
        blocks = (block for expert in values for block in expert.chunk(in_expert))
        for piece, block in zip(pieces.values(), blocks, strict=True):
            piece.write(block)

    return Parameter(shape, write)


def write_weights(ops: Ops, matrix: LinearWeight, first: int, values: Tensor) -> None:
    """Write floating-point weights from output `first` on, quantising them if the matrix is."""
    if matrix.format is None:
        ops.write_matrix(matrix, first, values)
        return
    step = quantization.block_outputs(matrix.in_features)
    for start in range(0, len(values), step):
        block = values[start : start + step].to(ops.device)
        rows = rounding.quantize(block, matrix.format)
        ops.write_matrix(matrix, first + start, rows.codes)
        ops.write_scales(matrix, first + start, rows.scales)


def write_bias(matrix: LinearWeight, first: int, values: Tensor) -> None:
    assert matrix.bias is not None
    matrix.bias[first : first + len(values)].copy_(values)
