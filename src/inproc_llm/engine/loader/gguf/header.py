"""Reads the start of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package makes an array of each string, which takes seconds for one vocabulary.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ....errors import ModelLoadError, UnsupportedModelError
from ..checkpoint import unreadable
from .blocks import BLOCK_TYPES, FLOAT_TYPES, TYPE_NAMES, Array

_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_MOST_HEADER_BYTES = 1 << 28
"""Real headers are under a tenth of this. A damaged length must not make us read the whole file."""
_REQUIRED: Any = object()


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    type: str
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    start: int
    """Its first byte in the file."""

    @property
    def row_bytes(self) -> int:
        if self.type in FLOAT_TYPES:
            return self.shape[-1] * FLOAT_TYPES[self.type].itemsize
        blocks = BLOCK_TYPES[self.type]
        return self.shape[-1] // blocks.weights * blocks.nbytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def expert(self, index: int) -> TensorInfo:
        """One matrix of a stack."""
        start = self.start + index * self.shape[1] * self.row_bytes
        return replace(self, shape=self.shape[1:], start=start)

    def read(self, first: int, end: int) -> Array:
        """Some rows' bytes. They are copied, since pages that stay mapped count as our memory."""
        size, start = (end - first) * self.row_bytes, self.start + first * self.row_bytes
        try:
            data = np.fromfile(self.path, np.uint8, size, offset=start)
        except OSError as error:
            raise ModelLoadError(f"Cannot read {self.path}: {error}") from error
        if len(data) < size:
            raise unreadable(self.path, "it became shorter while it was read")
        return data


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A value of this type. Without a `default`, the file must have it."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise ModelLoadError(f"{self.path} lacks the key {key}. Convert the model again.")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise UnsupportedModelError(
                f"In {self.path}, {key} must be of type {kind.__name__}, not {value!r:.60}."
            )
        return value

    def get_list(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise ModelLoadError(f"In {self.path}, {key} must be a list of {kind.__name__}.")
        return values


def read_header(file: IO[bytes], size: int, path: Path) -> Header:
    """`file` is at the start of the `size` bytes that are, or will be, at `path`."""
    try:
        return _Parser(file, size, path).header()
    except (ValueError, struct.error, RecursionError) as error:
        raise unreadable(path, error) from error


def check_tensors(header: Header, size: int) -> None:
    """Refuse tensors of types that we cannot run, and those that the file does not hold whole."""
    supported = [*FLOAT_TYPES, *BLOCK_TYPES]
    if unknown := {n: one.type for n, one in header.tensors.items() if one.type not in supported}:
        raise UnsupportedModelError(
            f"{header.path} has tensors of type {', '.join(sorted({*unknown.values()}))}, such as "
            f"{next(iter(unknown))}. Supported: {', '.join(supported)}. Take another file of the "
            "model, such as Q4_K_M."
        )
    end = 0
    for name, info in sorted(header.tensors.items(), key=lambda item: item[1].start):
        if info.type in BLOCK_TYPES and info.shape[-1] % BLOCK_TYPES[info.type].weights:
            raise unreadable(header.path, f"the rows of {name} are not whole blocks")
        if info.start < end:
            raise unreadable(header.path, f"{name} overlaps another tensor")
        end = info.start + info.rows * info.row_bytes
    if end > size:
        raise unreadable(header.path, f"it has {size:,} bytes of {end:,}")


class _Parser:
    def __init__(self, file: IO[bytes], size: int, path: Path) -> None:
        self._file, self._path = file, path
        self._most = min(size, _MOST_HEADER_BYTES)

    def header(self) -> Header:
        if self._file.read(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        version = self._number("I")
        if version not in _VERSIONS:
            found = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise UnsupportedModelError(
                f"{self._path} is {found}. Only little-endian GGUF of version 2 or 3 is read."
            )
        num_tensors, num_keys = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        tensors = {self._string(): self._tensor() for _ in range(num_tensors)}
        if (len(metadata), len(tensors)) != (num_keys, num_tensors):
            raise ValueError("it has a name twice")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.60}")
        data = self._file.tell() + -self._file.tell() % alignment
        if any(info.start % alignment for info in tensors.values()):
            raise ValueError("a tensor is not aligned")
        placed = {name: replace(info, start=data + info.start) for name, info in tensors.items()}
        return Header(self._path, metadata, placed)

    def _tensor(self) -> TensorInfo:
        if not 0 < (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        kind = self._number("I")
        return TensorInfo(self._path, TYPE_NAMES.get(kind, str(kind)), shape, self._number("Q"))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _FLOAT32:  # The shortest decimal that gives it: 0.6, and not 0.60000002.
            return float(str(np.float32(self._number("f"))))
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind != _ARRAY:
            raise ValueError(f"it has a value of the unknown type {kind}")
        kind, count = self._number("I"), self._count()
        if kind == _STRING:
            return self._strings(count)
        if kind in _NUMBERS:
            layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
            return list(layout.unpack(self._bytes(layout.size)))
        return [self._value(kind) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls nothing of our own.
        read, unpack, most = self._file.read, struct.Struct("<Q").unpack, self._most
        strings = []
        for _ in range(count):
            (size,) = unpack(read(8))
            if size > most:
                raise ValueError("a text in its header is longer than the file")
            strings.append(read(size).decode())
        return strings

    def _string(self) -> str:
        return self._bytes(self._count()).decode()

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > self._most:
            raise ValueError("its header describes more than the file holds")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise ValueError("it ends within its header")
        return data
