"""What a process holds while its engines are idle, to tell whether that grows."""

from __future__ import annotations

import gc
import threading
from collections import Counter, deque
from dataclasses import dataclass

import psutil

# Thread pools, the allocator's arenas and the bounded caches fill at their own pace.
_SPARE_THREADS = 6
_SPARE_BYTES = 48e6
_SPARE_ENTRIES = 30


@dataclass(frozen=True)
class Footprint:
    resident_bytes: int
    threads: int
    entries: Counter[str]
    """How many objects each class of the package has, and how long their containers are."""

    @classmethod
    def now(cls) -> Footprint:
        gc.collect()
        entries: Counter[str] = Counter()
        for found in gc.get_objects():
            kind = type(found)
            if str(kind.__module__).startswith("inproc_llm"):
                entries[kind.__name__] += 1
                for name, value in getattr(found, "__dict__", {}).items():
                    if isinstance(value, dict | list | set | deque):
                        entries[f"{kind.__name__}.{name}"] += len(value)
        return cls(psutil.Process().memory_info().rss, threading.active_count(), entries)

    def __str__(self) -> str:
        return (
            f"{self.resident_bytes / 1e6:.0f} MB, {self.threads} threads, "
            f"{self.entries.total():,} entries in tables"
        )

    def growth_since(self, earlier: Footprint) -> list[str]:
        grown = [
            f"{name} grew by {count}"
            for name, count in (self.entries - earlier.entries).items()
            if count > _SPARE_ENTRIES
        ]
        if (
            self.resident_bytes > earlier.resident_bytes + _SPARE_BYTES
            or self.threads > earlier.threads + _SPARE_THREADS
        ):
            grown.append(f"The process grew from {earlier} to {self}")
        return grown
