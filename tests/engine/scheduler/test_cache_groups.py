"""The scheduler's pretend device, with sliding-window layers or with recurrent state.

Whatever is free in a pool is wiped before each step, so a read of it shows even without a reuse.
"""

import functools
import random

import pytest

from inproc_llm.engine.limits import PAGE_SIZE, CacheLimits, PoolSize, pages_for
from inproc_llm.engine.scheduler import recurrent, sliding_window
from tests.engine.scheduler import test_scheduler as plain
from tests.engine.scheduler.test_scheduler import Device, chained


class WindowDevice(Device):
    def __init__(self, window):
        super().__init__()
        self.window, self.window_cache, self.window_pages = window, {}, {}

    def wipe(self, pools):
        for page in pools["window"]._free:
            self.window_cache.pop(page, None)

    def run_own_layers(self, step, entries, runs, fails):
        for slot, first, pages in step.new_window_pages:
            self.window_pages.update({(slot, n): page for n, page in enumerate(pages, first)})

        def page(slot, position):
            number = self.window_pages[slot, position // PAGE_SIZE]
            assert number, "the window has passed this page"
            return self.window_cache.setdefault(number, {})

        for entry, states in zip(entries, runs, strict=True):
            for at in range(len(states) - entry.num_tokens, len(states)):
                page(entry.slot, at)[at % PAGE_SIZE] = None if fails else states[at]
        for entry, states in zip(entries, runs, strict=True):
            seen = range(max(len(states) - entry.num_tokens - self.window + 1, 0), len(states))
            read = [page(entry.slot, at).get(at % PAGE_SIZE) for at in seen]
            assert fails or read == states[seen.start :], "a window's page holds another prefix"


def state_at(start, taken, state, log):
    assert taken <= start <= taken + len(log), "the state is for another position"
    return functools.reduce(chained, log[: start - taken], state)


class RecurrentDevice(Device):
    """A slot has how many tokens its state has taken in, that state, and the logged draft."""

    def __init__(self):
        super().__init__()
        self.slots, self.saved = {}, {}

    def wipe(self, pools):
        for entry in pools["saved"]._free:
            self.saved.pop(entry, None)

    def run_own_layers(self, step, entries, runs, fails):
        for moves in (step.restores, step.saves):
            assert len({target for _, target in moves}) == len(moves)
        self.slots.update({slot: self.saved[entry] for entry, slot in step.restores})
        for entry, states in zip(entries, runs, strict=True):
            if start := len(states) - entry.num_tokens:
                state = state_at(start, *self.slots[entry.slot])
                assert state == states[start - 1], "the state is of another prefix"
            log = list(entry.token_ids) if entry.start is None else []
            taken = len(states) - len(log)
            self.slots[entry.slot] = taken, None if fails else states[taken - 1], log
        self.saved.update({entry: self.slots[slot] for slot, entry in step.saves})


class Scheduling(plain.Scheduling):
    def __init__(self, rng, kind):
        super().__init__()
        self.rng, self.kind = rng, kind

    def cache_limits(self, pages):
        rng, size = self.rng, PoolSize(pages, pages // 2, pages)
        if self.kind == "recurrent":
            self.device = RecurrentDevice()
            return CacheLimits(size, saved_states=rng.choice([0, 1, 3, 6, 20]))
        self.device = WindowDevice(window := rng.choice([2, 9, 16, 17, 40]))
        own = rng.choice([pages, min(pages, pages_for(window) + rng.choice([3, 6]))])
        return CacheLimits(size, window, PoolSize(own, own // 2, own))

    def refuse_some_saves(self):
        """As when a step's other saves hold every entry."""
        states = self.scheduler.cache.pools["saved"]
        take = states.take
        states.take = lambda count: take(count) if self.rng.random() < 0.6 else None

    def run(self, step, fails=False):
        self.device.wipe(self.scheduler.cache.pools)
        return super().run(step, fails)

    def commit(self, *arguments):
        super().commit(*arguments)
        if self.kind == "recurrent":
            self.check_saved_states()

    def check_saved_states(self):
        """Few of them are ever hit, so each is tried here."""
        states = self.scheduler.cache.pools["saved"]
        for seq in self.scheduler.running:
            for pages, page_hash in enumerate(seq.page_hashes, 1):
                for entry in states.lookup([page_hash]):
                    due = functools.reduce(chained, seq.tokens[: pages * PAGE_SIZE], 0)
                    assert state_at(pages * PAGE_SIZE, *self.device.saved[entry]) == due

    def check_order(self):
        """Samples that wait for a saved state let others pass."""
        if self.kind == "window":
            super().check_order()

    def check_own_pool(self):
        running, pools = self.scheduler.running, self.scheduler.cache.pools
        if self.kind == "recurrent":
            assert pools["saved"].used <= 2 * len(self.scheduler.decoding)
            return
        assert pools["window"].used == len({p for seq in running for p in seq.window_table} - {0})
        assert not any(seq.window_table for seq in self.scheduler.waiting)


def random_step(machine, rng):
    choice = rng.random()
    if choice < 0.3 or not machine.open:
        # A later turn begins with an earlier one's tokens.
        prompt = rng.choice([[], *machine.texts])[: rng.choice([33, 64, 999])]
        for _ in range(rng.randint(1, 3)):
            prompt += [rng.randint(1, 2)] * rng.choice([1, 7, 15, 16, 17, 40])
        machine.submit(prompt, rng.choice([0, 1, 2, 20, 70]), rng.randint(1, 3))
    elif choice < 0.35:
        machine.abort(rng.randrange(20))
    elif choice < 0.38:
        machine.pool.forget_prefixes()
    elif choice < 0.43:
        machine.failed_step(*(rng.random() < 0.5 for _ in range(3)))
    elif choice < 0.65:
        machine.steps_with_drafts(rng.randint(1, 9), rng.choice([0, 3, 20]), rng.choice([0, 5]))
    else:
        drafts = rng.choice([0, 0, 2, 20]), rng.choice([0, 0, 3]), rng.choice([0, 0, 3])
        machine.overlapped_steps(
            rng.randint(1, 30), rng.randrange(60), *drafts, rng.choice([2, 99])
        )
    machine.texts = [*machine.texts, *(seq.tokens[:] for seq in machine.open)][-6:]


@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_no_page_or_entry_is_leaked_or_read_once_free(kind, monkeypatch):
    monkeypatch.setattr(recurrent, "_PAGES_APART", 1)
    monkeypatch.setattr(sliding_window, "_PROMPT_TAIL_TOKENS", 8)
    hits = preemptions = 0
    for seed in range(70):
        rng = random.Random(seed)
        machine = Scheduling(rng, kind)
        sizes = rng.choice([4, 9, 14, 40]), rng.choice([3, 16, 23, 200]), rng.randint(1, 5)
        machine.create(*sizes, rng.choice([0, 3, 50]), rng.random() < 0.9)
        if kind == "recurrent" and seed % 2:
            machine.refuse_some_saves()
        machine.texts, seen = [], set()
        for _ in range(25):
            random_step(machine, rng)
            machine.accounts_agree()
            machine.check_own_pool()
            seen.update(machine.open)
        machine.teardown()
        assert not any(pool.used for pool in machine.scheduler.cache.pools.values())
        hits += sum(seq.cached_tokens > 0 for seq in seen)
        preemptions += machine.scheduler.preemptions
    assert hits > 200 and preemptions > 60
