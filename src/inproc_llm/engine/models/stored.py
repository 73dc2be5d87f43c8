"""A quantised matrix in a checkpoint, which is read and repacked a few outputs at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..ops.formats import QuantFormat
from ..ops.quantization import QuantizedRows, block_outputs


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """What a scheme's reader makes of the tensors of one linear layer, or of one expert's."""

    format: QuantFormat
    shape: tuple[int, int]
    """Outputs and inputs."""
    read: Callable[[slice], QuantizedRows]
    """The outputs in a range, whose start and stop are both given."""
    order: Tensor | None = None
    """With act-order: the input that each column of codes multiplies, as int32."""

    def select(self, outputs: Tensor) -> StoredMatrix:
        """The matrix of these outputs, in this order. Neighbours should lie close together."""

        def read(part: slice) -> QuantizedRows:
            wanted = outputs[part]
            first = int(wanted.min())
            return self.read(slice(first, int(wanted.max()) + 1))[wanted - first]

        return replace(self, shape=(len(outputs), self.shape[1]), read=read)

    def pieces(self) -> Iterator[tuple[int, QuantizedRows]]:
        """All outputs, a few at a time, each time with the index of the first."""
        outputs, step = self.shape[0], block_outputs(self.shape[1])
        for first in range(0, outputs, step):
            yield first, self.read(slice(first, min(first + step, outputs)))

    def expanded_pieces(self) -> Iterator[tuple[int, Tensor]]:
        """The `pieces` in float32, with the inputs in their own order."""
        columns = slice(None) if self.order is None else self.order.argsort()
        for first, rows in self.pieces():
            yield first, rows.dequantize()[:, columns]

    def dequantize(self) -> Tensor:
        """The whole matrix in float32, with its inputs in their own order."""
        return torch.cat([weights for _, weights in self.expanded_pieces()])


def expert_modules(stack: str, expert: int) -> list[str]:
    """The modules that hold one expert's share of a tensor of all experts, in the outputs' order.

    For `experts.gate_up_proj` and 3, they are `experts.3.gate_proj` and `experts.3.up_proj`.
    """
    path, _, leaf = stack.rpartition(".")
    return [f"{path}.{expert}.{part}_proj" for part in leaf.removesuffix("_proj").split("_")]
