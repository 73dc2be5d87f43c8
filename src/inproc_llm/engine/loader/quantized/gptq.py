"""GPTQ: 4 or 8 bits, transposed, with a zero point for each group and perhaps act-order."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...models.stored import StoredMatrix
from ...ops.formats import Scales
from ...ops.quantization import QuantizedRows
from .groups import ScaleGrid, group_within
from .scheme import FLOATS, Layer, Scheme
from .words import WORD_BITS, WORDS, as_codes, covering_words, fields

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_WHOLE_ROW = -1


class Gptq(Scheme):
    name = "GPTQ"
    marker = re.compile(r"(.*\.)qweight")

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        super().__init__(fields, model_name)
        layout = str(fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
        layout = "marlin" if fields.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise self._unsupported(f"in the format {layout!r}")
        if (packing := fields.get("pack_dtype") or "int32") != "int32":
            raise self._unsupported(f"packed in {packing}")
        self._stores_zero_less_one = layout == "gptq"
        # `dynamic` has other settings for some modules.
        settings = [fields, *filter(None, (fields.get("dynamic") or {}).values())]
        widths = {one.get("bits", fields.get("bits", 4)) for one in settings}
        sizes = {one.get("group_size", fields.get("group_size", 128)) for one in settings}
        if odd := widths - _ONE_IN_EACH_FIELD.keys():
            raise self._unsupported(f"in {odd.pop()} bits")
        if odd := {size for size in sizes - {_WHOLE_ROW} if not group_within(size)}:
            raise self._unsupported(f"in groups of {odd.pop()}")
        self.bits, self._tiles = min(widths), [(1, size) for size in sizes - {_WHOLE_ROW}]
        is_shuffled = fields.get("desc_act") and not fields.get("static_groups")
        self.has_act_order = bool(is_shuffled and self._tiles)

    def read(self, layer: Layer) -> StoredMatrix:
        scales = layer.take("scales", FLOATS, None, None)
        groups, outputs = scales.shape
        zeros = layer.take("qzeros", WORDS, groups, None)
        bits = zeros.shape[1] * WORD_BITS // outputs
        if bits not in _ONE_IN_EACH_FIELD or bits * outputs != zeros.shape[1] * WORD_BITS:
            raise layer.fault("qzeros", f"does not have 4 or 8 bits for each of {outputs} outputs")
        inputs = len(layer.take("qweight", WORDS, None, outputs)) * WORD_BITS // bits
        # Older versions of AutoRound wrote no `dynamic`. A `g_idx` is checked against the groups.
        found, shape = (outputs, groups), (outputs, inputs)
        grid = ScaleGrid.find(layer, "scales", found, shape, self._tiles, or_even="g_idx" in layer)
        order = grid.act_order(layer, "g_idx")
        is_symmetric = self._zero_points(zeros, bits).eq(2 ** (bits - 1)).all()
        format = grid.format("int", bits, scales.dtype, has_zero_points=not is_symmetric)

        def read(part: slice) -> QuantizedRows:
            codes = as_codes(layer["qweight"][:, part].T, bits, inputs, order)
            own = Scales(grid.spread(layer["scales"].T, part).to(format.scale_dtype))
            if format.offset:
                words, within = covering_words(part, bits)
                points = self._zero_points(layer["qzeros"][:, words], bits)[:, within]
                own = own._replace(offsets=grid.spread_rows(points.T))
            return QuantizedRows(format, inputs, codes, own)

        return StoredMatrix(format, grid.shape, read, order)

    def _zero_points(self, words: Tensor, bits: int) -> Tensor:
        if self._stores_zero_less_one:
            # Added to whole words: writing a zero point of 0 borrowed from the next field.
            words = (words.long() + _ONE_IN_EACH_FIELD[bits]).to(torch.int32)
        return fields(words, bits)
