"""A KV cache that grows and shrinks in place, so that its tensors never move."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..limits import PAGED_GROUPS, CacheGroup
from ..memory import available_bytes, in_pieces
from ..models.base import CacheSpec
from ..ops.cuda.address_range import AddressRange
from ..ops.cuda.virtual_memory import VirtualMemory
from . import kv_cache
from .kv_cache import KVCache

logger = logging.getLogger(__name__)

# A growth holds the host for a few milliseconds, so it adds at least the larger of these two.
_STEP_BYTES = 256 * 2**20
_STEP_SHARE = 1 / 32
_BYTES_MOVED_AT_ONCE = 32 * 2**20


def new_kv_cache(
    parts: Sequence[CacheSpec],
    most: Mapping[CacheGroup, int],
    on_move: Callable[[], None],
    wait: Callable[[], None],
) -> KVCache:
    """A cache that grows in place if its accelerators can map memory, or else one that copies."""
    if devices := {part.device for part in parts if kv_cache.is_accelerator(part.device)}:
        try:
            memories = {device: VirtualMemory(device) for device in devices}
            return MappedKVCache(parts, most, on_move, wait, memories)
        except (OSError, AttributeError, RuntimeError, MemoryError) as error:
            if any(device.type == "cuda" for device in devices):
                logger.warning(
                    "The CUDA driver cannot map memory (%s), so the KV cache grows by copying. "
                    "That takes more memory, and graphs are made again after each growth.",
                    str(error),
                )
    return KVCache(parts, most, on_move, wait)


class MappedKVCache(KVCache):
    """Each tensor on an accelerator has its full shape, and memory behind its first entries."""

    def __init__(
        self,
        parts: Sequence[CacheSpec],
        most: Mapping[CacheGroup, int],
        on_move: Callable[[], None],
        wait: Callable[[], None],
        memories: Mapping[torch.device, VirtualMemory],
    ) -> None:
        self._memories = memories
        self._ranges: dict[CacheGroup, list[tuple[CacheSpec, AddressRange]]] = {
            per: [] for per in most
        }
        # A size that did not fit, and the memory that each device had then.
        self._refusals: dict[str, tuple[int, list[int]]] = {}
        super().__init__(parts, most, on_move, wait)

    def copy_entries(self, per: CacheGroup, moves: Mapping[int, int]) -> None:
        """Copy each key's entry to its value's. No entry may be both."""
        for part, tensor in zip(self.parts, self.tensors, strict=True):
            if part.per == per and moves:
                pairs = torch.tensor([list(moves), list(moves.values())], device=tensor.device)
                at_once = max(_BYTES_MOVED_AT_ONCE // part.entry_bytes, 1)
                for first in range(0, len(moves), at_once):
                    some = range(first, min(first + at_once, len(moves)))
                    in_pieces(partial(_copy_rows, tensor, pairs), some)

    def shrink(self, kept: Mapping[CacheGroup, int]) -> None:
        """Give back all memory but that of these first entries. No sequence may be running."""
        self._wait()
        for memory in self._memories.values():
            memory.wait()
        self._refusals.clear()
        self._known_sizes.clear()
        for per, ranges in self._ranges.items():
            for part, addresses in ranges:
                addresses.shrink((kept.get(per, 0) + 1) * part.entry_bytes)

    def release(self) -> None:
        self.shrink({})
        for index, part in enumerate(self.parts):
            if part.device not in self._memories:
                self.tensors[index] = self._smallest(part)

    def _smallest(self, part: CacheSpec) -> Tensor:
        if part.device not in self._memories:
            return super()._smallest(part)
        entries = self._most[part.per] + 1
        addresses = AddressRange(self._memories[part.device], entries * part.entry_bytes)
        try:
            addresses.grow(part.entry_bytes)
        except MemoryError:
            torch.cuda.empty_cache()
            addresses.grow(part.entry_bytes)
        self._ranges[part.per].append((part, addresses))
        tensor = addresses.as_tensor((entries, *part.shape), part.dtype)
        tensor[0].zero_()
        return tensor

    def grow(self, per: CacheGroup, wanted: int, aim: int = 0) -> int:
        if (most := max(wanted, aim)) > self._known_sizes.setdefault(per, 0):
            if most > self._mapped_size(per) and self._may_fit(per, most):
                self._enlarge(per, most)
            self._known_sizes[per] = self._mapped_size(per)
        return min(wanted, self._known_sizes[per])

    def _mapped_size(self, per: CacheGroup) -> int:
        sizes = (own.mapped_bytes // part.entry_bytes - 1 for part, own in self._ranges[per])
        return min([self._most[per], *sizes])

    def _may_fit(self, per: CacheGroup, wanted: int) -> bool:
        """A failure empties torch's cache and so stalls the device: wait for a reason to retry."""
        if per not in self._refusals:
            return True
        refused, rooms = self._refusals[per]
        return wanted < refused or any(
            now > then for now, then in zip(self._rooms(), rooms, strict=True)
        )

    def _rooms(self) -> list[int]:
        return [available_bytes(device) for device in self._memories]

    def _enlarge(self, per: CacheGroup, wanted: int) -> None:
        size = self._mapped_size(per)
        # The two groups of pages grow side by side, so they share one step's bytes.
        groups = PAGED_GROUPS if per in PAGED_GROUPS else (per,)
        entry_bytes = sum(part.entry_bytes for g in groups for part, _ in self._ranges.get(g, ()))
        step = max(_STEP_BYTES // entry_bytes, int(size * _STEP_SHARE))
        aim = min(max(wanted, size + step), self._most[per])
        self._refusals.pop(per, None)
        if not self._map(per, aim):
            torch.cuda.empty_cache()  # The driver cannot use the blocks that torch has cached.
            if not (self._map(per, aim) or (wanted < aim and self._map(per, wanted))):
                self._refusals[per] = wanted, self._rooms()

    def _map(self, per: CacheGroup, size: int) -> bool:
        """Give every tensor memory for `size` entries, or else leave them all as they were."""
        needs = [(own, (size + 1) * part.entry_bytes) for part, own in self._ranges[per]]
        missing: Counter[VirtualMemory] = Counter()
        for addresses, needed in needs:
            missing[addresses.memory] += addresses.missing_bytes(needed)
        if any(n and n + kv_cache.SPARE_BYTES > own.free_bytes() for own, n in missing.items()):
            return False
        before = [(addresses, addresses.mapped_bytes) for addresses, _ in needs]
        try:
            for addresses, needed in needs:
                addresses.grow(needed)
        except (MemoryError, RuntimeError) as error:
            logger.info("The KV cache could not grow: %s", str(error))
            # No step knows of the new memory, so there is nothing to wait for.
            for addresses, mapped in before:
                addresses.shrink(mapped)
            return False
        return True


def _copy_rows(tensor: Tensor, pairs: Tensor, some: Sequence[int]) -> None:
    sources, targets = pairs[:, some[0] : some[-1] + 1]
    tensor.index_copy_(0, targets, tensor.index_select(0, sources))
