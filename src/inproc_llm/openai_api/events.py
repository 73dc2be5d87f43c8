"""The deltas of running requests as server-sent events."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from typing import Protocol, Self

from ..batch.pacing import map_paced
from ..results import Delta, Reply
from ..streams import Stream
from .errors import Failure
from .fields import Json


class Writer(Protocol):
    """Writes an endpoint's events. Each request's deltas are followed by its reply."""

    def add(self, delta: Delta) -> list[Json]: ...
    def end(self, reply: Reply) -> list[Json]: ...
    def fail(self, failure: Failure) -> list[Json]: ...


class EventStream:
    """The body of a streamed answer. Several requests run together, and are read in turn."""

    def __init__(self, streams: Sequence[Stream], writer: Writer) -> None:
        self._streams = deque(streams)
        self._firsts: deque[Delta] = deque()
        self._writer = writer
        self._has_begun = False

    async def start(self) -> Self:
        """Wait for each request's first delta, so that a refusal can still be a status."""
        try:
            self._firsts += await map_paced(anext, self._streams, len(self._streams))
        except BaseException:
            self.close()
            raise
        return self

    async def read(self) -> bytes | None:
        """The events of the next delta, which may be none. None at the end."""
        if not self._streams:
            return None
        try:
            events = await self._next_events()
        except TimeoutError:
            raise
        except Exception as error:
            self.close()
            return _encode(self._writer.fail(Failure.of(error)))
        return _encode(events) + (b"" if self._streams else b"data: [DONE]\n\n")

    def close(self) -> None:
        """Abort what is still running."""
        while self._streams:
            self._streams.pop().close()

    async def _next_events(self) -> list[Json]:
        if not self._has_begun:
            self._has_begun = True
            return self._writer.add(self._firsts.popleft())
        if (delta := await anext(self._streams[0], None)) is not None:
            return self._writer.add(delta)
        if not self._streams:  # Another task closed it meanwhile.
            return []
        self._has_begun = False
        return self._writer.end(self._streams.popleft().reply)


def _encode(events: list[Json]) -> bytes:
    lines = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return "".join(lines).encode()
