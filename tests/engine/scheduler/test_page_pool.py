"""The page pool against a plain record of who holds what, and of what each page contains."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inproc_llm.engine.scheduler.page_pool import PUBLIC_SALT, PagePool, hash_page


def page_hashes_of(text):
    """A page for each letter."""
    chain = [PUBLIC_SALT]
    for letter in text.encode():
        chain.append(hash_page(chain[-1], [letter]))
    return chain[1:]


class Pool(RuleBasedStateMachine):
    @initialize(ceiling=st.integers(1, 9), allowance=st.integers(0, 9))
    def create(self, ceiling, allowance):
        self.pool = PagePool(ceiling, allowance, self.grow)
        self.allowance = allowance
        self.memory = ceiling
        self.backed = self.most_held = 0
        self.holdings = []
        self.contents = {}

    def grow(self, wanted):
        assert wanted <= self.pool.ceiling
        self.backed = max(self.backed, min(wanted, self.memory))
        return self.backed

    def held(self):
        return Counter(page for pages in self.holdings for page in pages)

    @rule(
        text=st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map("".join),
        caches_pages=st.booleans(),
    )
    def acquire(self, text, caches_pages):
        page_hashes = page_hashes_of(text)
        hits = self.pool.lookup(page_hashes)
        assert [self.contents[page] for page in hits] == page_hashes[: len(hits)]
        self.pool.share(hits)
        taken = self.held().keys() | hits
        wanted = len(taken) + len(text) - len(hits)
        self.most_held = max(self.most_held, wanted)
        fresh = self.pool.take(len(text) - len(hits))
        room = max(self.backed, min(self.memory, self.pool.ceiling))
        assert (fresh is not None) == (wanted <= room)
        if fresh is None:
            self.pool.release(hits)
            return
        assert len(taken | set(fresh)) == wanted
        for page, page_hash in zip(fresh, page_hashes[len(hits) :], strict=True):
            assert 1 <= page <= self.backed
            self.contents[page] = page_hash if caches_pages else None
            if caches_pages:
                self.pool.cache_full_page(page, page_hash)
        assert not caches_pages or len(self.pool.lookup(page_hashes)) == len(text)
        self.holdings.append(hits + fresh)

    @precondition(lambda self: self.holdings)
    @rule(which=st.integers(0, 9))
    def release(self, which):
        self.pool.release(self.holdings.pop(which % len(self.holdings)))

    @rule(pages=st.integers(0, 9))
    def change_free_memory(self, pages):
        self.memory = pages

    @rule()
    def forget(self):
        self.pool.forget_prefixes()
        self.contents.clear()

    @precondition(lambda self: not self.holdings)
    @rule()
    def shrink(self):
        self.pool.shrink()
        self.contents.clear()
        self.backed = self.most_held = 0

    @precondition(lambda self: not self.holdings)
    @rule()
    def compact(self):
        def move(moves):
            assert not moves.keys() & set(moves.values())
            self.contents.update({new: self.contents[old] for old, new in moves.items()})

        cached = [self.contents[page] for page in self.pool._evictable]
        kept = cached[max(len(cached) - self.allowance, 0) :]
        removed = []
        self.pool.listeners.append(SimpleNamespace(removed=removed.append))
        self.pool.compact(move)
        self.pool.listeners.pop()
        assert removed + kept == cached
        assert [self.contents[page] for page in self.pool._evictable] == kept
        assert sorted(self.pool.lookup(kept)) == list(range(1, len(kept) + 1))
        self.backed, self.most_held = len(kept), 0

    @invariant()
    def counts_agree(self):
        assert self.pool.used == len(self.held())
        assert self.pool.size == self.backed <= self.most_held + self.allowance


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=80, stateful_step_count=30)


def test_the_least_recently_used_prefix_goes_first_and_from_its_tail():
    pool = PagePool(4, 4, lambda wanted: wanted)
    for text in ("ab", "cd"):
        pages = pool.take(2)
        for page, page_hash in zip(pages, page_hashes_of(text), strict=True):
            pool.cache_full_page(page, page_hash)
        pool.release(pages)
    used_again = pool.lookup(page_hashes_of("ab"))
    pool.share(used_again)
    pool.release(used_again)
    for left in [(2, 1), (2, 0), (1, 0), (0, 0)]:
        pool.take(1)
        assert tuple(len(pool.lookup(page_hashes_of(text))) for text in ("ab", "cd")) == left


def cache_text(pool, text):
    pages = pool.take(len(text))
    for page, page_hash in zip(pages, page_hashes_of(text), strict=True):
        pool.cache_full_page(page, page_hash)
    pool.release(pages)


@pytest.mark.parametrize(
    ("prefix_ceiling", "memory", "size"), [(None, 20, 7), (5, 20, 5), (2, 20, 4), (None, 4, 4)]
)
def test_growth_for_prefixes_ends_at_its_ceiling_or_with_the_memory(prefix_ceiling, memory, size):
    pool = PagePool(20, 9, lambda wanted: wanted if wanted <= memory else pool.size, prefix_ceiling)
    cache_text(pool, "abc")
    assert len(pool.take(4)) == 4
    assert pool.size == size


def test_a_compaction_whose_copy_fails_leaves_the_pages_where_they_were():
    def fail(moves):
        raise MemoryError

    pool = PagePool(9, 2, lambda wanted: wanted)
    cache_text(pool, "ab")
    cache_text(pool, "cd")
    with pytest.raises(MemoryError):
        pool.compact(fail)
    assert pool.lookup(page_hashes_of("cd")) == [3, 4]
    assert sorted(pool.take(2)) == [1, 2]
