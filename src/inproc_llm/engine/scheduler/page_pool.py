"""Who holds which page of the KV cache, and which pages hold a known prefix."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..limits import PAGE_SIZE
from ..types import Adapter

PUBLIC_SALT = b""
"""The parent of every first page that any request without an adapter may reuse."""


class PrefixRoot(NamedTuple):
    """What a tree of public prefixes was computed with: the base, or one version of an adapter."""

    salt: bytes = PUBLIC_SALT
    """The parent of its first pages."""
    lora_name: str | None = None


BASE_ROOT = PrefixRoot()


def prefix_root(adapter: Adapter | None) -> PrefixRoot:
    return BASE_ROOT if adapter is None else PrefixRoot(bytes.fromhex(adapter.digest), adapter.name)


def hash_page(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of a full page, which through `parent` covers every token before it too."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


def extend_page_hashes(
    page_hashes: list[bytes],
    salt: bytes,
    tokens: Sequence[int],
    pages: int,
    lookahead: int,
    image_keys: Mapping[int, bytes],
) -> None:
    """Hash further pages of `tokens`, until `page_hashes` has that many."""
    for start in range(len(page_hashes) * PAGE_SIZE, pages * PAGE_SIZE, PAGE_SIZE):
        parent = page_hashes[-1] if page_hashes else salt
        if key := image_keys.get(len(page_hashes)):
            # Another kind of digest than a page's, so that no tokens can stand for an image.
            parent = hashlib.blake2b(parent + key, digest_size=16, person=b"image").digest()
        page_hashes.append(hash_page(parent, tokens[start : start + PAGE_SIZE + lookahead]))


class CacheListener(Protocol):
    """Follows the prefix cache's contents. Called on the engine thread, so it must be quick."""

    def stored(
        self, page_hash: bytes, parent: bytes, tokens: Sequence[int], root: PrefixRoot
    ) -> None: ...

    def removed(self, page_hash: bytes) -> None: ...

    def cleared(self) -> None: ...


class _Directory:
    """Remembers the public pages' tokens, for a listener that comes later."""

    def __init__(self) -> None:
        self.entries: dict[bytes, tuple[bytes, Sequence[int], PrefixRoot]] = {}

    def stored(
        self, page_hash: bytes, parent: bytes, tokens: Sequence[int], root: PrefixRoot
    ) -> None:
        self.entries[page_hash] = (parent, tokens, root)

    def removed(self, page_hash: bytes) -> None:
        self.entries.pop(page_hash, None)

    def cleared(self) -> None:
        self.entries.clear()


