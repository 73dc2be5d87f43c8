"""Telling a failed allocation from other errors, and getting by with less."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

# The host allocator, the CUDA runtime and cuBLAS raise plain RuntimeErrors.
_SIGNS = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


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
