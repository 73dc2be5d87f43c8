"""A model's weights under their Hugging Face names, whatever layout the back end keeps them in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..ops import Ops
from ..ops.values import Matrix, Norm


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint, and how to put its values in place."""

    shape: tuple[int, ...]
    write: Callable[[Tensor], object]


class Weights:
    """Allocates a model's weights, empty, and remembers which checkpoint tensor goes where."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.aliases: dict[str, str] = {}
        """Further names of tied parameters."""
        self.tensors: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def matrix(self, ops: Ops, parts: Mapping[str, int], inputs: int, bias: bool = False) -> Matrix:
        """One matrix for several linear layers on the same input, given as name to outputs."""
        matrix = ops.new_matrix(sum(parts.values()), inputs, bias)
        self.tensors.append(matrix.data)
        if matrix.bias is not None:
            self.tensors.append(matrix.bias)
        first = 0
        for name, outputs in parts.items():
            write = partial(ops.write_matrix, matrix, first)
            self.parameters[f"{name}.weight"] = Parameter((outputs, inputs), write)
            if matrix.bias is not None:
                write = partial(_write_vector, matrix.bias, first)
                self.parameters[f"{name}.bias"] = Parameter((outputs,), write)
            first += outputs
        return matrix

    def vector(self, ops: Ops, name: str, size: int) -> Tensor:
        vector = ops.new_vector(size)
        self.tensors.append(vector)
        self.parameters[name] = Parameter((size,), partial(_write_vector, vector, 0))
        return vector

    def norm(self, ops: Ops, name: str, size: int, eps: float) -> Norm:
        return Norm(self.vector(ops, f"{name}.weight", size), eps)


def _write_vector(vector: Tensor, first: int, values: Tensor) -> None:
    vector[first : first + len(values)].copy_(values)
