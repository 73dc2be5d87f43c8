"""Integer codes in int32 words, as GPTQ, AWQ and compressed-tensors pack them: the lowest first."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.quantization import unpack_fields

WORD_BITS = 32
WORDS = (torch.int32,)


def as_codes(words: Tensor, bits: int, inputs: int, order: Tensor | None) -> Tensor:
    """From a row of words for each output to `QuantizedRows.codes`, with the inputs in `order`."""
    if order is not None:
        words = _reordered(words.T.contiguous(), bits, order).T
    raw = _as_bytes(words)[:, : -(-inputs * bits // 8)]
    return raw.contiguous() if bits == 4 else (raw ^ 128).view(torch.int8)


def fields(words: Tensor, bits: int) -> Tensor:
    """The fields of each row's words, as `uint8`."""
    return unpack_fields(_as_bytes(words), bits)


def covering_words(outputs: slice, bits: int) -> tuple[slice, slice]:
    """For words that are packed along the outputs: those that hold these, and where in them."""
    in_word = WORD_BITS // bits
    first, skipped = divmod(outputs.start, in_word)
    words = slice(first, -(-outputs.stop // in_word))
    return words, slice(skipped, skipped + outputs.stop - outputs.start)


def _reordered(words: Tensor, bits: int, order: Tensor) -> Tensor:
    """Here each output is a column, so that whole rows move, and nothing is unpacked."""
    in_word = WORD_BITS // bits
    moved = torch.zeros_like(words)
    for field in range(in_word):
        sources = order[field::in_word]
        picked = words.index_select(0, sources // in_word)
        picked >>= (sources % in_word * bits)[:, None]
        picked &= 2**bits - 1
        picked <<= field * bits
        moved[: len(picked)] |= picked
    return moved


def _as_bytes(words: Tensor) -> Tensor:
    # Flattened first, since a dimension of size one may have any stride, which `view` refuses.
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
