"""FP8: a byte for each weight, with a scale for each block, each output or the whole tensor."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...models.stored import StoredMatrix
from ...ops.formats import Scales
from ...ops.quantization import QuantizedRows
from .groups import ScaleGrid, Tile, group_within
from .scheme import FLOATS, Layer, Scheme


class Fp8(Scheme):
    name = "FP8"
    marker = re.compile(r"(.*\.weight|.*\.experts\.\w+_proj)_scale(_inv)?")
    bits = 8

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        super().__init__(fields, model_name)
        if (kind := fields.get("fmt") or "e4m3") != "e4m3":
            raise self._unsupported(f"in the format {kind!r}")
        block = fields.get("weight_block_size")
        if block and not (len(block) == 2 and block[0] > 0 and group_within(block[1])):
            raise self._unsupported(f"in blocks of {block}")
        self._tiles = [(block[0], block[1])] if block else []

    def read(self, layer: Layer) -> StoredMatrix:
        # Despite its name, the "inverse" multiplies too.
        return read_fp8(layer, "_scale_inv" if "_scale_inv" in layer else "_scale", self._tiles)


def read_fp8(layer: Layer, scale_part: str, tiles: Collection[Tile]) -> StoredMatrix:
    outputs, inputs = layer.take("", (torch.float8_e4m3fn,), None, None).shape
    scales = layer.take(scale_part, (*FLOATS, torch.float8_e8m0fnu))
    grid = ScaleGrid.find(layer, scale_part, tuple(scales.shape), (outputs, inputs), tiles)
    format = grid.format("e4m3", 8, scales.dtype)

    def read(part: slice) -> QuantizedRows:
        own = grid.spread(layer[scale_part].to(format.scale_dtype), part)
        return QuantizedRows(format, inputs, layer[""][part].view(torch.uint8), Scales(own))

    return StoredMatrix(format, grid.shape, read)
