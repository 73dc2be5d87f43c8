"""The prefill worker: runs a prompt, and keeps its cache in a room until decode fetches it."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from ...engine.limits import pages_for
from ...engine.types import EngineOutput, EngineRequest
from ...errors import QueueFullError
from ...frontend.runtime import Runtime
from .. import calls
from ..calls import Calls, send
from ..health import stuck_because
from ..protocols import CallError, with_status
from ..requests import Generation
from ..responses import Responder
from . import wire
from .base import DisaggRole
from .budget import Budget, Share
from .wire import Bootstrap, KVLayout


@dataclass(frozen=True)
class _KVPayload:
    """A prompt's KV cache in host memory, with the header that decode checks it against."""

    header: dict[str, Any]
    prompt_tokens: int
    entries: list[memoryview]


class _Room:
    """Pairs a request's Generate call from the router with its Fetch call from decode.

    Either call may arrive first.
    """

    def __init__(self, key: tuple[int, str]) -> None:
        loop = asyncio.get_running_loop()
        self.key = key
        self.has_prefill = False
        self.wanted: asyncio.Future[None] = loop.create_future()
        """Done once the decode worker has asked for the payload."""
        self.settled: asyncio.Future[None] = loop.create_future()
        """Done once the payload is ready, or it is known that there will be none."""
        self.payload: _KVPayload | None = None
        self.share: Share | None = None
        self.expiry: asyncio.TimerHandle | None = None


