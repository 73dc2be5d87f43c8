"""Runs a coroutine to its end from blocking code, also inside a running event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_SECONDS = 2
_END: Any = object()


class CallingThread:
    """The thread that waits in `run_blocking`. Meanwhile it reads iterators for the coroutine."""

    def __init__(self) -> None:
        self._wanted: queue.SimpleQueue[Iterator[Any] | None] = queue.SimpleQueue()
        self._read: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._stopped = threading.Event()

    def relay(self, items: Iterator[T]) -> Iterator[T]:
        """An iterator for the coroutine, whose items are made on the calling thread."""
        while True:
            self._wanted.put(items)
            item, error = self._read.get()
            if error is not None:
                try:
                    raise error
                finally:
                    del error  # It refers to this frame, and the cycle would keep the LLM alive.
            if item is _END:
                return
            yield item

    def wait(self) -> None:
        """Wait until `stop` is called, and read what is asked for until then."""
        while (items := self._wanted.get()) is not None:
            try:
                self._read.put((next(items, _END), None))
            except Exception as error:
                self._read.put((None, error))

    def stop(self) -> None:
        self._stopped.set()
        self._wanted.put(None)

    def leave(self) -> None:
        """After an interrupt: cancel a relay's wait, and give the coroutine a moment to end."""
        self._read.put((None, asyncio.CancelledError()))
        self._stopped.wait(_CANCEL_SECONDS)


def run_blocking(coroutine: Coroutine[Any, Any, T], caller: CallingThread | None = None) -> T:
    """Run a coroutine on a thread and loop of its own. An interrupt cancels it."""
    caller = caller or CallingThread()
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    saved: dict[str, Any] = {}  # What a cancelled call puts on its error: a batch's `replies`.
    exits: list[BaseException] = []

    def run(task: asyncio.Task[T]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.get_loop().run_until_complete(task)
        except asyncio.CancelledError as cancel:
            saved.update(vars(cancel))
        except (SystemExit, KeyboardInterrupt) as error:
            exits.append(error)  # From any task, these stop the loop, which cancels this task.
        except BaseException:
            pass  # The task keeps its exception for the caller.
        finally:
            caller.stop()

    thread = threading.Thread(target=run, args=(task,), name="inproc-llm-sync", daemon=True)
    try:
        thread.start()
        caller.wait()
        thread.join()  # Until it ends, it holds the task and so the LLM.
    except BaseException as interrupt:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        # So that what the call holds, such as a checkpoint's lock, is free for the next one.
        caller.leave()
        vars(interrupt).update(saved)
        raise
    try:
        if exits and task.cancelled():
            raise exits.pop()
        return task.result()
    finally:
        exits.clear()
        del task  # Its exception refers to this frame, and the cycle would keep the LLM alive.
