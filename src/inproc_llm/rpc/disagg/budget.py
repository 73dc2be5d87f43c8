"""Bounds the host memory that transfers hold."""

from __future__ import annotations

import asyncio

from ...errors import QueueFullError


class Share:
    """A reservation of bytes in a `Budget`. The bytes may be used once `granted` is done."""

    def __init__(self, budget: Budget, size: int) -> None:
        self.size = size
        self.granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._budget = budget

    def release(self) -> None:
        """Give the bytes back, or stop waiting for them. Harmless twice."""
        self._budget.release(self)


class Budget:
    """A limit on host memory, from which shares are granted in the order of request.

    A share that is larger than the limit is granted when no other share is held.
    """

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._waiting: dict[Share, None] = {}
        self._granted: set[Share] = set()

    def ask(self, size: int) -> Share:
        share = Share(self, size)
        self._waiting[share] = None
        self._grant()
        return share

    def take(self, size: int) -> Share:
        """A share for images that have already arrived, and so can only be kept or refused."""
        share = self.ask(size)
        if not share.granted.done():
            share.release()
            raise QueueFullError(
                f"The worker already holds {self.used / 2**20:,.0f} MiB of images. Try again later."
            )
        return share

    def release(self, share: Share) -> None:
        self._waiting.pop(share, None)
        if share in self._granted:
            self._granted.remove(share)
            self.used -= share.size
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            share = next(iter(self._waiting))
            if self._granted and self.used + share.size > self._limit:
                return
            del self._waiting[share]
            self._granted.add(share)
            self.used += share.size
            share.granted.set_result(None)
