"""GGUF's types of tensors, and how their blocks are repacked, without loss, into our formats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...ops.formats import QuantFormat, Scales
from ...ops.quantization import QuantizedRows

Array = NDArray[Any]
Parts = tuple[list[Array], list[Array | None]]
"""The parts of a row of codes, and the arguments of `Scales`."""

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A dash stands for a number that is no longer in use.
_BY_NUMBER = """
    F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4
    NVFP4 Q1_0
"""
TYPE_NAMES = {number: name for number, name in enumerate(_BY_NUMBER.split()) if name != "-"}


@dataclass(frozen=True)
class BlockType:
    """A quantised type, whose blocks each hold some consecutive inputs of one output."""

    format: QuantFormat
    weights: int
    fields: dict[str, int]
    """The parts of a block, under llama.cpp's names, with their bytes."""
    convert: Callable[..., Parts]
    """Takes each field's bytes."""

    @property
    def nbytes(self) -> int:
        return sum(self.fields.values())

    def repack(self, data: Array, inputs: int) -> QuantizedRows:
        """`data` has the bytes of whole outputs."""
        # As one opaque value, a field is copied out of all blocks in a single quick loop.
        blocks = data.view([(name, f"V{size}") for name, size in self.fields.items()])
        fields = {name: blocks[name].copy().view(np.uint8) for name in self.fields}
        outputs = len(blocks) * self.weights // inputs
        codes, scales = self.convert(**fields)

        def by_output(part: Array | None) -> Any:
            return part if part is None else torch.from_numpy(part.reshape(outputs, -1))

        joined = torch.cat(list(map(by_output, codes)), dim=1)
        return QuantizedRows(self.format, inputs, joined, Scales(*map(by_output, scales)))


def _nibbles(packed: Array, run: int) -> Array:
    """GGUF fills the low halves of `run` bytes, and then their high halves. We pair neighbours."""
    pairs = packed.view(np.uint16)
    swapped = (pairs ^ pairs >> 4) & 0x00F0
    pairs = pairs ^ swapped * 0x11
    halves = [half.astype(np.uint8).view(f"V{run // 2}") for half in (pairs, pairs >> 8)]
    return np.stack(halves, axis=1).view(np.uint8)


def _q8(d: Array, qs: Array) -> Parts:
    return [qs.view(np.int8)], [d.view(np.float16)]


def _q4_or_q5(d: Array, qs: Array, m: Array | None = None, qh: Array | None = None) -> Parts:
    codes = [_nibbles(qs, 16)] + ([] if qh is None else [qh])
    return codes, [scale.view(np.float16) for scale in (d, m) if scale is not None]


def _q4_k_or_q5_k(
    d: Array, dmin: Array, scales: Array, qs: Array, qh: Array | None = None
) -> Parts:
    codes = [_nibbles(qs, 32)]
    if qh is not None:  # Each byte has a bit for each of the eight groups.
        planes = [np.packbits(qh & 1 << group, bitorder="little").view("V4") for group in range(8)]
        codes.append(np.stack(planes, axis=1).view(np.uint8))
    # Six bits each: four scales, four minimums, and the other four of both in the bits left over.
    first, second, rest = scales.view(np.uint32).reshape(-1, 3).T
    groups, minimums = (
        np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=1).view(np.int8)
        for own, low in ((first, rest), (second, rest >> 4))
    )
    negated = (dmin.view(np.uint16) ^ 0x8000).view(np.float16)
    return codes, [groups, minimums, d.view(np.float16), negated]


def _q6_k(ql: Array, qh: Array, scales: Array, d: Array) -> Parts:
    # Each byte has two bits for each of four runs. The product gathers those of four bytes.
    words = qh.view(np.uint32)
    runs = [(words >> shift & 0x03030303) * 0x01041040 >> 24 for shift in (0, 2, 4, 6)]
    high = np.stack([run.astype(np.uint8).view("V8") for run in runs], axis=1).view(np.uint8)
    return [_nibbles(ql, 64), high], [scales.view(np.int8), None, d.view(np.float16)]


def _plain(bits: int, minimum: bool = False) -> QuantFormat:
    return QuantFormat("int", bits, 32, torch.float16, "minimum" if minimum else None)


def _k_quant(bits: int) -> QuantFormat:
    return QuantFormat("int", bits, 32, torch.int8, "minimum", torch.float16)


_K_HEAD = {"d": 2, "dmin": 2, "scales": 12}
BLOCK_TYPES = {
    "Q8_0": BlockType(_plain(8), 32, {"d": 2, "qs": 32}, _q8),
    "Q4_0": BlockType(_plain(4), 32, {"d": 2, "qs": 16}, _q4_or_q5),
    "Q4_1": BlockType(_plain(4, True), 32, {"d": 2, "m": 2, "qs": 16}, _q4_or_q5),
    "Q5_0": BlockType(_plain(5), 32, {"d": 2, "qh": 4, "qs": 16}, _q4_or_q5),
    "Q5_1": BlockType(_plain(5, True), 32, {"d": 2, "m": 2, "qh": 4, "qs": 16}, _q4_or_q5),
    "Q4_K": BlockType(_k_quant(4), 256, {**_K_HEAD, "qs": 128}, _q4_k_or_q5_k),
    "Q5_K": BlockType(_k_quant(5), 256, {**_K_HEAD, "qh": 32, "qs": 128}, _q4_k_or_q5_k),
    "Q6_K": BlockType(
        QuantFormat("int", 6, 16, torch.int8, block_dtype=torch.float16),
        256,
        {"ql": 128, "qh": 64, "scales": 16, "d": 2},
        _q6_k,
    ),
}
