"""The cache's tensors, which take memory only as pages and slots come into use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..limits import PAGED_GROUPS, CacheGroup, CacheLimits
from ..memory import available_bytes, is_out_of_memory, reserve
from ..models.base import CacheSpec

# Growing changes addresses and invalidates CUDA graphs, so the first growth is a large one.
_FIRST_SIZE = {"page": 256, "slot": 4}
# Growth leaves this much memory free for a step's activations.
SPARE_BYTES = 256 * 2**20


def is_accelerator(device: torch.device) -> bool:
    """Only there does the cache grow. Host memory costs nothing until it is touched."""
    return device.type != "cpu"


def target_parts(specs: Sequence[CacheSpec], limits: CacheLimits) -> list[CacheSpec]:
    """The target's tensors, each in its cache group, and then those of its saved states."""
    own = [replace(spec, per="window") if limits.window and spec.window else spec for spec in specs]
    slots = [spec for spec in specs if spec.per == "slot" and limits.saved_states]
    return own + [replace(spec, per="saved") for spec in slots]


class KVCache:
    """A tensor for each part, with entry 0 set aside for padding.

    On the host a tensor is reserved whole. On an accelerator that cannot have a `MappedKVCache`, it
    is doubled and copied, one part at a time. `on_move` is told first that addresses change, and
    `wait` returns once the device is done with an old tensor.
    """

    def __init__(
        self,
        parts: Sequence[CacheSpec],
        most: Mapping[CacheGroup, int],
        on_move: Callable[[], None],
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        self.parts = parts
        self._most = most
        self._on_move = on_move
        self._wait = wait
        self._refused: dict[str, tuple[int, int]] = {}  # A size wanted, and the size that fitted.
        self._known_sizes: dict[str, int] = {}  # Asked for each new page, so kept at hand.
        self.tensors = [self._smallest(part) for part in parts]

    def indices(self, per: CacheGroup) -> list[int]:
        """Where the tensors of one cache group stand in `tensors`."""
        return [index for index, part in enumerate(self.parts) if part.per == per]

    def grow(self, per: CacheGroup, wanted: int, aim: int = 0) -> int:
        """Try to make room for entries 1 to `wanted`, and return how many may be used."""
        if max(wanted, aim) <= self._known_sizes.get(per, 0):
            return wanted
        if not (indices := self.indices(per)):
            return wanted
        size = self._size(indices)
        if size < max(wanted, aim):
            fits = self._size_that_fits(indices, size)
            refused, fitted = self._refused.get(per, (0, 0))
            # An attempt moves tensors even if it fails, so wait for a reason to try again.
            if fits >= wanted > size and (wanted < refused or fits > fitted):
                first = _FIRST_SIZE["page" if per in PAGED_GROUPS else "slot"]
                aim = min(max(wanted, aim, 2 * size, first), self._most[per], fits)
                while not self._resize(indices, aim) and aim > wanted:
                    aim = (aim + wanted) // 2
                self._refused.pop(per, None)
                if self._size(indices) < wanted:
                    self._resize(indices, size)
                    self._refused[per] = wanted, self._size_that_fits(indices, size)
                self._return_memory()
        size = self._known_sizes[per] = self._size(indices)
        return min(wanted, size)

    def grow_fully(self) -> None:
        for per, most in self._most.items():
            self.grow(per, 1, aim=most)

    def release(self) -> None:
        """Give the memory back. The contents are lost, and recordings must be gone already."""
        self._wait()
        self._refused.clear()
        self._known_sizes.clear()
        self.tensors[:] = [self._smallest(part) for part in self.parts]
        self._return_memory()

    def _smallest(self, part: CacheSpec) -> Tensor:
        if is_accelerator(part.device):
            return torch.zeros((1, *part.shape), dtype=part.dtype, device=part.device)
        return reserve((self._most[part.per] + 1, *part.shape), part.dtype)

    def _size(self, indices: list[int]) -> int:
        return min(len(self.tensors[index]) for index in indices) - 1

    def _size_that_fits(self, indices: list[int], size: int) -> int:
        by_device: dict[torch.device, list[int]] = {}
        for part in (self.parts[index] for index in indices):
            if is_accelerator(part.device):
                by_device.setdefault(part.device, []).append(part.entry_bytes)
        return size + min(
            # While the last part is copied, it is there twice.
            (available_bytes(device) - SPARE_BYTES - size * max(entries)) // sum(entries)
            for device, entries in by_device.items()
        )

    def _resize(self, indices: list[int], size: int) -> bool:
        for index in indices:
            old = self.tensors[index]
            if len(old) == size + 1 or not is_accelerator(old.device):
                continue
            self._on_move()
            try:
                new = old.new_empty((size + 1, *old.shape[1:]))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return False
            kept = min(len(old), len(new))
            new[:kept] = old[:kept]
            self._wait()
            self.tensors[index] = new
        return True

    def _return_memory(self) -> None:
        """Empty torch's allocator cache, which would keep the old blocks for this stream alone."""
        if any(part.device.type == "cuda" for part in self.parts):
            torch.cuda.empty_cache()
