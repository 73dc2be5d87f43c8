"""Host memory for the C kernels: weights, and the activations of recordings."""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...memory import map_zeros

_LINE = 64
_ARENA_BYTES = 256 << 20
NUMPY_TYPES: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.int32: np.int32}


class WeightArena:
    """Zeroed tensors, end to end in large blocks, so that huge pages back nearly all of them."""

    def __init__(self) -> None:
        self._rest = memoryview(b"")
        self._reserved: mmap.mmap | None = None

    def reserve(self, size: int) -> memoryview:
        """The next `size` bytes that tensors will take, so that their pages can come early."""
        # The margin is for padding, which would otherwise push the last tensor out of the block.
        self._reserved = map_zeros(size + size // 64, huge_from=0)
        self._rest = memoryview(self._reserved)
        return self._rest[:size]

    def trim(self) -> None:
        """Give back the pages that were reserved, and that no tensor has taken."""
        block, self._reserved = self._reserved, None
        if block is not None and sys.platform == "linux":
            start = len(block) - len(self._rest)
            start += -start % mmap.PAGESIZE
            if start < len(block):
                block.madvise(mmap.MADV_DONTNEED, start)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self.trim()
            self._rest = memoryview(map_zeros(max(size, _ARENA_BYTES), huge_from=0))
        taken, self._rest = self._rest[:size], self._rest[-(-size // _LINE) * _LINE :]
        return torch.frombuffer(taken, dtype=dtype).view(shape)


class ActivationPool:
    """Memory that outlives its tensors, since a recording goes on using their addresses.

    A block is reused once its tensor is dropped, so all layers share a few blocks.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._addresses: set[int] = set()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        block = free.pop() if free else np.frombuffer(map_zeros(size), np.uint8, size)
        self._addresses.add(block.ctypes.data)
        view = block.view(NUMPY_TYPES[dtype]).reshape(shape)
        # The tensor's storage holds `view`, so this waits for every slice of the tensor too.
        weakref.finalize(view, free.append, block).atexit = False
        return torch.from_numpy(view)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses
