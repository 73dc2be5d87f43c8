"""Device addresses that never change, with memory behind as many of the first as are needed."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from ...memory import when_dropped
from .virtual_memory import VirtualMemory

# The driver unmaps only whole mappings, so this bounds what shrinking has to leave behind.
_LARGEST_MAPPING = 32 * 2**20


class _PartlyMapped(Tensor):
    """Debuggers and tracebacks print tensors, and reading an unmapped address kills the context."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<partly mapped {self.dtype} tensor of shape {tuple(self.shape)} on {self.device}>"


class AddressRange:
    """It is freed with the last reference to it or to one of its tensors."""

    def __init__(self, memory: VirtualMemory, size: int) -> None:
        self.memory = memory
        size = self._rounded(size)
        # The start of each mapping, and then the end of the last.
        self._bounds = [memory.reserve(size)]
        when_dropped(self, _free, memory, self._bounds, size)

    @property
    def mapped_bytes(self) -> int:
        return self._bounds[-1] - self._bounds[0]

    def missing_bytes(self, size: int) -> int:
        """How much memory `grow(size)` would take."""
        return max(self._rounded(size) - self.mapped_bytes, 0)

    def grow(self, size: int) -> None:
        """Map at least the first `size` bytes. If it raises, some of them may have been mapped."""
        while missing := self.missing_bytes(size):
            piece = min(missing, self._rounded(_LARGEST_MAPPING))
            self.memory.map(self._bounds[-1], piece)
            self._bounds.append(self._bounds[-1] + piece)

    def shrink(self, size: int) -> None:
        """Unmap what the first `size` bytes do not need. The device must be done with it."""
        _unmap(self.memory, self._bounds, size)

    def as_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Only what is mapped may be touched, and that must include the first byte."""
        data = self.memory.as_tensor(self._bounds[0], math.prod(shape) * dtype.itemsize, self)
        return data.view(dtype).view(shape).as_subclass(_PartlyMapped)

    def _rounded(self, size: int) -> int:
        return size + -size % self.memory.granularity


def _unmap(memory: VirtualMemory, bounds: list[int], kept: int) -> None:
    while len(bounds) > 1 and bounds[-2] - bounds[0] >= kept:
        memory.unmap(bounds[-2], bounds[-1] - bounds[-2])
        bounds.pop()


def _free(memory: VirtualMemory, bounds: list[int], size: int) -> None:
    # After a kernel's fault every call fails, and nothing can be freed.
    with contextlib.suppress(RuntimeError):
        memory.wait()
        _unmap(memory, bounds, 0)
        memory.unreserve(bounds[0], size)
