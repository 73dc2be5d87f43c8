"""A fast fingerprint of a weight tensor, which identifies the loaded weights."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORD_BYTES = 8
_ROW_WORDS = 1021  # A prime, so that these rows never line up with a matrix's own.
_ROWS_IN_CACHE = 64
_FEW_THREADS = 4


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
    digest.update(raw[whole:].cpu().numpy().tobytes())
    if whole:
        for sums in _sums(raw[:whole].view(torch.int64).view(-1, _ROW_WORDS)):
            digest.update(sums.tobytes())
    return digest.digest()


def _sums(table: Tensor) -> list[NDArray[np.int64]]:
    """The sums of the columns, and then of the rows."""
    if not table.is_cpu or torch.get_num_threads() > _FEW_THREADS:
        return [table.sum(axis).cpu().numpy() for axis in (0, 1)]
    # torch would read the table twice, and then spin on the cores that pack the weights.
    values = table.numpy()
    columns, rows = np.zeros(_ROW_WORDS, np.int64), []
    for first in range(0, len(values), _ROWS_IN_CACHE):
        block = values[first : first + _ROWS_IN_CACHE]
        columns += block.sum(0)
        rows.append(block.sum(1))
    return [columns, *rows]
