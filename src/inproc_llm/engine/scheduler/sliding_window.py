"""The pages of layers with a sliding window, which a sequence gives back as it passes them."""

from __future__ import annotations

from collections import OrderedDict, abc
from dataclasses import dataclass
from operator import attrgetter

from ..limits import PAGE_SIZE, PoolSize, first_window_page
from .cache_manager import CacheManager
from .output import ScheduledStep
from .page_pool import FollowsPages, PagePool
from .page_tables import PageTables
from .sequence import Sequence

# Prompts that share a beginning mostly part this near to their end, so a hit there stays possible.
_PROMPT_TAIL_TOKENS = 256


class WindowPool(PagePool):
    """Grows only for live sequences and for the prefixes that it was told to `keep`.

    Any other page that nobody holds can be hit until a page is needed, and then goes first.
    """

    def __init__(self, size: PoolSize, grow: abc.Callable[[int], int]) -> None:
        super().__init__(size.ceiling, size.idle_allowance, grow, size.prefix_ceiling)
        self._kept: set[bytes] = set()
        self._passed: OrderedDict[int, None] = OrderedDict()  # Those of `_evictable` not kept.

    def keep(self, page_hashes: abc.Iterable[bytes]) -> None:
        for page_hash in page_hashes:
            if (page := self._page_of.get(page_hash)) is not None:
                self._kept.add(page_hash)
                self._passed.pop(page, None)
                if page in self._evictable:
                    self._evictable.move_to_end(page)

    def take(self, count: int) -> list[int] | None:
        if self.used + count <= self.ceiling:
            self._free_passed(count - len(self._free))
        return super().take(count)

    def share(self, pages: abc.Sequence[int]) -> None:
        super().share(pages)
        for page in pages:
            self._passed.pop(page, None)

    def release(self, pages: abc.Sequence[int]) -> None:
        super().release(pages)
        for page in pages:
            if page in self._evictable and self._hash_of[page] not in self._kept:
                self._passed[page] = None

    def forget_prefixes(self) -> None:
        self._kept.clear()
        self._passed.clear()
        super().forget_prefixes()

    def compact(self, move: abc.Callable[[abc.Mapping[int, int]], None]) -> None:
        self._free_passed(len(self._passed))
        super().compact(move)

    def _free_passed(self, count: int) -> None:
        for _ in range(min(count, len(self._passed))):
            self.discard(self._hash_of[next(iter(self._passed))])

    def _forget(self, page: int) -> None:
        self._kept.discard(self._hash_of[page])
        self._passed.pop(page, None)
        super()._forget(page)


@dataclass(slots=True)
class _Window:
    first: int
    """The index of the first page that the sequence holds."""
    wanted: list[range]
    """The pages that later requests are likely to go on from."""


class SlidingWindowManager(CacheManager):
    """Gives the window layers a second page table, in which passed pages are 0.

    A prefix hit needs the window before its end. Those are kept at a prompt's end, at branch
    points, and where a sequence stops.
    """

    def __init__(self, pool: PagePool, window_pool: WindowPool, window: int) -> None:
        super().__init__(pool)
        self.pools["window"] = self._window_pool = window_pool
        pool.listeners.append(FollowsPages(window_pool))
        self._size = window
        self._window_tables = PageTables(window_pool, attrgetter("window_table"))
        self._windows: dict[Sequence, _Window] = {}

    def fit_chunk(self, seq: Sequence, end: int) -> int:
        start = seq.num_prefilled
        self._slide(seq, start)
        while end > start and not self._window_tables.extend(seq, end):
            end = (start + end) // 2
        return end

    def advance(self, seq: Sequence) -> None:
        super().advance(seq)
        self._slide(seq, len(seq.tokens) - 1)

    def extend(self, seq: Sequence, num_tokens: int) -> bool:
        # In this order, the window's table is never the shorter one.
        return self._window_tables.extend(seq, num_tokens) and super().extend(seq, num_tokens)

    def trim(self, seq: Sequence, num_tokens: int) -> bool:
        return self._window_tables.trim(seq, num_tokens) | super().trim(seq, num_tokens)

    def cache_full_pages(self, seq: Sequence, num_tokens: int) -> None:
        before, window = seq.num_cached_pages, self._windows[seq]
        super().cache_full_pages(seq, num_tokens)
        hashes = seq.page_hashes
        for index in range(max(before, window.first), min(seq.num_cached_pages, len(hashes))):
            self._window_pool.cache_full_page(seq.window_table[index], hashes[index])
            if any(index in pages for pages in window.wanted):
                self._window_pool.keep([hashes[index]])

    def send_again(self, seq: Sequence) -> None:
        super().send_again(seq)
        self._window_tables.send_again(seq)

    def complete(self, step: ScheduledStep, in_flight: ScheduledStep | None) -> None:
        super().complete(step, in_flight)
        step.output.new_window_pages = self._window_tables.take_changes()

    def free(self, seq: Sequence) -> None:
        self._window_pool.keep(seq.page_hashes[self._windows.pop(seq).first : seq.num_cached_pages])
        super().free(seq)

    def _usable_pages(self, seq: Sequence, found: int) -> int:
        hashes, pool = seq.page_hashes, self._window_pool
        if seq.remote_prefill:  # The rest of the last window arrives.
            first = min(self._first_page(seq, found), found)
            return first + len(pool.lookup(hashes[first:found]))
        usable = found
        for index in reversed(range(found)):
            if index < self._first_page(seq, usable):
                break
            if hashes[index] not in pool:
                usable = index
        return usable

    def _allocate_own(self, seq: Sequence, num_tokens: int) -> bool:
        hits = seq.num_cached_pages
        first = self._first_page(seq, hits)
        shared = self._window_pool.lookup(seq.page_hashes[first:hits])
        self._window_pool.share(shared)
        seq.window_table.extend([0] * first + shared)
        # A prompt gets the other pages chunk by chunk. It is let in if a whole window fits.
        if not seq.remote_prefill:
            num_tokens = min(num_tokens, max(hits * PAGE_SIZE + 1, self._size))
        return self._window_tables.extend(seq, num_tokens)

    def _admitted(self, seq: Sequence, found: int, waiting: abc.Iterable[Sequence]) -> None:
        hits, end = seq.num_cached_pages, seq.reusable_tokens
        tail = first_window_page(end - _PROMPT_TAIL_TOKENS, self._size)
        wanted = [range(tail, end // PAGE_SIZE)]
        for pages in self._branch_points(seq, found, waiting):
            wanted.append(range(first_window_page(pages * PAGE_SIZE, self._size), pages))
        window = self._windows[seq] = _Window(self._first_page(seq, hits), wanted)
        self._window_pool.keep(seq.page_hashes[window.first : hits])

    def _first_page(self, seq: Sequence, hits: int) -> int:
        """The first page that a newcomer will read, if it finds `hits` pages cached."""
        start = seq.prompt_length if seq.remote_prefill else hits * PAGE_SIZE
        return first_window_page(start, self._size)

    def _slide(self, seq: Sequence, position: int) -> None:
        """Release what no row from `position` on can see. Steps in flight read it before reuse."""
        # A hit ends at a page boundary, and a page earlier if a reply's end is written anew.
        first = first_window_page((position // PAGE_SIZE - 1) * PAGE_SIZE, self._size)
        window, table = self._windows[seq], seq.window_table
        if first > window.first:
            self._window_pool.release(table[window.first : first])
            for index in range(window.first, first):
                table[index] = 0
            window.first = first
