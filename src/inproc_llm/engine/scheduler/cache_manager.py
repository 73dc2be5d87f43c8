"""Gives sequences their part of the cache, and puts their full pages into the prefix cache."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from ..limits import PAGE_SIZE, CacheGroup
from .output import ScheduledStep
from .page_pool import PagePool, extend_page_hashes
from .page_tables import PageTables
from .sequence import Sequence

# How far into the queue to look for other requests that begin like a newcomer.
_QUEUE_LOOKAHEAD = 64


class CacheManager:
    """Manages the pages of full attention, which every model has a table of.

    The managers of sliding windows and of recurrent state extend it with a pool of their own.
    """

    can_rewind = True
    """Whether a sequence can go on from fewer tokens than the device has run."""
    shares_prefixes = True

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pools: dict[CacheGroup, PagePool] = {"page": pool}
        self._tables = PageTables(pool, attrgetter("page_table"))

    def must_wait(self, seq: Sequence) -> bool:
        """Whether a waiting sequence would compute what another is about to put into the cache."""
        return False

    def cached_tokens(self, seq: Sequence) -> int:
        """How many tokens a waiting sequence would take from the prefix cache now."""
        return self._usable_pages(seq, len(self._lookup(seq))) * PAGE_SIZE

    def allocate(self, seq: Sequence, waiting: Iterable[Sequence]) -> bool:
        """Give a waiting sequence its first pages, from the prefix cache as far as it has them.

        It gets pages of full attention for all its tokens at once.
        """
        found = self._lookup(seq)
        seq.num_cached_pages = hits = self._usable_pages(seq, len(found))
        # The rest count as used too, since the pages that follow will be known through them.
        self.pool.share(found)
        self.pool.release(found[hits:])
        seq.page_table.extend(found[:hits])
        num_tokens = seq.prefill_length + bool(seq.remote_prefill)
        if not self._tables.extend(seq, num_tokens) or not self._allocate_own(seq, num_tokens):
            self.trim(seq, 0)
            return False
        self.send_again(seq)
        self._admitted(seq, len(found), waiting)
        return True

    def fit_chunk(self, seq: Sequence, end: int) -> int:
        """Where a prompt's next chunk ends, at most at `end`. It is empty if pages are short."""
        return end

    def advance(self, seq: Sequence) -> None:
        """Catch up with a decoding sequence's tokens, before a step is planned."""
        self.cache_full_pages(seq, len(seq.tokens) - 1)

    def extend(self, seq: Sequence, num_tokens: int) -> bool:
        """Make room for a decoding sequence. It has as much as its `page_table` is long."""
        return num_tokens <= len(seq.page_table) * PAGE_SIZE or self._tables.extend(seq, num_tokens)

    def trim(self, seq: Sequence, num_tokens: int) -> bool:
        """Release the pages past `num_tokens`, and say whether there were any."""
        return self._tables.trim(seq, num_tokens)

    def cache_full_pages(self, seq: Sequence, num_tokens: int) -> None:
        full = min(num_tokens, len(seq.tokens) - self.pool.lookahead) // PAGE_SIZE
        if full <= seq.num_cached_pages:
            return
        hashes = self._page_hashes(seq, full)
        root, listeners = seq.group.root, self.pool.listeners if seq.group.is_public else ()
        for index in range(seq.num_cached_pages, len(hashes)):
            if self.pool.cache_full_page(seq.page_table[index], hashes[index]):
                parent = hashes[index - 1] if index else root.salt
                for listener in listeners:
                    tokens = seq.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
                    listener.stored(hashes[index], parent, tokens, root)
        seq.num_cached_pages = full

    def send_again(self, seq: Sequence) -> None:
        self._tables.send_again(seq)

    def complete(self, step: ScheduledStep, in_flight: ScheduledStep | None) -> None:
        """Add to a step whose rows are chosen what the device has to know of the cache."""
        step.output.new_pages = self._tables.take_changes()

    def commit(self, step: ScheduledStep) -> None:
        """The step's tokens have been appended, and its finished sequences are not yet freed."""

    def free(self, seq: Sequence) -> None:
        self.trim(seq, 0)

    def _lookup(self, seq: Sequence) -> list[int]:
        return self.pool.lookup(self._page_hashes(seq, seq.reusable_tokens // PAGE_SIZE))

    def _usable_pages(self, seq: Sequence, found: int) -> int:
        """After how many of the `found` cached pages every layer can go on."""
        return found

    def _allocate_own(self, seq: Sequence, num_tokens: int) -> bool:
        """Give a newcomer what it needs of another pool. On a failure it is trimmed."""
        return True

    def _admitted(self, seq: Sequence, found: int, waiting: Iterable[Sequence]) -> None:
        pass

    def _branch_points(self, seq: Sequence, found: int, waiting: Iterable[Sequence]) -> set[int]:
        """After how many pages a newcomer parts from the cache, and from the next requests."""
        # Only a request that shares the first page to be computed can gain from this one.
        first = slice(seq.num_cached_pages * PAGE_SIZE, (seq.num_cached_pages + 1) * PAGE_SIZE)
        points, tokens = {found}, seq.tokens[first]
        for other in islice(waiting, _QUEUE_LOOKAHEAD):
            if other.tokens[first] == tokens and other.group is not seq.group:
                points.add(self._common_pages(seq, other))
        return points

    def _common_pages(self, seq: Sequence, other: Sequence) -> int:
        most = min(seq.reusable_tokens, other.reusable_tokens) // PAGE_SIZE
        ours, theirs = self._page_hashes(seq, most), self._page_hashes(other, most)
        # A hash covers every page before it, so those that agree all come first.
        indices = range(min(len(ours), len(theirs)))
        return bisect_left(indices, True, key=lambda index: ours[index] != theirs[index])

    def _page_hashes(self, seq: Sequence, num_pages: int) -> list[bytes]:
        """The hashes of a sequence's first pages; none if it may not use the prefix cache."""
        if (salt := seq.group.cache_salt) is None:
            return []
        hashes, images = seq.page_hashes, seq.group.images
        image_keys = images.page_keys if images else {}
        extend_page_hashes(hashes, salt, seq.tokens, num_pages, self.pool.lookahead, image_keys)
        return hashes if num_pages == len(hashes) else hashes[:num_pages]
