"""Runs a coroutine to its end from blocking code, also inside a running event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_SECONDS = 2


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a thread and loop of its own. An interrupt cancels it."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    done = threading.Event()
    saved: dict[str, Any] = {}  # What a cancelled call puts on its error: a batch's `replies`.

    def run(task: asyncio.Task[T]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.get_loop().run_until_complete(task)
        except asyncio.CancelledError as cancel:
            saved.update(vars(cancel))
        except BaseException:
            pass  # The task keeps its exception for the caller.
        finally:
            done.set()

    thread = threading.Thread(target=run, args=(task,), name="inproc-llm-sync", daemon=True)
    try:
        thread.start()
        done.wait()
        thread.join()  # Until it ends, it holds the task and so the LLM.
    except BaseException as interrupt:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        # So that what the call holds, such as a checkpoint's lock, is free for the next one.
        done.wait(_CANCEL_SECONDS)
        vars(interrupt).update(saved)
        raise
    try:
        return task.result()
    finally:
        del task  # Its exception refers to this frame, and the cycle would keep the LLM alive.