class PrefillRole(DisaggRole):
    """The prefill role: runs a prompt once host memory is reserved for its KV payload.

    The memory comes from one of two budgets. One is kept for requests whose decode worker has
    already asked. Their payloads are always fetched, so that budget always drains, even when the
    other is full of payloads for peers that are late or dead.
    """

    def __init__(self, runtime: Runtime, calls: Calls) -> None:
        super().__init__(runtime, calls)
        self._rooms: dict[tuple[int, str], _Room] = {}
        self._layout = KVLayout(runtime)
        self._for_any = Budget(self._layout.budget_bytes)
        self._for_wanted = Budget(self._layout.budget_bytes)

    @property
    def transfers(self) -> int:
        return len(self._rooms)

    @property
    def held_bytes(self) -> int:
        return self._for_any.used + self._for_wanted.used

    def metrics(self) -> dict[str, Any]:
        ready = sum(room.payload is not None for room in self._rooms.values())
        return {
            "mode": "prefill",
            "prefill_prealloc_queue_reqs": len(self._rooms) - ready,
            "prefill_inflight_queue_reqs": ready,
        }

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        fetch = grpc.stream_stream_rpc_method_handler(with_status(self._fetch))
        return [grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: fetch})]

    async def close(self) -> None:
        for room in list(self._rooms.values()):
            self._close(room)

    async def generate(self, generation: Generation, bootstrap: Bootstrap, context: Any) -> None:
        responder, engine_request = Responder(generation), generation.engine_request
        if engine_request.sampling.max_tokens == 0:
            # Decode has nothing to do, and fetches nothing.
            await self._accept(generation, context)
            await responder.relay(self._engine.submit(engine_request), context)
            return
        room = self._room(bootstrap.room, generation.id)
        if room.has_prefill:
            raise _taken(room)
        room.has_prefill = True
        try:
            await self._accept(generation, context)
            outputs = await self._prefill(engine_request, room)
        finally:
            # A finished payload stays for decode, even if the router cancels or aborts this call.
            if room.payload is None:
                self._close(room)
        await responder.send(outputs, context)

    async def _prefill(self, engine_request: EngineRequest, room: _Room) -> list[EngineOutput]:
        await self._reserve(room, sum(self._layout.sizes(len(engine_request.prompt))))
        sampling = dataclasses.replace(engine_request.sampling, max_tokens=1)
        engine_request = dataclasses.replace(
            engine_request, sampling=sampling, exports_cache=not room.settled.done()
        )
        adapter = engine_request.adapter
        layout, updates_before = self._layout.describe(adapter), self._engine.num_weight_updates
        output_queue = self._engine.submit(engine_request)
        outputs: list[EngineOutput] = []
        while more := await output_queue.receive():
            outputs += more
        outputs.sort(key=lambda output: output.sample)
        assert outputs[0].finish_info is not None
        entries = outputs[0].finish_info.exported_cache
        # If the weights were updated meanwhile, either version may have made the entries, so they
        # are not sent.
        if (
            entries
            and not room.settled.done()
            and self._engine.num_weight_updates == updates_before
        ):
            header = {
                "layout": layout,
                "prompt": wire.prompt_hash(engine_request.prompt),
                "adapter": adapter and adapter.digest,
                "windows": True,
                "head": self._layout.head,
                "first_tokens": [
                    [out.token_ids[0], out.logprobs and list(out.logprobs)] for out in outputs
                ],
            }
            room.payload = _KVPayload(header, len(engine_request.prompt), entries)
            room.settled.set_result(None)
            if not room.wanted.done():
                loop = asyncio.get_running_loop()
                room.expiry = loop.call_later(calls.STALL_SECONDS, self._close, room)
        return outputs

    async def _reserve(self, room: _Room, size: int) -> None:
        """Wait until either budget grants `size` bytes, or until decode has given up."""
        for budget, or_until in ((self._for_any, [room.wanted]), (self._for_wanted, [])):
            if room.settled.done():
                return
            room.share = share = budget.ask(size)
            futures = [share.granted, room.settled, *or_until]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if share.granted.done():
                return
            share.release()

    async def _fetch(self, _: Any, context: Any) -> None:
        await send(context, wire.HEARTBEAT)
        fetch_request = await wire.receive_json(context, format=int, room=int, request_id=str)
        if fetch_request["format"] != wire.FORMAT:
            raise wire.mismatched(
                f"they speak transfer formats {wire.FORMAT} and {fetch_request['format']}. "
                "Install the same version on both"
            )
        room = self._room(fetch_request["room"], fetch_request["request_id"])
        if room.wanted.done():
            raise _taken(room)
        room.wanted.set_result(None)
        if room.expiry is not None:
            room.expiry.cancel()
        arrived_at = time.monotonic()
        try:
            await wire.beat_until(
                room.settled, context, lambda: self._check_can_finish(room, arrived_at)
            )
            if room.payload is None:
                raise CallError(grpc.StatusCode.NOT_FOUND, "The prefill ended without a result.")
            await self._hand_over(room.payload, context)
        finally:
            self._close(room)

    def _check_can_finish(self, room: _Room, arrived_at: float) -> None:
        if stuck := stuck_because(self._engine):
            raise CallError(grpc.StatusCode.UNAVAILABLE, stuck)
        if not room.has_prefill:
            self._calls.check_serving()
            if time.monotonic() - arrived_at > calls.STALL_SECONDS:
                details = f"No prefill request came within {calls.STALL_SECONDS:g} seconds."
                raise CallError(grpc.StatusCode.NOT_FOUND, details)

    async def _hand_over(self, payload: _KVPayload, context: Any) -> None:
        await wire.send_json(context, **payload.header)
        wanted = await wire.receive_json(context, first_page=int)
        first_page, head = wanted["first_page"], wanted.get("head") is True
        if not 0 <= first_page < pages_for(payload.prompt_tokens):
            raise wire.broken(f"the prompt has no page {first_page}")
        sizes_of = partial(self._layout.sizes, payload.prompt_tokens, first_page, head=head)
        if (sizes := sizes_of()) != sizes_of(windows=wanted.get("windows") is True):
            # With this code an older decode worker computes the prompt itself.
            raise CallError(
                grpc.StatusCode.OUT_OF_RANGE,
                "Only the last window of the sliding-window layers is kept. Upgrade the decode "
                "worker.",
            )
        tails = (entry[-size:] for entry, size in zip(payload.entries, sizes, strict=False))
        for piece in wire.pieces(tails):
            await send(context, piece)

    def _room(self, number: int, request_id: str) -> _Room:
        # The router draws numbers at random and does not check them, so the id is part of the key.
        key = (number, request_id)
        if key not in self._rooms:
            self._calls.check_serving()
            if len(self._rooms) >= 2 * self._calls.limit:
                raise QueueFullError(
                    f"{len(self._rooms):,} transfers wait for their peer. Try again later, or "
                    "raise max_waiting."
                )
            self._rooms[key] = _Room(key)
        return self._rooms[key]

    def _close(self, room: _Room) -> None:
        if self._rooms.get(room.key) is room:
            del self._rooms[room.key]
        room.payload = None
        if room.share is not None:
            room.share.release()
        if room.expiry is not None:
            room.expiry.cancel()
        if not room.settled.done():
            room.settled.set_result(None)


def _taken(room: _Room) -> CallError:
    details = f"Room {room.key[0]} is already in use for request {room.key[1]!r}."
    return CallError(grpc.StatusCode.ALREADY_EXISTS, details)
