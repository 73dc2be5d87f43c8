"""Who holds which page of the KV cache, and which pages hold a known prefix."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ..limits import PAGE_SIZE

PUBLIC_ROOT = b""
"""The parent of every first page that any request may reuse."""


def page_digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page together with everything before it."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


def extend_digests(digests: list[bytes], root: bytes, tokens: Sequence[int], pages: int) -> None:
    """Go on naming the pages of `tokens`, until `digests` has that many."""
    for start in range(len(digests) * PAGE_SIZE, pages * PAGE_SIZE, PAGE_SIZE):
        parent = digests[-1] if digests else root
        digests.append(page_digest(parent, tokens[start : start + PAGE_SIZE]))


class CacheListener(Protocol):
    """Follows the prefix cache's contents. Called on the engine thread, so it must be quick."""

    def stored(self, digest: bytes, parent: bytes, tokens: Sequence[int]) -> None: ...

    def removed(self, digest: bytes) -> None: ...

    def cleared(self) -> None: ...


class _Directory:
    """Remembers the public pages' tokens, for a listener that comes later."""

    def __init__(self) -> None:
        self.entries: dict[bytes, tuple[bytes, Sequence[int]]] = {}

    def stored(self, digest: bytes, parent: bytes, tokens: Sequence[int]) -> None:
        self.entries[digest] = (parent, tokens)

    def removed(self, digest: bytes) -> None:
        self.entries.pop(digest, None)

    def cleared(self) -> None:
        self.entries.clear()


class PagePool:
    """Pages 1 to `ceiling`. One that nobody holds keeps its prefix until its room is needed.

    `grow(count)` asks for memory behind that many pages and returns how many have it. The pool
    grows for live sequences, and to keep up to `idle_allowance` cached pages.
    """

    def __init__(self, ceiling: int, idle_allowance: int, grow: Callable[[int], int]) -> None:
        self.ceiling = ceiling
        self.size = 0
        self._directory = _Directory()
        self.listeners: list[CacheListener] = [self._directory]
        self._idle_allowance = idle_allowance
        self._grow = grow
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    def take(self, count: int) -> list[int] | None:
        """Fresh pages, or None if there are not that many."""
        if self.used + count > self.ceiling:
            return None
        spare_idle = max(len(self._idle) - self._idle_allowance, 0)
        shortfall = count - len(self._free) - spare_idle
        if shortfall > 0 and self.size < self.ceiling:
            size = self._grow(min(self.size + shortfall, self.ceiling))
            self._free += range(size, self.size, -1)
            self.size = max(size, self.size)
        if count > len(self._free) + len(self._idle):
            return None
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest known run of `digests`."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Tails first, so that they are evicted before the pages that they depend on.
        for page in reversed(pages):
            if self._holders[page] > 1:
                self._holders[page] -= 1
                continue
            del self._holders[page]
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> bool:
        """Offer a full page for reuse. False if another page already holds the same prefix."""
        if digest in self._page_of:
            return False
        self._page_of[digest] = page
        self._digest_of[page] = digest
        return True

    def subscribe(self, listener: CacheListener) -> None:
        """Add a listener, and tell it of every public prefix there is, parents first."""
        children = defaultdict(list)
        for digest, (parent, tokens) in self._directory.entries.items():
            children[parent].append((digest, parent, tokens))
        pending = children[PUBLIC_ROOT]
        while pending:
            digest, parent, tokens = pending.pop()
            listener.stored(digest, parent, tokens)
            pending += children[digest]
        self.listeners.append(listener)

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._digest_of.clear()
        self._free += self._idle
        self._idle.clear()
        for listener in self.listeners:
            listener.cleared()

    def shrink(self) -> None:
        """Start again from no memory. Nothing may be held."""
        assert not self._holders
        self.forget_prefixes()
        self._free.clear()
        self.size = 0

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        digest = self._digest_of.pop(page)
        del self._page_of[digest]
        for listener in self.listeners:
            listener.removed(digest)
        return page
