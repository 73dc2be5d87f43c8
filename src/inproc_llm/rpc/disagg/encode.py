"""The encode worker: keeps an image in a room, and runs the tower if prefill needs its vectors."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

import grpc
import torch
from smg_grpc_proto.generated import tokenspeed_encoder_pb2

from ...engine.types import PromptImage
from ...errors import InvalidRequestError
from ...frontend.runtime import Runtime
from .. import images
from ..calls import Calls, send
from ..protocols import CallError, bind, status_of
from ..requests import Generation
from . import image_wire, wire
from .base import DisaggRole
from .budget import Budget
from .rooms import Room, Rooms
from .wire import Bootstrap

ENCODER = tokenspeed_encoder_pb2.DESCRIPTOR.services_by_name["TokenSpeedEncoder"]
# An Encode call has an id of its own, which prefill is not told. Its room has 63 random bits.
_NO_ID = ""
_REMEMBERED_ROOMS = 4096
_SPENT: tuple[grpc.StatusCode, str] = (
    grpc.StatusCode.NOT_FOUND,
    "An earlier attempt at this request closed the image's room, and then failed. The router's log "
    "says why. Send the request again.",
)


@dataclass(frozen=True)
class _Offer:
    image: PromptImage
    content_hash: bytes


class EncodeRole(DisaggRole):
    """The encode role. It never waits for memory, so it cannot be part of a deadlock.

    An image's pixels arrive with the call, and waiting would only pile up more of them. So an image
    beyond the budget is refused, and prefill is told why.
    """

    def __init__(self, runtime: Runtime, calls: Calls) -> None:
        super().__init__(runtime, calls)
        if runtime.vision is None:
            raise InvalidRequestError(
                f"role='encode' needs a model that sees images. {runtime.info.why_no_images}"
            )
        self._rooms: Rooms[_Offer] = Rooms(wire.VECTORS, self._engine, calls)
        self._budget = Budget(images.MAX_HELD_BYTES)
        # The rooms that prefill has left, each with its answer to a later fetch. An Encode call may
        # come after that, and so may the router's retry, which does not send the image again.
        self._left: dict[int, tuple[grpc.StatusCode, str]] = {}

    @property
    def transfers(self) -> int:
        return len(self._rooms)

    @property
    def held_bytes(self) -> int:
        return self._budget.used

    def metrics(self) -> dict[str, Any]:
        return {"mode": "encode"}

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [bind(ENCODER, {"Encode": self._encode}), wire.VECTORS.handler(self._fetch)]

    async def close(self) -> None:
        for room in self._rooms:
            self._rooms.close(room)

    async def generate(self, generation: Generation, bootstrap: Bootstrap, context: Any) -> None:
        details = "This worker has role='encode', and was sent one half of a prefill/decode pair."
        raise CallError(grpc.StatusCode.FAILED_PRECONDITION, details)

    async def _encode(self, request: Any, context: Any) -> Any:
        if len(request.items) != 1 or len(request.mm_inputs.items) != 1:
            raise InvalidRequestError(
                f"Encode takes one image and one room, not {len(request.mm_inputs.items):,} and "
                f"{len(request.items):,}."
            )
        if (number := request.items[0].bootstrap_room) not in self._left:
            room = self._rooms.claim(number, _NO_ID)
            try:
                async with self._calls.open(request.request_id):
                    await self._fill(room, request)
            except BaseException as error:
                # The router only logs this call's failure. The client hears of it from prefill.
                if isinstance(error, Exception):
                    room.refusal = status_of(error)
                if room.share is not None:
                    room.share.release()
                raise
            finally:
                if not room.settled.done():
                    self._rooms.settle(room)
        return tokenspeed_encoder_pb2.EncodeResponse(accepted=True)

    async def _fill(self, room: Room[_Offer], request: Any) -> None:
        self._check_awake()
        (item,) = request.mm_inputs.items
        num_rows = min(sum(run.length for run in item.placeholders), self._engine.sizes.max_context)
        size = await asyncio.to_thread(item.ByteSize)
        if room.settled.done():  # Prefill has given up.
            return
        room.share = self._budget.take(size + image_wire.most_bytes(self._runtime, num_rows))
        read, _ = await asyncio.to_thread(images.read_images, self._runtime, request, None)
        if not read:
            raise InvalidRequestError("mm_inputs: encoder_input is missing.")
        if read[0].num_rows > num_rows:
            raise InvalidRequestError(
                f"The image has {read[0].num_rows:,} placeholders, and max_context is {num_rows:,}."
            )
        await self._calls.wait_for_turn()
        if not room.settled.done():
            room.payload = _Offer(read[0], item.content_hash)

    async def _fetch(self, _: Any, context: Any) -> None:
        asked = await self._rooms.greet(context)
        if (number := asked["room"]) in self._left:
            raise CallError(*self._left[number])
        answer = _SPENT
        try:
            async with self._rooms.fetch(asked, context) as offer:
                await self._hand_over(offer, context)
        except CallError as error:
            answer = error.code, str(error)
            raise
        finally:
            self._left[number] = answer
            if len(self._left) > _REMEMBERED_ROOMS:
                del self._left[next(iter(self._left))]

    async def _hand_over(self, offer: _Offer, context: Any) -> None:
        updates_before = self._engine.num_weight_updates
        describing = asyncio.ensure_future(asyncio.to_thread(image_wire.tower, self._runtime))
        await wire.beat_until(describing, context)
        await wire.send_json(
            context,
            layout=describing.result(),
            image=image_wire.describe(offer.image),
            content_hash=offer.content_hash.hex(),
        )
        # Prefill ends the call instead if the image lies within its prefix hit.
        await wire.receive_json(context, vectors=bool)
        encoding = asyncio.wrap_future(self._engine.encode_image(offer.image))
        try:
            await wire.beat_until(encoding, context, self._rooms.check_not_stuck)
        finally:
            encoding.cancel()
        vectors = encoding.result()
        if self._engine.num_weight_updates != updates_before:
            raise CallError(grpc.StatusCode.ABORTED, "The weights were replaced meanwhile.")
        data = await asyncio.to_thread(lambda: vectors.reshape(-1).view(torch.uint8).numpy().data)
        await wire.send_json(context, dtype=str(vectors.dtype))
        for piece in wire.pieces([data]):
            await send(context, piece)
