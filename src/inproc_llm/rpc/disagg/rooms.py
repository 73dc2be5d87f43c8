"""Where a worker keeps what it has made, until its peer fetches that."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, TypeVar

import grpc

from ...engine.engine import Engine
from ...errors import QueueFullError
from .. import calls
from ..calls import Calls, send
from ..health import stuck_because
from ..protocols import CallError
from . import wire
from .budget import Share

T = TypeVar("T")


class Room(Generic[T]):
    """Pairs the router's call, which makes a payload, with the peer's Fetch call.

    Either call may arrive first.
    """

    def __init__(self, key: tuple[int, str]) -> None:
        loop = asyncio.get_running_loop()
        self.key = key
        self.is_claimed = False
        """Whether the router's call has come."""
        self.wanted: asyncio.Future[dict[str, Any]] = loop.create_future()
        """The peer's first message, once it has asked for the payload."""
        self.settled: asyncio.Future[None] = loop.create_future()
        """Done once the payload is ready, or it is known that there will be none."""
        self.payload: T | None = None
        self.refusal: tuple[grpc.StatusCode, str] | None = None
        """Why there is no payload, if the peer is to know."""
        self.share: Share | None = None
        self.expiry: asyncio.TimerHandle | None = None


class Rooms(Generic[T]):
    """A worker's open rooms. Each is closed when its fetch ends, or if no peer comes in time."""

    def __init__(self, link: wire.Link, engine: Engine, calls: Calls) -> None:
        self._link = link
        self._engine = engine
        self._calls = calls
        self._rooms: dict[tuple[int, str], Room[T]] = {}

    def __len__(self) -> int:
        return len(self._rooms)

    def __iter__(self) -> Iterator[Room[T]]:
        return iter(list(self._rooms.values()))

    def claim(self, number: int, request_id: str) -> Room[T]:
        """The room of a call from the router, which must then settle it or close it."""
        room = self._room(number, request_id)
        if room.is_claimed:
            raise _taken(room)
        room.is_claimed = True
        return room

    def settle(self, room: Room[T]) -> None:
        """Offer the payload, or the refusal, of a room that is still open."""
        room.settled.set_result(None)
        if not room.wanted.done():
            loop = asyncio.get_running_loop()
            room.expiry = loop.call_later(calls.STALL_SECONDS, self.close, room)

    def close(self, room: Room[T]) -> None:
        if self._rooms.get(room.key) is room:
            del self._rooms[room.key]
        room.payload = None
        if room.share is not None:
            room.share.release()
        if room.expiry is not None:
            room.expiry.cancel()
        if not room.settled.done():
            room.settled.set_result(None)

    async def greet(self, context: Any) -> dict[str, Any]:
        """Begin a Fetch call, and return the peer's first message."""
        await send(context, wire.HEARTBEAT)
        asked = await wire.receive_json(context, format=int, room=int, request_id=str)
        if asked["format"] != wire.FORMAT:
            raise self._link.mismatched(
                f"they speak transfer formats {wire.FORMAT} and {asked['format']}. "
                "Install the same version on both"
            )
        return asked

    @contextlib.asynccontextmanager
    async def fetch(self, asked: dict[str, Any], context: Any) -> AsyncIterator[T]:
        """Wait for the payload that a peer has asked for. Leaving closes its room."""
        room = self._room(asked["room"], asked["request_id"])
        if room.wanted.done():
            raise _taken(room)
        room.wanted.set_result(asked)
        if room.expiry is not None:
            room.expiry.cancel()
        arrived_at = time.monotonic()
        try:
            await wire.beat_until(
                room.settled, context, lambda: self._check_can_finish(room, arrived_at)
            )
            if room.payload is None:
                ended = (
                    grpc.StatusCode.NOT_FOUND,
                    f"The {self._link.source} ended without a result.",
                )
                raise CallError(*(room.refusal or ended))
            yield room.payload
        finally:
            self.close(room)

    def check_not_stuck(self) -> None:
        """A peer waits for as long as it gets heartbeats, so each must follow this check."""
        if stuck := stuck_because(self._engine):
            raise CallError(grpc.StatusCode.UNAVAILABLE, stuck)

    def _check_can_finish(self, room: Room[T], arrived_at: float) -> None:
        self.check_not_stuck()
        if not room.is_claimed:
            self._calls.check_serving()
            if time.monotonic() - arrived_at > calls.STALL_SECONDS:
                raise CallError(
                    grpc.StatusCode.NOT_FOUND,
                    f"No {self._link.source} request came within {calls.STALL_SECONDS:g} seconds.",
                )

    def _room(self, number: int, request_id: str) -> Room[T]:
        # The router draws numbers at random and does not check them, so the id is part of the key.
        key = (number, request_id)
        if key not in self._rooms:
            self._calls.check_serving()
            if len(self._rooms) >= 2 * self._calls.limit:
                raise QueueFullError(
                    f"{len(self._rooms):,} transfers wait for their peer. Try again later, or "
                    "raise max_waiting."
                )
            self._rooms[key] = Room(key)
        return self._rooms[key]


def _taken(room: Room[Any]) -> CallError:
    number, request_id = room.key
    owner = f" for request {request_id!r}" if request_id else ""
    return CallError(grpc.StatusCode.ALREADY_EXISTS, f"Room {number} is already in use{owner}.")
