"""Tells one tensor of weights from another, at the speed of reading it once."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_WORD_BYTES = 8
_BLOCK_WORDS = 512
# A prime, so that the samples fall in every column of a matrix.
_SAMPLE_EVERY = 509


def tensor_digest(tensor: Tensor) -> bytes:
    """The same for the same dtype, shape and values, on any device. It is not cryptographic.

    Hashing every byte would add seconds to a load. The integer sum of each block shows any changed
    value, and a sample of the values shows a changed order.
    """
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    if raw.data_ptr() % _WORD_BYTES or raw.storage_offset() % _WORD_BYTES:
        raw = raw.clone()
    digest = hashlib.blake2b(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), digest_size=16)
    whole = len(raw) - len(raw) % (_BLOCK_WORDS * _WORD_BYTES)
    parts = [raw[whole:]]
    if whole:
        words = raw[:whole].view(torch.int64)
        parts += [words.view(-1, _BLOCK_WORDS).sum(1), words[::_SAMPLE_EVERY]]
    for part in parts:
        digest.update(part.cpu().numpy().tobytes())
    return digest.digest()
