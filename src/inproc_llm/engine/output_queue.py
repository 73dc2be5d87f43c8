"""Hands a request's outputs from the engine thread to a caller on any thread or event loop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .types import EngineOutput, FinishInfo, PackedLogprobs

# A delta costs its reader far more than a token costs the engine, and both need the GIL. So when
# many streams are open, their readers sleep on for a moment and then take several tokens at once.
_MANY_STREAMS = 32
_PAUSE_FOR_EACH_STREAM = 100e-6
_LONGEST_PAUSE = 0.03


@dataclass(slots=True, eq=False)
class SampleOutput:
    """One sample's output so far. The engine thread appends to it, and the reader follows.

    A step therefore makes no object for a sample, and a reader that lags takes all that has piled
    up at once. A token's logprobs are appended before the token is.
    """

    index: int
    logprobs: PackedLogprobs | None
    token_ids: list[int] = field(default_factory=list)
    end: tuple[list[int], FinishInfo] | None = None
    """The token that ended the sample, if any, which a reader must get together with the end."""
    num_taken: int = 0

    def take(self) -> EngineOutput | None:
        end, start = self.end, self.num_taken  # Once `end` is set, nothing more is appended.
        token_ids, finish_info = self.token_ids[start:], None
        if end is not None:
            token_ids += end[0]
            finish_info = end[1]
        elif not token_ids:
            return None
        self.num_taken = stop = start + len(token_ids)
        logprobs = None if self.logprobs is None else self.logprobs.between(start, stop)
        return EngineOutput(self.index, token_ids, logprobs, finish_info)


class OutputQueue:
    """One request's outputs, for one reader. It belongs to no event loop."""

    def __init__(self, timeout: float | None, on_abort: Callable[[OutputQueue], None]) -> None:
        self.submitted_at = time.monotonic()
        self.timeout = timeout
        self.deadline = None if timeout is None else self.submitted_at + timeout
        self.ended = False
        """Nothing more will come: every sample has finished, or the request has failed."""
        self._added: deque[SampleOutput] = deque()
        self._followed: list[SampleOutput] = []  # Only the reader touches this.
        self._has_news = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | threading.Event | None = None
        # Waking a loop gives up the GIL, so a blocked loop is told only once about each wait.
        self._woken: asyncio.Future[None] | None = None
        self._on_abort = on_abort

    def add(self, sample: SampleOutput) -> None:
        """Show a sample to the reader: as it begins if it is streamed, and else at its end."""
        self._added.append(sample)

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self._error = error
            self.ended = True

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"The request did not finish within timeout={self.timeout:g} seconds.")

    def abort(self, error: BaseException | None = None) -> None:
        """Stop all samples, unless they have ended. A reader gets `error`, or finds the end."""
        if not self.ended:
            self.end(error)
            self._on_abort(self)
            wake([self])

    async def receive(self) -> list[EngineOutput]:
        """Wait for news, one output a sample. Empty at the end.

        Cancelling the wait aborts the request.
        """
        loop = asyncio.get_running_loop()
        while (outputs := self._take()) is None:
            self._waiter = future = loop.create_future()
            seconds = self._seconds_left()
            timer = None if seconds is None else loop.call_later(seconds, _resolve, [future])
            try:
                if not self._ready():
                    await future
            except BaseException:
                self.abort()
                raise
            finally:
                if timer is not None:
                    timer.cancel()
        return outputs

    def receive_blocking(self) -> list[EngineOutput]:
        """As `receive`. An interrupt aborts the request."""
        while (outputs := self._take()) is None:
            self._waiter = event = threading.Event()
            try:
                if not self._ready():
                    event.wait(self._seconds_left())
            except BaseException:
                self.abort()
                raise
        return outputs

    def _ready(self) -> bool:
        return self.ended or self._has_news

    def _seconds_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)

    def _take(self) -> list[EngineOutput] | None:
        self._waiter = None
        # The engine checks deadlines too, but only between steps, and a step can be long.
        if self._seconds_left() == 0:
            self.abort(self.timeout_error())
        ended = self.ended  # Outputs may arrive until this is set, so it is read before them.
        if not (self._has_news or ended):
            return None
        self._has_news = False
        while self._added:
            self._followed.append(self._added.popleft())
        outputs, unfinished = [], []
        for sample in self._followed:
            if (output := sample.take()) is not None:
                outputs.append(output)
            if output is None or output.finish_info is None:
                unfinished.append(sample)
        self._followed = unfinished
        if outputs:
            return outputs
        if ended and self._error is not None:
            try:
                raise self._error
            finally:
                # If the error were kept, its traceback would hold the caller's frames in a cycle.
                self._error = None
        return [] if ended else None


def wake(output_queues: Collection[OutputQueue]) -> None:
    """Wake the readers of `output_queues`, with one call for each event loop."""
    waiting: defaultdict[asyncio.AbstractEventLoop, dict[asyncio.Future[None], OutputQueue]]
    waiting = defaultdict(dict)
    for output_queue in output_queues:
        output_queue._has_news = True
        waiter = output_queue._waiter
        if waiter is None or (waiter is output_queue._woken and not output_queue.ended):
            continue
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            output_queue._woken = waiter
            waiting[waiter.get_loop()][waiter] = output_queue
    count = len(output_queues)
    pause = 0 if count < _MANY_STREAMS else min(count * _PAUSE_FOR_EACH_STREAM, _LONGEST_PAUSE)
    for loop, futures in waiting.items():
        try:
            loop.call_soon_threadsafe(_resolve_after, pause, futures)
        except RuntimeError:  # The loop was closed under its task, so nobody will read these.
            for output_queue in futures.values():
                output_queue.abort()


def _resolve_after(pause: float, futures: Mapping[asyncio.Future[None], OutputQueue]) -> None:
    """A request's first output and its end never wait for the pause."""
    if not pause:
        _resolve(futures)
        return
    _resolve(future for future, queue in futures.items() if queue.ended or not queue._followed)
    asyncio.get_running_loop().call_later(pause, _resolve, list(futures))


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
