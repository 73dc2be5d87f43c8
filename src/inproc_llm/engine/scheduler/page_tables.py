"""Gives sequences their pages, and puts their full pages into the prefix cache."""

from __future__ import annotations

from ..limits import PAGE_SIZE, pages_for
from .output import NewPages
from .page_pool import PUBLIC_SALT, PagePool, extend_page_hashes
from .sequence import Sequence


class PageTables:
    """Changes the running sequences' page tables, and remembers what the device has not seen."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._changed_from: dict[Sequence, int] = {}

    def allocate(self, seq: Sequence, num_tokens: int) -> bool:
        """Give a waiting sequence its first pages, from the prefix cache as far as it has them."""
        hits = self._pool.lookup(self._page_hashes(seq, seq.reusable_tokens // PAGE_SIZE))
        self._pool.share(hits)
        fresh = self._pool.take(pages_for(num_tokens) - len(hits))
        if fresh is None:
            self._pool.release(hits)
            return False
        seq.page_table.extend(hits + fresh)
        seq.num_cached_pages = len(hits)
        self.send_again(seq)
        return True

    def extend(self, seq: Sequence, num_tokens: int) -> bool:
        missing = pages_for(num_tokens) - len(seq.page_table)
        if missing <= 0:
            return True
        if (pages := self._pool.take(missing)) is None:
            return False
        self._changed_from.setdefault(seq, len(seq.page_table))
        seq.page_table.extend(pages)
        return True

    def trim(self, seq: Sequence, num_tokens: int) -> bool:
        """Release the pages past `num_tokens`, and say whether there were any."""
        kept = pages_for(num_tokens)
        spare = seq.page_table[kept:]
        self._pool.release(spare)
        del seq.page_table[kept:]
        if self._changed_from.get(seq, 0) >= kept:
            self._changed_from.pop(seq, None)
        return bool(spare)

    def cache_full_pages(self, seq: Sequence, num_tokens: int) -> None:
        full = min(num_tokens, len(seq.tokens) - self._pool.lookahead) // PAGE_SIZE
        if full <= seq.num_cached_pages:
            return
        hashes = self._page_hashes(seq, full)
        listeners = self._pool.listeners if seq.group.cache_salt == PUBLIC_SALT else ()
        for index in range(seq.num_cached_pages, len(hashes)):
            if self._pool.cache_full_page(seq.page_table[index], hashes[index]):
                parent = hashes[index - 1] if index else PUBLIC_SALT
                for listener in listeners:
                    tokens = seq.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
                    listener.stored(hashes[index], parent, tokens)
        seq.num_cached_pages = full

    def send_again(self, seq: Sequence) -> None:
        self._changed_from[seq] = 0

    def take_changes(self) -> list[NewPages]:
        changes, self._changed_from = self._changed_from, {}
        return [NewPages(seq.slot, first, seq.page_table[first:]) for seq, first in changes.items()]

    def _page_hashes(self, seq: Sequence, num_pages: int) -> list[bytes]:
        """The hashes of a sequence's first pages; none if it may not use the prefix cache."""
        if (salt := seq.group.cache_salt) is None:
            return []
        hashes = seq.page_hashes
        extend_page_hashes(hashes, salt, seq.tokens, num_pages, self._pool.lookahead)
        return hashes if num_pages == len(hashes) else hashes[:num_pages]
