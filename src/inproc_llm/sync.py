"""The blocking twin of each call, which also works inside a running event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from .llm import LLM, Messages
from .options import ChatOptions, GenerateOptions
from .signatures import lists_keywords
from .streams import SyncStream

P = ParamSpec("P")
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


def _blocking(
    method: Callable[Concatenate[LLM, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Sync, P], T]:
    @functools.wraps(method)
    def twin(self: Sync, /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._llm._runtime.engine.check_may_wait()
        return run_blocking(method(self._llm, *args, **kwargs))

    return twin


class Sync:
    """`llm.sync`: every call of `llm`, blocking."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    chat = _blocking(LLM.chat)
    generate = _blocking(LLM.generate)
    chat_batch = _blocking(LLM.chat_batch)
    generate_batch = _blocking(LLM.generate_batch)
    run_tools = _blocking(LLM.run_tools)
    score = _blocking(LLM.score)
    embed = _blocking(LLM.embed)
    update_weights = _blocking(LLM.update_weights)
    sleep = _blocking(LLM.sleep)
    wake = _blocking(LLM.wake)

    @lists_keywords(GenerateOptions, ChatOptions)
    def chat_stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> SyncStream:
        """As `chat`, as an iterator of `Delta`."""
        runtime = self._llm._runtime
        return SyncStream(runtime, runtime.ask(messages, options, chat=True), self._llm)

    @lists_keywords(GenerateOptions)
    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> SyncStream:
        """As `generate`, as an iterator of `Delta`."""
        runtime = self._llm._runtime
        return SyncStream(runtime, runtime.ask(prompt, options, chat=False), self._llm)
