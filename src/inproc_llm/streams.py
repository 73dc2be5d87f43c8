"""Iterators over a request's deltas, for async and for blocking callers."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from .errors import LLMError
from .notebook.live import View, new_view
from .results import Delta, Reply

if TYPE_CHECKING:
    from .chat.prompt import Prompt
    from .frontend.output_processor import OutputProcessor
    from .frontend.runtime import ParsedRequest, Runtime
    from .notebook.interrupts import Heartbeat


class _BaseStream:
    """The state that both kinds of stream share. The request starts on first use.

    `owner` is the `LLM`, which an open stream keeps alive.
    """

    def __init__(self, runtime: Runtime, parsed: ParsedRequest, owner: object) -> None:
        self._runtime = runtime
        self._parsed = parsed
        self._owner = owner
        self._processor: OutputProcessor | None = None
        self._pending: deque[Delta] = deque()
        self._closed = self._aborted = self._reading = self._cut_off = False
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has ended."""
        if self._processor is None:
            raise LLMError("There is no reply yet: iterate over the stream first.")
        if self._reply is None:
            self._reply = self._processor.reply()
        return self._reply

    def close(self) -> None:
        """Abort the request if it is still running. Leaving a loop over the stream does this."""
        self._closed = True
        self._owner = None
        self._pending.clear()
        if self._processor is not None:
            self._processor.abort()

    def _abandon(self) -> None:
        """Close the stream for a reader who did not ask for that, and so may try to read on."""
        if not self._closed:
            complete = self._processor is not None and self._processor.finished
            self._aborted = bool(self._pending) or not complete
            self.close()

    def _start(self, prompt: Prompt) -> None:
        self._processor = self._runtime.submit(prompt, self._parsed, stream=True)

    def _begin_reading(self) -> None:
        if self._reading:
            raise LLMError("Another task or thread is waiting for this stream. It has one reader.")
        self._reading = True

    def _fail(self) -> None:
        """Abort now, since an interrupt's traceback keeps the loop's iterator alive."""
        if self._processor is not None:
            self._abandon()

    def _take(self) -> Delta | None:
        """The next delta that has arrived, or None at the end of the stream."""
        if self._pending:
            delta = self._pending.popleft()
            self._cut_off |= delta.finish_reason == "length"
            return delta
        self._abandon()
        if self._aborted:
            raise LLMError(
                "This stream was aborted before its end: a loop or iterator over it was left, or "
                "a wait for it was cancelled, timed out or failed. Start a new stream. To read "
                "one in parts, call `next(stream)` or `anext(stream)`, without `iter`."
            )
        if self._cut_off and self._processor is not None and self._processor.finished:
            self._runtime.advice.check_reply(self.reply)
        return None

    def __repr__(self) -> str:
        ended = "aborted" if self._aborted else "ended"
        state = ended if self._closed else "running" if self._processor else "not started"
        return f"<{type(self).__name__}, {state}: iterate over it, or use .display()>"

    @contextlib.contextmanager
    def _shown(self) -> Iterator[View]:
        view, reply = new_view(self._parsed.sampling.n), None
        try:
            yield view
            reply = self.reply
        finally:
            self.close()
            view.end(reply)


class Stream(_BaseStream):
    """An async iterator of `Delta`. Afterwards `.reply` is the `Reply`. Leaving early aborts."""

    def __init__(
        self, runtime: Runtime, parsed: ParsedRequest, owner: object, heartbeat: Heartbeat
    ) -> None:
        super().__init__(runtime, parsed, owner)
        self._heartbeat = heartbeat

    def __aiter__(self) -> _AsyncPass:
        return _AsyncPass(self)

    async def __anext__(self) -> Delta:
        self._begin_reading()
        try:
            if self._processor is None and not self._closed:
                prompt = await self._heartbeat.during(self._runtime.encode_off_loop(self._parsed))
                if not self._closed:
                    self._start(prompt)
            if self._processor is not None and not self._pending and not self._closed:
                self._pending += await self._heartbeat.during(self._processor.deltas())
        except BaseException:
            self._fail()
            raise
        finally:
            self._reading = False
        if (delta := self._take()) is None:
            raise StopAsyncIteration
        return delta

    async def display(self) -> Reply:
        """Show the reply as it is written, in a notebook's cell or else printed, and return it."""
        with self._shown() as view:
            async for delta in self:
                view.add(delta)
        return self.reply

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class SyncStream(_BaseStream):
    """An iterator of `Delta`. Afterwards `.reply` is the `Reply`. Leaving early aborts."""

    def __iter__(self) -> _Pass:
        return _Pass(self)

    def __next__(self) -> Delta:
        self._begin_reading()
        try:
            if self._processor is None and not self._closed:
                self._start(self._runtime.encode(self._parsed))
            if self._processor is not None and not self._pending and not self._closed:
                self._pending += self._processor.deltas_blocking()
        except BaseException:
            self._fail()
            raise
        finally:
            self._reading = False
        if (delta := self._take()) is None:
            raise StopIteration
        return delta

    def display(self) -> Reply:
        """Show the reply as it is written, in a notebook's cell or else printed, and return it."""
        with self._shown() as view:
            for delta in self:
                view.add(delta)
        return self.reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# Only the loop refers to its iterator, so `break` or an exception drops it at once, even when the
# stream itself is kept in a variable. An async generator would wait for the event loop to notice.


class _AsyncPass:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._used = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        self._used = True
        return await anext(self._stream)

    def __del__(self) -> None:
        if self._used:
            self._stream._abandon()


class _Pass:
    def __init__(self, stream: SyncStream) -> None:
        self._stream = stream
        self._used = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        self._used = True
        return next(self._stream)

    def __del__(self) -> None:
        if self._used:  # Libraries call `iter` only to learn whether something is iterable.
            self._stream._abandon()
