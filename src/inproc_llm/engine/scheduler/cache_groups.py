"""Chooses the manager for a model's kinds of layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..limits import CacheGroup, CacheLimits
from .cache_manager import CacheManager
from .page_pool import PagePool
from .recurrent import RecurrentManager
from .sliding_window import SlidingWindowManager, WindowPool


def new_cache_manager(
    limits: CacheLimits, grow: Callable[[CacheGroup, int], int], lookahead: int = 0
) -> CacheManager:
    """`grow(group, count)` asks for memory behind that many entries, and says how many have it."""
    ceiling, idle_allowance, prefix_ceiling = limits.pages
    pool = PagePool(ceiling, idle_allowance, partial(grow, "page"), prefix_ceiling, lookahead)
    if (entries := limits.saved_states) is not None:
        return RecurrentManager(pool, PagePool(entries, entries, partial(grow, "saved")))
    if limits.window:
        window_pool = WindowPool(limits.window_pages, partial(grow, "window"))
        return SlidingWindowManager(pool, window_pool, limits.window)
    return CacheManager(pool)
