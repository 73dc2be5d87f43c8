"""The prefill worker: runs a prompt, and keeps its cache in a room until decode fetches it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from ...engine.image_encoder import ImageNotCachedError
from ...engine.limits import pages_for
from ...engine.types import EngineOutput, EngineRequest
from ...frontend.runtime import Runtime
from .. import calls
from ..calls import Calls, send
from ..config import WorkerConfig
from ..protocols import CallError
from ..requests import Generation
from ..responses import Responder
from . import image_wire, wire
from .base import DisaggRole
from .budget import Budget
from .encoders import Encoders, RemoteImages
from .rooms import Room, Rooms
from .wire import Bootstrap, KVLayout


@dataclass(frozen=True)
class _KVPayload:
    """A prompt's KV cache in host memory, with the header that decode checks it against."""

    header: dict[str, Any]
    prompt_tokens: int
    entries: list[memoryview]


class PrefillRole(DisaggRole):
    """The prefill role: runs a prompt once host memory is reserved for its KV payload.

    The memory comes from one of two budgets. One is kept for requests whose decode worker has
    already asked. Their payloads are always fetched, so that budget always drains, even when the
    other is full of payloads for peers that are late or dead.

    Memory for an encode worker's vectors is reserved last, and is repaid once the prompt has run.
    """

    def __init__(self, runtime: Runtime, calls: Calls, config: WorkerConfig) -> None:
        super().__init__(runtime, calls)
        self._rooms: Rooms[_KVPayload] = Rooms(wire.CACHE, self._engine, calls)
        self._encoders = Encoders(runtime, config)
        self._layout = KVLayout(runtime)
        self._for_any = Budget(self._layout.budget_bytes)
        self._for_wanted = Budget(self._layout.budget_bytes)

    @property
    def transfers(self) -> int:
        return len(self._rooms)

    @property
    def held_bytes(self) -> int:
        return self._for_any.used + self._for_wanted.used + self._encoders.budget.used

    def metrics(self) -> dict[str, Any]:
        ready = sum(room.payload is not None for room in self._rooms)
        return {
            "mode": "prefill",
            "prefill_prealloc_queue_reqs": len(self._rooms) - ready,
            "prefill_inflight_queue_reqs": ready,
        }

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [wire.CACHE.handler(self._fetch)]

    async def close(self) -> None:
        for room in self._rooms:
            self._rooms.close(room)
        await self._encoders.close()

    async def generate(self, generation: Generation, bootstrap: Bootstrap, context: Any) -> None:
        request, remote = generation.engine_request, self._encoders.images_of(generation)
        async with contextlib.AsyncExitStack() as cleanup:
            # With no tokens to make, decode has nothing to do, and fetches nothing.
            room = None
            if request.sampling.max_tokens != 0:
                room = self._rooms.claim(bootstrap.room, generation.id)
                cleanup.callback(self._close_if_empty, room)
            await self._accept(generation, context)
            # This comes before the encode workers' rooms are opened, which can be done only once.
            # If decode refuses the request, the router tries another pair with the same rooms.
            if room is not None and (request.images or remote is not None):
                await _meet_decode(room)
            if remote is not None:
                images = await cleanup.enter_async_context(remote.connect())
                request = dataclasses.replace(request, images=images)
            if room is None:
                outputs = await self._run(request, remote)
            else:
                outputs = await self._prefill(request, remote, room)
        await Responder(generation).send(outputs, context)

    def _close_if_empty(self, room: Room[_KVPayload]) -> None:
        """A finished payload stays for decode, even if the router cancels or aborts its call."""
        if room.payload is None:
            self._rooms.close(room)

    async def _prefill(
        self, engine_request: EngineRequest, remote: RemoteImages | None, room: Room[_KVPayload]
    ) -> list[EngineOutput]:
        await self._reserve(room, sum(self._layout.sizes(len(engine_request.prompt))))
        sampling = dataclasses.replace(engine_request.sampling, max_tokens=1)
        engine_request = dataclasses.replace(
            engine_request, sampling=sampling, exports_cache=not room.settled.done()
        )
        adapter = engine_request.adapter
        layout, updates_before = self._layout.describe(adapter), self._engine.num_weight_updates
        if remote is not None:  # This worker's own tower may have been updated since.
            layout |= remote.tower
        elif engine_request.images:
            layout |= await asyncio.to_thread(image_wire.tower, self._runtime)
        outputs = await self._run(engine_request, remote)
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
                "images": [image_wire.describe(image) for image in engine_request.images],
                "windows": True,
                "head": self._layout.head,
                "first_tokens": [
                    [out.token_ids[0], out.logprobs and list(out.logprobs)] for out in outputs
                ],
            }
            room.payload = _KVPayload(header, len(engine_request.prompt), entries)
            self._rooms.settle(room)
        return outputs

    async def _run(self, request: EngineRequest, remote: RemoteImages | None) -> list[EngineOutput]:
        if remote is None:
            return await self._outputs(request)
        async with remote.reserve(request):
            # The hit may be evicted before the request runs, or lack its recurrent state.
            with contextlib.suppress(ImageNotCachedError):
                return await self._outputs(await remote.with_vectors(request, skip_cached=True))
            return await self._outputs(await remote.with_vectors(request, skip_cached=False))

    async def _outputs(self, request: EngineRequest) -> list[EngineOutput]:
        output_queue = self._engine.submit(request)
        outputs: list[EngineOutput] = []
        while more := await output_queue.receive():
            outputs += more
        return outputs

    async def _reserve(self, room: Room[_KVPayload], size: int) -> None:
        """Wait until either budget grants `size` bytes, or until decode has given up."""
        for budget, or_until in ((self._for_any, [room.wanted]), (self._for_wanted, [])):
            if room.settled.done():
                return
            room.share = share = budget.ask(size)
            futures: list[asyncio.Future[Any]] = [share.granted, room.settled, *or_until]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if share.granted.done():
                return
            share.release()

    async def _fetch(self, _: Any, context: Any) -> None:
        async with self._rooms.fetch(await self._rooms.greet(context), context) as payload:
            await self._hand_over(payload, context)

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


async def _meet_decode(room: Room[_KVPayload]) -> None:
    """Wait for a decode worker that knows about images.

    An older one would take the placeholders for text, with or without the transfer. The router
    shows the client nothing until prefill is done, so failing here keeps that reply from it.
    """
    await asyncio.wait([room.wanted], timeout=calls.STALL_SECONDS)
    if not room.wanted.done():
        details = f"No decode worker asked for the prompt within {calls.STALL_SECONDS:g} seconds."
        raise CallError(grpc.StatusCode.UNAVAILABLE, details)
    if room.wanted.result().get("images") is not True:
        error = wire.CACHE.mismatched("the second knows nothing of images. Upgrade it")
        room.refusal = error.code, str(error)
        raise error
