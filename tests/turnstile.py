"""Holds the engine in the middle of a step, so that tests count steps and never race them."""

import asyncio
import threading

from tests.conftest import wait_until

LONG = {"max_tokens": 400, "ignore_eos": True}


class Turnstile:
    """A logits processor that blocks at output position `at` until its `with` block ends."""

    def __init__(self, at=2):
        self.furthest = -1
        self._at = at
        self._reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self, output_ids, logits):
        self.furthest = max(self.furthest, len(output_ids))
        if len(output_ids) == self._at:
            self._reached.set()
            assert self._opened.wait(60), "the turnstile was never opened"
        return logits

    @property
    def options(self):
        return {**LONG, "logits_processors": [self]}

    def wait(self):
        assert self._reached.wait(60), "the engine never came"

    async def reached(self):
        await asyncio.to_thread(self.wait)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def started(coroutine):
    """A task that has run as far as its first wait."""
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)
    return task


async def gather_in_one_step(llm, calls):
    """As `asyncio.gather`, but the engine gets all the requests between the same two steps."""
    held, submitted = threading.Event(), threading.Event()
    llm._runtime.engine._inbox.put(lambda barrier: (held.set(), submitted.wait(60)))
    await until(held.is_set)
    tasks = [await started(call) for call in calls]
    submitted.set()
    return await asyncio.gather(*tasks)
