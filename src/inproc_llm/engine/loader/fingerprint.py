"""A fast fingerprint of a weight tensor, which identifies the loaded weights."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_WORD_BYTES = 8
_ROW_WORDS = 1021  # A prime, so that these rows never line up with a matrix's own.


def tensor_digest(tensor: Tensor) -> bytes:
    """The same for the same dtype, shape and values, on any device. It is not cryptographic.

    Hashing every byte would add seconds to a load. So the bytes are laid out as a table of
    integers, whose row and column sums show that a value has changed or moved, and where.
    """
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    if raw.data_ptr() % _WORD_BYTES or raw.storage_offset() % _WORD_BYTES:
        raw = raw.clone()
    digest = hashlib.blake2b(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), digest_size=16)
    whole = len(raw) - len(raw) % (_ROW_WORDS * _WORD_BYTES)
    parts = [raw[whole:]]
    if whole:
        table = raw[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        parts += [table.sum(0), table.sum(1)]
    for part in parts:
        digest.update(part.cpu().numpy().tobytes())
    return digest.digest()
