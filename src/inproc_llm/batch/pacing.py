"""Runs many requests, enough at a time to keep the engine full and no more."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Work(NamedTuple):
    """A coroutine function to run, and how much of `run_paced`'s room it takes while it runs."""

    run: Callable[[], Coroutine[Any, Any, None]]
    size: int = 1
    before_next: Callable[[], Awaitable[None]] | None = None
    """Awaited once it has started, before another work is taken."""


async def run_paced(works: Iterable[Work], room: int) -> None:
    """Take the next work whenever there is room. An error or a cancel stops all the others."""
    sizes: dict[asyncio.Task[None], int] = {}
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    def start(work: Work) -> None:
        task = asyncio.create_task(work.run())
        task.add_done_callback(ended.put_nowait)
        sizes[task] = work.size

    async def reap() -> int:
        task = await ended.get()
        try:
            task.result()
            return sizes.pop(task)
        finally:
            del task

    async def stop() -> None:
        for task in sizes:
            task.cancel()
        await asyncio.gather(*sizes, return_exceptions=True)

    try:
        for work in works:
            start(work)
            room -= work.size
            await asyncio.sleep(0)  # It starts at once, and other tasks get their turn.
            if work.before_next is not None:
                await work.before_next()
            while room <= 0 or not ended.empty():
                room += await reap()
        while sizes:
            await reap()
    except (Exception, asyncio.CancelledError):
        await stop()
        raise
    finally:
        # A failed task holds its error, whose traceback holds this frame and `reap`'s. If they kept
        # the task, the cycle would keep the callers' frames, and so the LLM.
        sizes.clear()
        while not ended.empty():
            ended.get_nowait()


async def map_paced(
    function: Callable[[T], Coroutine[Any, Any, R]], items: Sequence[T], room: int
) -> list[R]:
    """The results of `function` for `items`, in order, with at most `room` running at once."""
    results: dict[int, R] = {}

    async def run(place: int) -> None:
        results[place] = await function(items[place])

    await run_paced((Work(partial(run, place)) for place in range(len(items))), room)
    return [results[place] for place in range(len(items))]
