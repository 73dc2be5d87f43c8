"""Integer codes in int32 words, as GPTQ, AWQ and compressed-tensors pack them: the lowest first."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.quantization import unpack_fields

WORD_BITS = 32
WORDS = (torch.int32,)


def as_codes(words: Tensor, bits: int, inputs: int) -> Tensor:
    """A row of words for each output, as the rows of bytes that `QuantizedRows` takes."""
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


def _as_bytes(words: Tensor) -> Tensor:
    # Flattened first, since a dimension of size one may have any stride, which `view` refuses.
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
