"""How much memory a device has, reserving host memory lazily, and surviving a failed allocation."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor

T = TypeVar("T")

# The host allocator, the CUDA runtime and cuBLAS raise plain RuntimeErrors.
_OUT_OF_MEMORY_SIGNS = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_HUGE_PAGE = 2 << 20
# Each cgroup version's limit, use, and the line of memory.stat that counts file cache.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        held_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + held_unused)
    return min([int(psutil.virtual_memory().available), *_container_room(), *_ulimit_room()])


def _container_room() -> list[int]:
    """What a container's limit leaves, which the machine's own figures do not show."""
    rooms = []
    for folder, limit, used, cache in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            stats = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            in_use = int(Path(folder, used).read_text()) - int(stats[cache])
            rooms.append(int(Path(folder, limit).read_text()) - in_use)
    return rooms


def _ulimit_room() -> list[int]:
    """What `ulimit -v` and `ulimit -d` leave. They count memory that is only reserved, too."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    used = process.memory_info()
    limits = ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data))
    return [
        max(most - taken, 0)
        for kind, taken in limits
        if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY
    ]


def map_zeros(size: int, *, huge_from: int | None = None) -> mmap.mmap:
    """Zeroed host memory that goes straight back to the system when it is dropped."""
    try:
        block = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"Cannot reserve {format_bytes(size)}: {error}") from error
    # Huge pages speed up streaming reads, and waste memory that is touched sparsely.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_NOHUGEPAGE)
            if huge_from is not None and huge_from < size:
                block.madvise(mmap.MADV_HUGEPAGE, huge_from)
    return block


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a tensor that fills from its start. While it holds little, it wastes no huge page."""
    block = map_zeros(math.prod(shape) * dtype.itemsize, huge_from=_HUGE_PAGE)
    return torch.frombuffer(block, dtype=dtype).view(shape)


def when_dropped(owner: object, free: Callable[..., None], *arguments: object) -> None:
    """Call `free` when `owner` is dropped, except in a forked child, where CUDA cannot be used."""
    weakref.finalize(owner, _call_in_process, os.getpid(), free, *arguments).atexit = False


def _call_in_process(pid: int, function: Callable[..., None], *arguments: object) -> None:
    if os.getpid() == pid:
        function(*arguments)


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS
    )


def in_pieces(work: Callable[[Sequence[T]], None], items: Sequence[T]) -> None:
    """Do `work` on all items, in order: at once if memory allows, or else half at a time."""
    try:
        return work(items) if items else None
    except Exception as error:
        if len(items) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback holds the failed attempt's tensors.
    in_pieces(work, items[: len(items) // 2])
    return in_pieces(work, items[len(items) // 2 :])
