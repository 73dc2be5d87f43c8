"""Holds requests back while a call waits for the engine to drain."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from .core import Loop
from .output_queue import Channel
from .scheduler.sequence import Request
from .types import Job


@dataclass
class _Barrier:
    function: Callable[[Loop], Any]
    future: Future[Any]
    held: list[Request] = field(default_factory=list)


class Gate:
    """On the engine thread. Calls that wait, and the requests behind each, keep their order."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._barriers: deque[_Barrier] = deque()

    def add(self, job: Job, channel: Channel, private_root: bytes | None) -> None:
        request = self.loop.accept(job, channel)
        if request.cache_root is None and self.loop.rewindable:
            request.cache_root = private_root
        if self._barriers:
            self._barriers[-1].held.append(request)
        else:
            self.loop.enqueue(request)

    def call(self, function: Callable[[Loop], Any], future: Future[Any], after: str | None) -> None:
        barrier = _Barrier(function, future)
        if after is None:
            self._run(barrier)
            return
        if after == "running" and not self._barriers:
            barrier.held = [held for held in self.loop.requests.values() if not held.started]
            for request in barrier.held:
                for seq in request.sequences.values():
                    self.loop.scheduler.remove(seq)
        self._barriers.append(barrier)

    def open_if_drained(self) -> None:
        while self._barriers and (not self.loop.has_work or self._barriers[0].future.cancelled()):
            barrier = self._barriers.popleft()
            self._run(barrier)
            for request in barrier.held:
                self.loop.enqueue(request)

    def _run(self, barrier: _Barrier) -> None:
        # The future may be cancelled, or failed by `close`, at any moment.
        with contextlib.suppress(InvalidStateError):
            if not barrier.future.done():
                try:
                    self.loop.runner.lane.attach()
                    result = barrier.function(self.loop)
                except Exception as error:
                    barrier.future.set_exception(error)
                else:
                    barrier.future.set_result(result)
