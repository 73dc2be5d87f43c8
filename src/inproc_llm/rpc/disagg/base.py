"""What the encode, prefill and decode roles have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import grpc

from ...frontend.runtime import Runtime
from ..calls import Calls, send
from ..protocols import CallError
from ..requests import Generation
from .wire import Bootstrap


class DisaggRole(ABC):
    """A worker's part in the requests that the router splits among several workers."""

    def __init__(self, runtime: Runtime, calls: Calls) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._calls = calls

    @abstractmethod
    async def generate(
        self, generation: Generation, bootstrap: Bootstrap, context: Any
    ) -> None: ...

    @property
    @abstractmethod
    def transfers(self) -> int:
        """The number of transfers that are waiting for the peer or are in transit."""

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """The host memory that is reserved for those transfers."""

    @abstractmethod
    def metrics(self) -> dict[str, Any]:
        """The disaggregation section of GetLoads."""

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return []

    @abstractmethod
    async def close(self) -> None: ...

    async def _accept(self, generation: Generation, context: Any) -> None:
        """Send an empty chunk at once, and only then wait for the throttle.

        The router gives up on a prefill worker that sends no message for three seconds, and it
        aborts a decode worker only after that worker has sent a message.
        """
        self._check_awake()
        empty = generation.protocol.empty_chunk(generation.id)
        await self._calls.wait_for_turn(lambda: send(context, empty))

    def _check_awake(self) -> None:
        self._engine.check_open()
        if self._engine.asleep:
            raise CallError(grpc.StatusCode.UNAVAILABLE, "The engine is asleep.")
