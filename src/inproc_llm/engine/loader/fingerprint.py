"""Fast fingerprints of tensors and quantised matrices, which identify the loaded weights."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..models.stored import StoredMatrix
from ..ops.quantization import QuantizedRows
from .merged import corner

_WORD_BYTES = 8
_ROW_WORDS = 1021  # A prime, so that these rows never line up with a matrix's own.
_ROWS_IN_CACHE = 64
_FEW_THREADS = 4
_MULTIPLIER = 0x9E3779B97F4A7C15


class Digesting(Mapping[str, Tensor]):
    """Wraps a checkpoint's tensors and matrices, and takes the digest of each one as it is read."""

    def __init__(self, tensors: Mapping[str, Tensor], matrices: Mapping[str, StoredMatrix]) -> None:
        self._tensors = tensors
        self._digests: dict[str, bytes] = {}
        self.corners: dict[str, Tensor | None] = {}
        self._hashed = {name: _HashedRows(matrix) for name, matrix in matrices.items()}
        self.matrices = {
            name: replace(matrix, read=self._hashed[name].read) for name, matrix in matrices.items()
        }

    def digests(self) -> dict[str, bytes]:
        """Of all that has been read."""
        read = {name: rows.digest() for name, rows in self._hashed.items() if rows.hashes}
        return self._digests | read

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        self._digests[name] = tensor_digest(tensor)
        self.corners[name] = corner(name, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class _HashedRows:
    """Hashes each output on its own, so that the digest is the same however the matrix is read."""

    def __init__(self, matrix: StoredMatrix) -> None:
        self._matrix = matrix
        self.hashes: list[tuple[slice, NDArray[np.uint64]]] = []

    def read(self, outputs: slice) -> QuantizedRows:
        rows = self._matrix.read(outputs)
        parts = [part for part in (rows.codes, *rows.scales) if part is not None]
        hashes = np.stack([_row_hashes(part) for part in parts], axis=1)
        self.hashes.append((outputs, _row_hashes(torch.from_numpy(hashes))))
        return rows

    def digest(self) -> bytes:
        matrix, format = self._matrix, self._matrix.format
        hashes = np.zeros(matrix.shape[0], np.uint64)
        for outputs, own in self.hashes:
            hashes[outputs] = own
        kind = (format.kind, format.bits, format.group, format.offset, format.table)
        facts = repr((*kind, format.scale_dtype, format.block_dtype, *map(int, matrix.shape)))
        order = b"" if matrix.order is None else tensor_digest(matrix.order)
        return hashlib.blake2b(facts.encode() + order + hashes.tobytes(), digest_size=16).digest()


def _row_hashes(rows: Tensor) -> NDArray[np.uint64]:
    """The sum of each row's words, each times an odd number that depends on its place."""
    raw = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1).cpu().numpy()
    if padding := -raw.shape[1] % _WORD_BYTES:
        raw = np.pad(raw, ((0, 0), (0, padding)))
    words = raw.view(np.uint64)
    factors = np.full(words.shape[1], _MULTIPLIER, np.uint64).cumprod()
    hashes: NDArray[np.uint64] = words @ factors
    return hashes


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
