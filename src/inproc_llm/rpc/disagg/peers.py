"""A worker's connections to those that it fetches from, whose addresses come with each request."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ...utils import checks
from ..config import Hosts, WorkerConfig, address, plain_host
from ..protocols import CallError
from ..tls import split_credentials
from . import wire
from .wire import Bootstrap

_KEPT_CHANNELS = 64
_OPTIONS = [
    # The address that was checked is the one that is dialled.
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    # A new channel must not inherit the back-off of one that has failed.
    ("grpc.use_local_subchannel_pool", 1),
]


class Peers:
    """A cache of gRPC channels to peers, with the check of `prefill_hosts` or `encode_hosts`."""

    def __init__(self, link: wire.Link, allowed: Hosts | None, config: WorkerConfig) -> None:
        self._link = link
        self._allowed = allowed
        _, self._credentials = split_credentials(config)
        self._channels: dict[str, grpc.aio.Channel] = {}  # Least recently used first.
        self._users: Counter[grpc.aio.Channel] = Counter()

    def target(self, bootstrap: Bootstrap) -> str:
        """The address to dial. Raises if it is malformed, or is not allowed."""
        host = plain_host("bootstrap_host", bootstrap.host)
        port = checks.integer("bootstrap_port", bootstrap.port, 1, 65_535)
        if self._allowed is not None and self._allowed.isdisjoint([(host, port), (host, None)]):
            raise CallError(
                grpc.StatusCode.PERMISSION_DENIED,
                f"{address(host, port)} is not among this {self._link.fetcher} worker's "
                f"{self._link.source}_hosts.",
            )
        return address(host, port)

    @contextlib.asynccontextmanager
    async def fetch(
        self, target: str, room: int, request_id: str, **fields: Any
    ) -> AsyncIterator[Any]:
        """A transfer that has asked for a room. It fails with `CallError`, and ends on leaving."""
        async with self._call(target) as call:
            try:
                # A write that crosses a refusal makes gRPC lose the refusal's status.
                await wire.receive(call)
                await wire.send_json(
                    call, format=wire.FORMAT, room=room, request_id=request_id, **fields
                )
                yield call
            except (grpc.RpcError, asyncio.InvalidStateError):  # The call has ended.
                if (code := await call.code()) == grpc.StatusCode.UNIMPLEMENTED:
                    reason = f"{target} is not served with role={self._link.source!r}"
                    raise self._link.mismatched(reason) from None
                raise CallError(code, await call.details()) from None

    @contextlib.asynccontextmanager
    async def _call(self, target: str) -> AsyncIterator[Any]:
        channel = self._channels[target] = self._channels.pop(target, None) or self._dial(target)
        self._users[channel] += 1
        call = channel.stream_stream(f"/{self._link.service}/{wire.METHOD}")()
        try:
            yield call
        finally:
            call.cancel()
            self._users[channel] -= 1
            # Drop a failed channel, so that a worker restarted on its port is reached at once.
            down = channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE
            if down and self._channels.get(target) is channel:
                del self._channels[target]
            while len(self._channels) > _KEPT_CHANNELS:
                del self._channels[next(iter(self._channels))]
            await self._close_unused()

    async def close(self) -> None:
        self._channels.clear()
        await self._close_unused()

    def _dial(self, target: str) -> grpc.aio.Channel:
        # With the scheme given, a host that is named like another scheme is still a host.
        if self._credentials is None:
            return grpc.aio.insecure_channel(f"dns:///{target}", _OPTIONS)
        return grpc.aio.secure_channel(f"dns:///{target}", self._credentials, _OPTIONS)

    async def _close_unused(self) -> None:
        kept = set(self._channels.values())
        unused = [one for one, users in self._users.items() if not users and one not in kept]
        for channel in unused:
            del self._users[channel]
        for channel in unused:
            await channel.close()