class FollowsPages:
    """Drops another pool's entries with the pages of the same hash, without which none is hit."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool

    def stored(
        self, page_hash: bytes, parent: bytes, tokens: Sequence[int], root: PrefixRoot
    ) -> None:
        pass

    def removed(self, page_hash: bytes) -> None:
        self._pool.discard(page_hash)

    def cleared(self) -> None:
        self._pool.forget_prefixes()


class PagePool:
    """Allocates pages 1 to `ceiling`, with reference counts, and is the prefix cache.

    A page that nobody holds keeps its prefix until it is evicted, least recently used first.

    `grow(count)` asks for memory behind that many pages and returns how many have it. The pool
    grows for live sequences. While it is smaller than `prefix_ceiling`, it also grows to keep up to
    `idle_allowance` cached pages.
    """

    def __init__(
        self,
        ceiling: int,
        idle_allowance: int,
        grow: Callable[[int], int],
        prefix_ceiling: int | None = None,
        lookahead: int = 0,
    ) -> None:
        self.lookahead = lookahead
        """The tokens past a page on which a head's keys there depend, so its hash covers them."""
        self.ceiling = ceiling
        self._prefix_ceiling = ceiling if prefix_ceiling is None else prefix_ceiling
        self.size = 0
        self._directory = _Directory()
        self.listeners: list[CacheListener] = [self._directory]
        self._idle_allowance = idle_allowance
        self._grow = grow
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

    def is_held(self, page: int) -> bool:
        return page in self._ref_counts

    def take(self, count: int) -> list[int] | None:
        """Fresh pages, or None if there are not that many."""
        if self.used + count > self.ceiling:
            return None
        spare_idle = max(len(self._evictable) - self._idle_allowance, 0)
        shortfall = count - len(self._free) - spare_idle
        if shortfall > 0:
            needed = self.used + count
            wanted = max(min(self.size + shortfall, self._prefix_ceiling), needed)
            self._grow_to(wanted)
            if needed < wanted:  # Where that was refused, less may do.
                self._grow_to(needed)
            if needed > self.size:
                return None
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(pages, 1))
        return pages

    def lookup(self, page_hashes: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest known run of `page_hashes`."""
        pages = []
        for page_hash in page_hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Later pages are released first, so that they are evicted before the pages they depend on.
        for page in reversed(pages):
            if self._ref_counts[page] > 1:
                self._ref_counts[page] -= 1
                continue
            del self._ref_counts[page]
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def cache_full_page(self, page: int, page_hash: bytes) -> bool:
        """Offer a full page for reuse. False if another page already holds the same prefix."""
        if page_hash in self._page_of:
            return False
        self._page_of[page_hash] = page
        self._hash_of[page] = page_hash
        return True

    def discard(self, page_hash: bytes) -> None:
        """Forget one prefix, if it is known. Whoever holds its page keeps that."""
        if (page := self._page_of.get(page_hash)) is not None:
            if page in self._evictable:
                del self._evictable[page]
                self._free.append(page)
            self._forget(page)

    def subscribe(self, listener: CacheListener) -> None:
        """Add a listener, and tell it of every public prefix there is, parents first."""
        entries, children = self._directory.entries, defaultdict(list)
        for page_hash, (parent, _, root) in entries.items():
            children[None if parent == root.salt else parent].append(page_hash)
        pending = children[None]
        while pending:
            page_hash = pending.pop()
            parent, tokens, root = entries[page_hash]
            listener.stored(page_hash, parent, tokens, root)
            pending += children[page_hash]
        self.listeners.append(listener)

    def forget_root(self, salt: bytes) -> None:
        """Forget the public prefixes of one root."""
        entries = self._directory.entries.items()
        for page_hash in [known for known, (*_, root) in entries if root.salt == salt]:
            self.discard(page_hash)

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._hash_of.clear()
        self._free += self._evictable
        self._evictable.clear()
        for listener in self.listeners:
            listener.cleared()

    def shrink(self) -> None:
        """Start again from no memory. Nothing may be held."""
        assert not self._ref_counts
        self.forget_prefixes()
        self._free.clear()
        self.size = 0

    def compact(self, move: Callable[[Mapping[int, int]], None]) -> None:
        """Shrink to the most recently used prefixes, within the allowance. Nothing may be held.

        `move` copies each key's page to its value's. If it raises, no page has a new number.
        """
        assert not self._ref_counts
        while len(self._evictable) > self._idle_allowance:
            self._free.append(self._evict())
        size = len(self._evictable)
        gaps = (page for page in self._free if page <= size)
        moves = dict(zip((page for page in self._evictable if page > size), gaps, strict=True))
        move(moves)
        for old, new in moves.items():
            self._hash_of[new] = page_hash = self._hash_of.pop(old)
            self._page_of[page_hash] = new
        self._evictable = OrderedDict.fromkeys(moves.get(page, page) for page in self._evictable)
        self._free.clear()
        self.size = size

    def _grow_to(self, wanted: int) -> None:
        if wanted > self.size:
            size = self._grow(wanted)
            self._free += range(size, self.size, -1)
            self.size = max(size, self.size)

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
        for listener in self.listeners:
            listener.removed(page_hash)
