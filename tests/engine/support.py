"""Helpers for driving the engine through its public calls."""

import asyncio
import contextlib
import threading
import time

BACKENDS = ["auto", "reference"]
ALONE = {"prefix_cache": False, "speculate": None}
ENDLESS = {"ignore_eos": True}


@contextlib.contextmanager
def paused(llm):
    """Hold the engine between steps, so that what is submitted meanwhile arrives at once."""
    held, release = threading.Event(), threading.Event()
    llm._runtime.engine._call(lambda core: (held.set(), release.wait()))
    try:
        held.wait()
        yield
    finally:
        release.set()


def together(llm, calls, return_exceptions=False):
    """Await the coroutines `calls`, whose requests all reach the engine before its next step."""

    async def run():
        with paused(llm):
            tasks = [asyncio.ensure_future(call) for call in calls]
            while sum(not task.done() for task in tasks) > llm.stats().waiting:
                await asyncio.sleep(0.001)
        return await asyncio.gather(*tasks, return_exceptions=return_exceptions)

    return asyncio.run(run())


async def streamed(stream):
    """The deltas and the reply, having checked that the first join to the second."""
    deltas = [delta async for delta in stream]
    for index, choice in enumerate(stream.reply.choices):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == choice.text
        assert [token for delta in own for token in delta.token_ids] == choice.token_ids
        assert [entry for delta in own for entry in delta.logprobs or ()] == (choice.logprobs or [])
        reasons = [delta.finish_reason for delta in own]
        assert reasons == [None] * (len(own) - 1) + [choice.finish_reason]
    return deltas, stream.reply


@contextlib.contextmanager
def lockstep(llm):
    """Hold the engine after each step until its news is read, so that no deltas are merged."""
    core = llm._runtime.engine._core
    wake_callers = core.wake_callers

    def wake_and_wait():
        output_queues = list(core._to_wake)
        wake_callers()
        for own in output_queues:
            # A reader that has set a new waiter has taken all there was.
            while not own.ended and (own._has_news or own._waiter is None):
                time.sleep(0.0002)

    core.wake_callers = wake_and_wait
    try:
        yield
    finally:
        del core.wake_callers


def stream(llm, prompt, **options):
    """As `streamed`, with a delta for each step."""
    with lockstep(llm):
        return asyncio.run(streamed(llm.generate_stream(prompt, **options)))


def outcome(reply):
    """All that must not depend on the batch, the cache or drafts."""
    return [(c.token_ids, c.text, c.finish_reason, c.matched_stop) for c in reply.choices]


class Foresight:
    """Proposes what follows in any of `texts`, each a list of ids, and ignores the limit."""

    def __init__(self, *texts):
        self.texts = list(texts)

    def propose(self, requests):
        return [self._after(list(request.tokens)) for request in requests]

    def _after(self, tokens):
        known = (text[len(tokens) :] for text in self.texts if text[: len(tokens)] == tokens)
        return next(known, [])
