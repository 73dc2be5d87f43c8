"""compressed-tensors, which llm-compressor writes: integers, FP8 and FP4, as weights only."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...models.stored import StoredMatrix
from ...ops.formats import BLOCK_SIZE, E2M1, MXFP4, QuantFormat, Scales
from ...ops.quantization import QuantizedRows
from .fp8 import read_fp8
from .groups import ScaleGrid, Tile, group_within
from .scheme import FLOATS, Layer, Scheme
from .words import WORD_BITS, WORDS, as_codes, covering_words, fields

NVFP4 = QuantFormat("table", 4, 16, torch.float8_e4m3fn, block_dtype=torch.float32, table=E2M1)

_LAYOUTS = {
    *("dense", "mixed-precision", "int-quantized", "float-quantized", "naive-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class CompressedTensors(Scheme):
    name = "compressed-tensors"
    marker = re.compile(r"(.*\.weight|.*\.experts\.\w+_proj)_scale")

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        super().__init__(fields, model_name)
        # Weights that are sparse, but stored with their zeros, need nothing further.
        if ((fields.get("sparsity_config") or {}).get("format") or "dense") != "dense":
            raise self._unsupported("and a sparsity_config")
        groups = list((fields.get("config_groups") or {}).values())
        if odd := {one.get("format") or "dense" for one in (fields, *groups)} - _LAYOUTS:
            raise self._unsupported(f"in the format {odd.pop()!r}")
        settings = [group["weights"] for group in groups if group.get("weights")]
        widths = {one.get("num_bits", 8) for one in settings}
        if odd := widths - {4, 8}:
            raise self._unsupported(f"in {odd.pop()} bits")
        self.bits = min(widths, default=8)
        self._tiles = [tile for tile in map(_stated_tile, settings) if tile]
        if wrong := [tile for tile in self._tiles if tile[0] <= 0 or not group_within(tile[1])]:
            raise self._unsupported(f"in groups of {wrong[0][0]} x {wrong[0][1]}")
        self._needs_zero_points = not any(one.get("symmetric", True) for one in settings)
        self.has_act_order = any(
            one.get("actorder") in ("group", "dynamic", True) for one in settings
        )

    def read(self, layer: Layer) -> StoredMatrix:
        if "_packed" in layer:
            is_fp4 = layer["_packed"].dtype == torch.uint8
            return _read_fp4(layer) if is_fp4 else self._read_integers(layer, *_packed_sizes(layer))
        if "" in layer and layer[""].dtype in FLOATS:
            raise self._unsupported("but saved with `save_compressed=False`")
        codes = layer.take("", (torch.int8, torch.float8_e4m3fn), None, None)
        if codes.dtype == torch.int8:
            return self._read_integers(layer, (len(codes), codes.shape[1]), 8)
        # Older versions saved zero points for FP8 too, all of them zero.
        if "_zero_point" in layer and not layer["_zero_point"].float().any():
            layer.used.add(f"{layer.prefix}_zero_point")
        return read_fp8(layer, "_scale", self._tiles)

    def _read_integers(self, layer: Layer, shape: tuple[int, int], bits: int) -> StoredMatrix:
        scales, inputs = layer.take("_scale", FLOATS), shape[1]
        grid = ScaleGrid.find(layer, "_scale", tuple(scales.shape), shape, self._tiles)
        order = grid.act_order(layer, "_g_idx")
        is_asymmetric = self._has_zero_points(layer, grid, bits)
        format = grid.format("int", bits, scales.dtype, is_asymmetric)

        def read(part: slice) -> QuantizedRows:
            if "_packed" in layer:
                codes = as_codes(layer["_packed"][part], bits, inputs, order)
            else:
                codes = layer[""][part] if order is None else layer[""][part].index_select(1, order)
            points = _zero_points(layer["_zero_point"], grid, bits, part) if is_asymmetric else None
            own = Scales(grid.spread(layer["_scale"], part).to(format.scale_dtype), points)
            return QuantizedRows(format, inputs, codes, own)

        return StoredMatrix(format, shape, read, order)

    def _has_zero_points(self, layer: Layer, grid: ScaleGrid, bits: int) -> bool:
        if "_zero_point" not in layer and not self._needs_zero_points:
            return False
        scales, outputs = layer["_scale"], grid.shape[0]
        if layer.take("_zero_point", (torch.int8, *WORDS)).dtype == torch.int8:
            # Older versions saved them for symmetric weights too.
            return bool(layer.take("_zero_point", (torch.int8,), *scales.shape).any())
        layer.take("_zero_point", WORDS, -(-outputs * bits // WORD_BITS), scales.numel() // outputs)
        return True


def _stated_tile(settings: Mapping[str, Any]) -> Tile | None:
    if block := settings.get("block_structure"):
        if isinstance(block, str) and (older := re.fullmatch(r"(\d+)x(\d+)", block)):
            return int(older[1]), int(older[2])
        return block[0], block[-1]
    size = settings.get("group_size")
    return None if size in (None, -1) else (1, size)


def _packed_sizes(layer: Layer) -> tuple[tuple[int, int], int]:
    """The shape of a matrix of packed integers, and their bits."""
    outputs, inputs = layer.take("_shape", (torch.int64, torch.int32), 2).tolist()
    width = layer.take("_packed", WORDS, outputs, None).shape[1]
    for bits in (4, 8):
        if width == -(-inputs * bits // WORD_BITS):
            return (outputs, inputs), bits
    raise layer.fault("_packed", f"does not have 4 or 8 bits for each of {inputs} inputs")


def _zero_points(points: Tensor, grid: ScaleGrid, bits: int, outputs: slice) -> Tensor:
    if points.dtype == torch.int8:
        return grid.spread(points, outputs).int().add(2 ** (bits - 1)).to(torch.uint8)
    words, within = covering_words(outputs, bits)
    return grid.spread_rows(fields(points[words].T, bits).T[within])


def _read_fp4(layer: Layer) -> StoredMatrix:
    outputs, width = layer.take("_packed", (torch.uint8,), None, None).shape
    format, inputs = MXFP4 if layer["_scale"].dtype == torch.uint8 else NVFP4, 2 * width
    layer.take("_scale", (format.scale_dtype,), outputs, -(-inputs // format.group))
    factor = None
    if format == NVFP4:
        divisor = layer.take("_global_scale", FLOATS)
        if divisor.numel() != 1:
            raise layer.fault("_global_scale", "is not one number")
        factor = divisor.float().reciprocal().view(1, 1)

    def read(part: slice) -> QuantizedRows:
        codes, blocks = layer["_packed"][part], -(-inputs // BLOCK_SIZE)
        factors = None if factor is None else factor.repeat(len(codes), blocks)
        return QuantizedRows(format, inputs, codes, Scales(layer["_scale"][part], blocks=factors))

    return StoredMatrix(format, (outputs, inputs), read)
