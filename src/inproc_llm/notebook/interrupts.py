"""Lets a notebook's interrupt through while a call is awaited.

ipykernel's signal handler schedules the cell's cancellation without waking the event loop. An idle
loop would sleep on until the request ended, so a timer wakes it.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable
from typing import TypeVar

from .live import notebook_shell

T = TypeVar("T")

_BEAT_SECONDS = 0.05


class Heartbeat:
    """A timer that keeps waking the event loop while calls are awaited.

    All calls share one timer, and it runs only on the main thread of a notebook's kernel.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None

    async def during(self, call: Awaitable[T]) -> T:
        if notebook_shell() is None or threading.current_thread() is not threading.main_thread():
            return await call
        self._calls += 1
        try:
            if self._calls == 1:
                self._beat()
            return await call
        finally:
            self._calls -= 1
            if not self._calls and self._timer is not None:
                self._timer.cancel()

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)
