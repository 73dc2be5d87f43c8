"""AWQ's GEMM layout: 4 bits, transposed, and packed along the outputs in an order of its own."""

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
from .words import WORDS, covering_words, fields

_BITS = 4
_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
_IN_WORD = len(_FIELD_OF_OUTPUT)
_LOW_HALVES = 0x0F0F0F0F
_WHOLE_ROW = -1


class Awq(Scheme):
    name = "AWQ"
    marker = re.compile(r"(.*\.)qweight")

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        super().__init__(fields, model_name)
        if (bits := fields.get("bits", fields.get("w_bit", _BITS))) != _BITS:
            raise self._unsupported(f"in {bits} bits")
        layouts = {str(fields.get(key) or "gemm").lower() for key in ("version", "format")}
        if fields.get("backend") == "llm-awq":
            layouts.add("llm-awq")
        if odd := layouts - {"gemm"}:
            raise self._unsupported(f"in the layout {odd.pop()!r}")
        size = fields.get("group_size", fields.get("q_group_size", 128))
        if size != _WHOLE_ROW and not group_within(size):
            raise self._unsupported(f"in groups of {size}")
        self._tiles = [] if size == _WHOLE_ROW else [(1, size)]

    def read(self, layer: Layer) -> StoredMatrix:
        inputs, width = layer.take("qweight", WORDS, None, None).shape
        if inputs % 2:
            raise layer.fault("qweight", "has an odd number of inputs")
        shape = (width * _IN_WORD, inputs)
        scales = layer.take("scales", FLOATS, None, shape[0])
        layer.take("qzeros", WORDS, len(scales), width)
        # AutoRound does not state the layers with groups of their own. AWQ has no shorter group.
        found = (shape[0], len(scales))
        grid = ScaleGrid.find(layer, "scales", found, shape, self._tiles, or_even=True)
        format = grid.format("int", _BITS, scales.dtype, has_zero_points=True)

        def read(part: slice) -> QuantizedRows:
            words, within = covering_words(part, _BITS)
            zeros = fields(layer["qzeros"][:, words], _BITS).unflatten(1, (-1, _IN_WORD))
            zeros = zeros[:, :, _FIELD_OF_OUTPUT].flatten(1)[:, within]
            own = Scales(grid.spread(layer["scales"].T, part), grid.spread_rows(zeros.T))
            return QuantizedRows(format, inputs, _codes(layer["qweight"][:, words])[within], own)

        return StoredMatrix(format, shape, read)


def _codes(words: Tensor) -> Tensor:
    """From `[inputs, outputs / 8]` words to `[outputs, inputs / 2]` bytes, with no unpacking."""
    even, odd = words[0::2], words[1::2]
    codes = words.new_empty(words.shape[1], _IN_WORD, len(even), dtype=torch.uint8)
    for half in range(2):
        # Each byte gets a pair of inputs of one output: field `half`, `half + 2` and so on.
        shift = half * _BITS
        pairs = even >> shift & _LOW_HALVES | (odd >> shift & _LOW_HALVES) << _BITS
        pairs = pairs.T.contiguous()
        for byte, field in enumerate(range(half, _IN_WORD, 2)):
            codes[:, _FIELD_OF_OUTPUT.index(field)] = pairs >> 8 * byte & 255
    return codes.flatten(0, 1)
