"""A linear layer: one or more of a checkpoint's projections of the same input, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..ops import Ops
from ..ops.types import LinearWeight, LoraSlots


@dataclass(frozen=True, eq=False)
class Part:
    """The outputs of a layer that one module of a checkpoint gives."""

    name: str
    """The module's path in transformers."""
    module_outputs: int
    rows: Tensor | None = None
    """Which of the module's outputs these are, if they are not all of them in order."""

    @property
    def outputs(self) -> int:
        return self.module_outputs if self.rows is None else len(self.rows)


@dataclass(frozen=True, eq=False)
class Product:
    """Neighbouring parts that are stored alike, and so share a matrix."""

    matrix: LinearWeight
    order: Tensor | None = None
    """With act-order: the input that each of the matrix's columns multiplies."""


class Linear:
    """Nearly always one product. A checkpoint may keep q, k and v in different formats, though."""

    def __init__(self, ops: Ops, parts: Sequence[Part], products: Sequence[Product]) -> None:
        self.ops, self.parts, self.products = ops, parts, products
        self.in_features = products[0].matrix.in_features
        self.out_features = sum(part.outputs for part in parts)
        self.adapters: tuple[LoraSlots, int, int] | None = None
        """Only while a stage with adapters runs: the slots, its first part there, and the rows."""

    @property
    def matrix(self) -> LinearWeight | None:
        """The matrix whose plain product this is, if there is one."""
        first = self.products[0]
        return first.matrix if len(self.products) == 1 and first.order is None else None

    def __call__(self, x: Tensor) -> Tensor:
        """From `[num_tokens, in_features]` to `[num_tokens, out_features]`."""
        ops = self.ops
        outputs = [
            ops.linear(x if one.order is None else ops.gather_columns(x, one.order), one.matrix)
            for one in self.products
        ]
        y = outputs[0] if len(outputs) == 1 else ops.concat(outputs)
        if self.adapters is not None:
            slots, first_part, rows = self.adapters
            if len(x) != rows:
                raise NotImplementedError(
                    f"{self.parts[0].name} does not run once a token, so it takes no adapter."
                )
            ops.lora_add(y, x, slots, first_part, [part.outputs for part in self.parts])
        return y

    def gated(self, x: Tensor) -> Tensor:
        """SiLU of the first half of the outputs, times the second half."""
        if self.adapters is None and (matrix := self.matrix) is not None:
            return self.ops.gated_linear(x, matrix)
        return self.ops.silu_and_mul(self(x))
