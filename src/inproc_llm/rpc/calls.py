"""Tracks a worker's open calls: their limit, their admission rate, and aborting them."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from ..errors import QueueFullError
from ..utils.throttle import Throttle
from .protocols import CallError

STALL_SECONDS = 30.0
"""A call fails if its peer reads nothing, or sends no expected message, for this long."""
# Callers queue for the throttle only while their turn is at most this far off.
_THROTTLE_QUEUE_SECONDS = 10


class _Call:
    def __init__(self, scope: asyncio.Timeout) -> None:
        self.scope = scope
        self.error: CallError | None = None

    def end(self, error: CallError) -> None:
        if self.error is None:
            self.error = error
            self.scope.reschedule(0)


class Calls:
    """The open Generate and Embed calls, by request id. Ids come from clients, and may repeat."""

    def __init__(self, limit: int, requests_per_second: float | None) -> None:
        self.count = 0
        self.draining = False
        self.limit = limit
        self._by_id: dict[str, set[_Call]] = {}
        self._rate = requests_per_second
        self._throttle = None if self._rate is None else Throttle(self._rate, "requests_per_second")
        self._throttled = 0

    def check_serving(self) -> None:
        if self.draining:
            raise CallError(grpc.StatusCode.UNAVAILABLE, "The worker is stopping.")

    @contextlib.asynccontextmanager
    async def open(self, request_id: str) -> AsyncIterator[None]:
        """Track a call for the `with` block. An abort cancels the block and raises `CallError`."""
        self.check_serving()
        if self.count >= self.limit:
            raise QueueFullError(
                f"{self.count:,} calls are open, which is max_running plus max_waiting. "
                "Try again later, or raise max_waiting."
            )
        call = _Call(asyncio.timeout(None))
        self._by_id.setdefault(request_id, set()).add(call)
        self.count += 1
        try:
            async with call.scope:
                yield
        except TimeoutError:
            if call.error is None:
                raise
            raise call.error from None
        finally:
            self.count -= 1
            self._by_id[request_id].remove(call)
            if not self._by_id[request_id]:
                del self._by_id[request_id]

    async def wait_for_turn(self, once_queued: Callable[[], Awaitable[None]] | None = None) -> None:
        if self._rate and self._throttled >= math.ceil(self._rate * _THROTTLE_QUEUE_SECONDS):
            raise QueueFullError(
                f"{self._throttled:,} calls already wait for their turn at "
                f"requests_per_second={self._rate:g}. Try again later."
            )
        self._throttled += 1
        try:
            if once_queued is not None:
                await once_queued()
            if self._throttle is not None:
                await self._throttle.wait()
        finally:
            self._throttled -= 1

    def abort(self, request_id: str) -> int:
        """End every call with this id, and say how many there were."""
        calls = self._by_id.get(request_id, ())
        # An aborted call ends in an error, since the router shows any completion as a normal stop.
        for call in calls:
            call.end(CallError(grpc.StatusCode.ABORTED, "The request was aborted."))
        return len(calls)

    def end_all(self) -> None:
        for calls in self._by_id.values():
            for call in calls:
                call.end(CallError(grpc.StatusCode.UNAVAILABLE, "The worker has stopped."))


async def send(context: Any, message: Any) -> None:
    """Write a message to a stream. A peer that stops reading fails the call after a timeout."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await context.write(message)
    except TimeoutError:
        details = f"The caller read nothing for {STALL_SECONDS:g} seconds."
        raise CallError(grpc.StatusCode.DEADLINE_EXCEEDED, details) from None
