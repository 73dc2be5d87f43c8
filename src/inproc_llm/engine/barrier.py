"""Holds requests back while a call waits for the engine to drain."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from .core import EngineCore
from .output_queue import OutputQueue
from .scheduler.sequence import SequenceGroup
from .types import EngineRequest


@dataclass
class _WaitingCall:
    function: Callable[[EngineCore], Any]
    future: Future[Any]
    held: list[SequenceGroup] = field(default_factory=list)


class DrainBarrier:
    """Runs calls such as a weight update once the engine is empty, on the engine thread.

    Requests that arrive meanwhile are held. The calls, and the requests behind each, keep their
    order.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._waiting_calls: deque[_WaitingCall] = deque()

    def add(
        self, request: EngineRequest, output_queue: OutputQueue, private_salt: bytes | None
    ) -> None:
        group = self._core.accept(request, output_queue, private_salt)
        if self._waiting_calls:
            self._waiting_calls[-1].held.append(group)
        else:
            self._core.enqueue(group)

    def abort(self, output_queue: OutputQueue) -> None:
        self._core.drop(output_queue)

    def call(
        self, function: Callable[[EngineCore], Any], future: Future[Any], after: str | None
    ) -> None:
        call = _WaitingCall(function, future)
        if after is None:
            self._run(call)
            return
        if after == "running" and not self._waiting_calls:
            call.held = [held for held in self._core.groups.values() if not held.started]
            for group in call.held:
                for seq in group.sequences.values():
                    self._core.scheduler.remove(seq)
        self._waiting_calls.append(call)

    def open_if_drained(self) -> None:
        while self._waiting_calls and (
            not self._core.has_work or self._waiting_calls[0].future.cancelled()
        ):
            call = self._waiting_calls.popleft()
            self._run(call)
            for group in call.held:
                self._core.enqueue(group)

    def _run(self, call: _WaitingCall) -> None:
        # The future may be cancelled, or failed by `close`, at any moment.
        with contextlib.suppress(InvalidStateError):
            if not call.future.done():
                try:
                    self._core.runner.host_io.attach()
                    result = call.function(self._core)
                except Exception as error:
                    call.future.set_exception(error)
                else:
                    call.future.set_result(result)
