"""Which weights share a scale in a checkpoint, and how that becomes a format's groups."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...ops.formats import GROUP_SIZES, INT8, QuantFormat
from .scheme import FLOATS, Layer

Tile = tuple[int, int]
"""The outputs and the inputs that share a scale."""


def group_within(size: int) -> int | None:
    """The largest of a format's groups that never straddles two runs of so many inputs."""
    return max((group for group in GROUP_SIZES if size > 0 and size % group == 0), default=None)


@dataclass(frozen=True)
class ScaleGrid:
    """A matrix cut into tiles, each with one scale. The last row and column may be smaller."""

    shape: tuple[int, int]
    tile: Tile
    group: int
    """Of the format that holds it."""

    @classmethod
    def find(
        cls,
        layer: Layer,
        part: str,
        found: tuple[int, ...],
        shape: tuple[int, int],
        stated: Collection[Tile],
        or_even: bool = False,
    ) -> ScaleGrid:
        """The grid of scales with the shape `found`: one in all, one an output, or as `stated`.

        With `or_even`, a layer that fits none of those has groups that divide its inputs evenly.
        """
        outputs, inputs = shape
        counts = (*found, 1, 1)[: max(len(found), 2)]
        fitting = [
            (rows, columns)
            for rows, columns in [shape, (1, inputs), *stated]
            if counts == (-(-outputs // rows), -(-inputs // columns))
        ]
        if or_even and not fitting and inputs % counts[1] == 0:
            fitting = [(1, inputs // counts[1])]
        if fitting and counts[1] == 1:
            return cls(shape, (fitting[0][0], inputs), max(GROUP_SIZES))
        if len(set(fitting)) != 1 or (group := group_within(fitting[0][1])) is None:
            raise layer.fault(
                part, f"has the shape {found}, which its config's groups do not give for {shape}"
            )
        return cls(shape, fitting[0], group)

    def format(
        self,
        kind: Literal["int", "e4m3"],
        bits: int,
        scale_dtype: torch.dtype,
        has_zero_points: bool = False,
    ) -> QuantFormat:
        """The format that holds such codes and scales."""
        # On a GPU, these have a loop of their own, which takes its scales in float32. Most
        # published ones are in 16 bits, and widening them costs an eighth of a bit a weight.
        is_like_int8 = (bits, self.group, has_zero_points) == (INT8.bits, INT8.group, False)
        dtype = scale_dtype if scale_dtype in FLOATS and not is_like_int8 else torch.float32
        return QuantFormat(kind, bits, self.group, dtype, "zero_point" if has_zero_points else None)

    def spread(self, values: Tensor, outputs: slice) -> Tensor:
        """From a value for each tile, to one for each of these outputs and each of their groups."""
        rows, device = self.tile[0], values.device
        values = values.reshape(-(-self.shape[0] // rows), -1)
        if rows == 1:
            return self.spread_rows(values[outputs])
        own = torch.arange(outputs.start, outputs.stop, device=device) // rows
        return self.spread_rows(values[own])

    def spread_rows(self, values: Tensor) -> Tensor:
        """The same, for values that have a row for each output already."""
        if self.tile[1] == self.group:
            return values.contiguous()
        starts = torch.arange(0, self.shape[1], self.group, device=values.device)
        return values[:, starts // self.tile[1]]

    def act_order(self, layer: Layer, part: str) -> Tensor | None:
        """The inputs sorted by their groups, which `part` has. None if they are in order."""
        if part not in layer:
            return None
        groups = layer.take(part, (torch.int32, torch.int64), self.shape[1])
        in_order = (torch.arange(self.shape[1], device=groups.device) // self.tile[1]).to(groups)
        # compressed-tensors saves -1 throughout for a layer that it did not reorder.
        if groups.equal(in_order) or groups.eq(-1).all():
            return None
        ordered, order = groups.sort(stable=True)
        if not ordered.equal(in_order):
            raise layer.fault(part, f"does not put {self.tile[1]} inputs in each group")
        return order.int()
