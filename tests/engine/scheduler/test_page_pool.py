"""The page pool against a plain record of who holds what, and of what each page contains."""

from collections import Counter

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
