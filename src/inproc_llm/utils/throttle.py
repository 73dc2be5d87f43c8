"""A limit on how often something may start."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from . import checks


class Throttle:
    """Lets `per_second` waiters through each second, in the order they came.

    `name` is the setting that an error should blame. Use one throttle on one event loop.
    """

    def __init__(self, per_second: float, name: str = "per_second") -> None:
        from asyncio_throttle.throttler import Throttler

        rate = checks.positive(name, per_second, 10**9)
        # The library counts whole calls, so 2.5 a second is 2 in 0.8 s, and 0.5 is 1 in 2 s.
        calls = max(1, math.floor(rate))
        self._throttler: Any = Throttler(rate_limit=calls, period=calls / rate)
        # The library's waiters poll in no order. With this lock, only the first in line polls.
        self._line = asyncio.Lock()

    async def wait(self) -> None:
        """Return when the next start is allowed. A cancelled waiter uses up nothing."""
        async with self._line:
            await self._throttler.acquire()
