"""The client's HTTP transports, which hand each request to the `LLM` and open no socket."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import openai

from ..errors import LLMError
from .backend import Backend
from .errors import Failure
from .events import EventStream
from .routes import Answer, answer

if TYPE_CHECKING:
    import httpx2 as http
else:
    # openai 3 is built on httpx2, and earlier versions on httpx. Their interfaces are the same.
    http = importlib.import_module(openai.DefaultHttpxClient.__base__.__module__.partition(".")[0])

__all__ = ["AsyncTransport", "SyncTransport", "http"]

_CANCEL_SECONDS = 2
_EVENTS = {"content-type": "text/event-stream"}
_JSON = {"content-type": "application/json"}


class AsyncTransport(http.AsyncBaseTransport):
    """It belongs to no event loop: a request runs on its caller's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def handle_async_request(self, request: http.Request) -> http.Response:
        await request.aread()
        answered = await _answer(self._backend, request)
        if isinstance(answered, EventStream):
            return http.Response(200, headers=_EVENTS, stream=_AsyncBody(answered, request))
        return _whole(answered)

    async def aclose(self) -> None:
        # The client is full of reference cycles, which would keep the LLM until they are collected.
        vars(self).clear()


class _AsyncBody(http.AsyncByteStream):
    def __init__(self, events: EventStream, request: http.Request) -> None:
        self._events = events
        self._request = request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while True:
                async with _read_timeout(self._request):
                    data = await self._events.read()
                if data is None:
                    return
                if data:
                    yield data
        finally:
            self._events.close()

    async def aclose(self) -> None:
        self._events.close()


class SyncTransport(http.BaseTransport):
    """Each request runs on a thread and loop of its own, so the caller may be inside a loop."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def handle_request(self, request: http.Request) -> http.Response:
        try:
            self._backend.runtime.engine.check_may_wait()
        except LLMError as error:
            return _whole(Failure.of(error))
        request.read()
        body = _SyncBody(self._backend, request)
        answered = body.receive()
        if isinstance(answered, EventStream):
            return http.Response(200, headers=_EVENTS, stream=body)
        body.close()
        return _whole(answered)

    def close(self) -> None:
        vars(self).clear()


class _SyncBody(http.SyncByteStream):
    """Runs a request, and receives its answer and then a stream's bytes. Dropping it aborts."""

    def __init__(self, backend: Backend, request: http.Request) -> None:
        self._request = request
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        loop = asyncio.new_event_loop()
        task = loop.create_task(_relay(backend, request, self._received))
        self._cancel = weakref.finalize(self, _cancel, task)
        self._thread = threading.Thread(
            target=_run, args=(task, self._received), name="inproc-llm-sync", daemon=True
        )
        self._thread.start()

    def receive(self) -> Any:
        try:
            received = self._received.get()
            if received is TimeoutError:
                raise _timed_out(self._request)
        except BaseException:  # An interrupt too.
            self.close()
            raise
        return received

    def __iter__(self) -> Iterator[bytes]:
        try:
            while (data := self.receive()) is not None:
                yield data
        finally:
            self.close()

    def close(self) -> None:
        self._cancel()
        # The garbage collector may close a dropped stream on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_CANCEL_SECONDS)


async def _relay(backend: Backend, request: http.Request, out: queue.SimpleQueue[Any]) -> None:
    try:
        out.put(answered := await _answer(backend, request))
        if isinstance(answered, EventStream):
            async for data in _AsyncBody(answered, request):
                out.put(data)
    except http.ReadTimeout:
        out.put(TimeoutError)  # The error itself would keep these frames, and so the LLM.


def _run(task: asyncio.Task[None], out: queue.SimpleQueue[Any]) -> None:
    try:
        with (
            asyncio.Runner(loop_factory=task.get_loop),
            contextlib.suppress(asyncio.CancelledError),
        ):
            task.get_loop().run_until_complete(task)
    finally:
        out.put(None)


def _cancel(task: asyncio.Task[None]) -> None:
    with contextlib.suppress(RuntimeError):  # The request has ended, and its loop is closed.
        task.get_loop().call_soon_threadsafe(task.cancel)


async def _answer(backend: Backend, request: http.Request) -> Answer:
    async with _read_timeout(request):
        return await answer(backend, request.method, request.url.path, request.content)


@contextlib.asynccontextmanager
async def _read_timeout(request: http.Request) -> AsyncIterator[None]:
    """As over a network, it limits the wait for a whole reply, or for a stream's next token."""
    try:
        async with asyncio.timeout(request.extensions.get("timeout", {}).get("read")):
            yield
    except TimeoutError:
        raise _timed_out(request) from None


def _timed_out(request: http.Request) -> http.ReadTimeout:
    return http.ReadTimeout("The request timed out, and was aborted.", request=request)


def _whole(answered: dict[str, Any] | Failure) -> http.Response:
    status, body = (
        (answered.status, answered.body) if isinstance(answered, Failure) else (200, answered)
    )
    return http.Response(status, headers=_JSON, content=json.dumps(body).encode())
