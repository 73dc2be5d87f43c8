"""bitsandbytes' 4 bits, NF4 and FP4: a table of 16 values, and scales for flat blocks."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models.stored import StoredMatrix
from ...ops.formats import QuantFormat, Scales
from ...ops.quantization import QuantizedRows
from .groups import group_within
from .scheme import FLOATS, Layer, Scheme

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_BYTES = (torch.uint8,)


class _State(NamedTuple):
    outputs: int
    inputs: int
    block: int
    nested_block: int
    """With double quantisation: the scales that share a scale of their own. Otherwise 0."""
    nested_offset: float


class Bitsandbytes(Scheme):
    name = "bitsandbytes"
    marker = re.compile(r"(.*)\.quant_state\.bitsandbytes__\w+")

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        super().__init__(fields, model_name)
        if fields.get("load_in_8bit") or fields.get("_load_in_8bit"):
            raise self._unsupported("in 8 bits (LLM.int8)")

    def read(self, layer: Layer) -> StoredMatrix:
        state = _read_state(layer)
        inputs, count = state.inputs, state.outputs * state.inputs
        # A block may run on into the next output, and is then shared by several of our groups.
        if (group := group_within(math.gcd(inputs, state.block))) is None:
            raise self._unsupported(f"in blocks of {state.block} along rows of {inputs}")
        # For FSDP's sake the bytes may be saved as another dtype.
        if layer.take("", (*_BYTES, *FLOATS)).nbytes != count // 2:
            raise layer.fault("", f"does not hold {state.outputs} x {inputs} codes")
        blocks = -(-count // state.block)
        layer.take(".absmax", _BYTES if state.nested_block else FLOATS, blocks)
        if state.nested_block:
            layer.take(".nested_quant_map", FLOATS, 256)
            layer.take(".nested_absmax", FLOATS, -(-blocks // state.nested_block))
        table = tuple(layer.take(".quant_map", FLOATS, 16).tolist())
        format = QuantFormat("table", 4, group, table=table)

        def read(part: slice) -> QuantizedRows:
            pairs = layer[""].flatten().view(torch.uint8).view(state.outputs, -1)[part]
            starts = torch.arange(
                part.start * inputs, part.stop * inputs, group, device=pairs.device
            )
            scales = _scales(layer, state, starts // state.block).view(len(pairs), -1)
            # Here the even input is in the high half.
            return QuantizedRows(format, inputs, pairs >> 4 | pairs << 4, Scales(scales))

        return StoredMatrix(format, (state.outputs, inputs), read)


def _read_state(layer: Layer) -> _State:
    part = next(filter(layer.__contains__, _STATES), _STATES[0])
    text = layer.take(part, _BYTES, None).cpu().numpy().tobytes()
    try:
        state = json.loads(text)
        outputs, inputs = map(int, state["shape"])
        nested = int(state.get("nested_blocksize", 0)), float(state.get("nested_offset", 0))
        return _State(outputs, inputs, int(state["blocksize"]), *nested)
    except (ValueError, KeyError, TypeError) as error:
        raise layer.fault(part, f"does not describe a matrix ({error!r})") from error


def _scales(layer: Layer, state: _State, blocks: Tensor) -> Tensor:
    scales = layer[".absmax"].index_select(0, blocks)
    if not state.nested_block:
        return scales.float()
    values = layer[".nested_quant_map"].float().index_select(0, scales.int())
    factors = layer[".nested_absmax"].float().index_select(0, blocks // state.nested_block)
    return values * factors + state.nested_offset
