"""The prefill worker's side of encode mode: pulling images' vectors from encode workers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
import torch

from ...engine.limits import PAGE_SIZE
from ...engine.types import EngineRequest, PromptImage
from ...errors import InvalidRequestError
from ...frontend.runtime import Runtime
from ..config import WorkerConfig
from ..images import AbsentImage
from ..protocols import CallError
from ..requests import Generation
from . import image_wire, wire
from .budget import Budget
from .peers import Peers
from .wire import Bootstrap

# These say what is wrong with the request or the fleet. Any other failure may pass.
_KEPT_CODES = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class _Pull:
    """One image's Fetch call. It learns the digest at once, and stays open for the vectors."""

    def __init__(
        self, runtime: Runtime, peers: Peers, absent: AbsentImage, bootstrap: Bootstrap
    ) -> None:
        self._runtime = runtime
        self._peers = peers
        self._absent = absent
        self._room = bootstrap.room
        self._target = peers.target(bootstrap)

    def start(self, tower: dict[str, str]) -> asyncio.Task[PromptImage]:
        loop = asyncio.get_running_loop()
        self._described: asyncio.Future[PromptImage] = loop.create_future()
        self._wanted: asyncio.Future[None] = loop.create_future()
        self._task = asyncio.ensure_future(self._run(tower))
        return self._task

    async def described(self) -> PromptImage:
        await asyncio.wait([self._described, self._task], return_when=asyncio.FIRST_COMPLETED)
        return (self._described if self._described.done() else self._task).result()

    async def encoded(self) -> PromptImage:
        if not self._wanted.done():
            self._wanted.set_result(None)
        return await self._task

    async def _run(self, tower: dict[str, str]) -> PromptImage:
        try:
            async with self._peers.fetch(self._target, self._room, "") as call:
                image = await self._receive_header(call, tower)
                self._described.set_result(image)
                await wire.beat_until(self._wanted, call)
                await wire.send_json(call, vectors=True)
                return dataclasses.replace(image, vectors=await self._receive_vectors(call))
        except CallError as error:
            raise CallError(
                error.code if error.code in _KEPT_CODES else grpc.StatusCode.UNAVAILABLE,
                f"An image could not be fetched from the encode worker {self._target}: {error}",
            ) from None

    async def _receive_header(self, call: Any, tower: dict[str, str]) -> PromptImage:
        header = await wire.receive_json(call, layout=dict, image=list, content_hash=str)
        wire.VECTORS.check_same(header["layout"], tower)
        image, absent = image_wire.read(header["image"]), self._absent
        if (image.num_rows, header["content_hash"]) != (absent.num_rows, absent.content_hash.hex()):
            raise wire.VECTORS.mismatched("they were sent different images for one room")
        # Vectors that cross a weight update must not be taken for the new tower's.
        digest = hashlib.sha256(tower["vision tower"].encode() + image.digest).digest()
        return PromptImage(digest, absent.spans, image.grid)

    async def _receive_vectors(self, call: Any) -> torch.Tensor:
        name = (await wire.receive_json(call, dtype=str))["dtype"]
        if (dtype := image_wire.VECTOR_DTYPES.get(name)) is None:
            raise wire.broken(f"its vectors are in {name:.80}")
        shape = image_wire.vector_shape(self._runtime, self._absent.num_rows)
        (data,) = await wire.receive_entries(call, [math.prod(shape) * dtype.itemsize])
        return torch.frombuffer(data, dtype=dtype).view(shape)


class RemoteImages:
    """The images of one request, which wait in encode workers' rooms."""

    def __init__(self, runtime: Runtime, budget: Budget, pulls: Sequence[_Pull]) -> None:
        self._runtime = runtime
        self._budget = budget
        self._pulls = pulls
        self.tower: dict[str, str] = {}
        """Once connected, the facts of the tower that makes the vectors."""

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[PromptImage, ...]]:
        """The images without their vectors. Leaving ends the calls, and so closes the rooms."""
        self.tower = await asyncio.to_thread(image_wire.tower, self._runtime)
        tasks = [pull.start(self.tower) for pull in self._pulls]
        try:
            yield tuple([await pull.described() for pull in self._pulls])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def reserve(self, request: EngineRequest) -> AsyncIterator[None]:
        """Hold memory for all the vectors, so that a request never waits for more than it has."""
        num_rows = sum(image.num_rows for image in request.images)
        share = self._budget.ask(image_wire.most_bytes(self._runtime, num_rows))
        try:
            await asyncio.wait([share.granted])
            yield
        finally:
            share.release()

    async def with_vectors(self, request: EngineRequest, *, skip_cached: bool) -> EngineRequest:
        cached = 0
        if skip_cached:
            find = self._runtime.engine.find_local_prefix
            hit = await asyncio.wrap_future(find(request.prompt, request.adapter, request.images))
            cached = len(hit.pages) * PAGE_SIZE
        found = await asyncio.gather(
            *(
                pull.described() if image.spans[-1].stop <= cached else pull.encoded()
                for pull, image in zip(self._pulls, request.images, strict=True)
            )
        )
        return dataclasses.replace(request, images=tuple(found))


class Encoders:
    """A prefill worker's connections to encode workers, and its budget for their vectors."""

    def __init__(self, runtime: Runtime, config: WorkerConfig) -> None:
        self._runtime = runtime
        self._peers = Peers(wire.VECTORS, config.encode_hosts, config)
        self.budget = Budget(wire.MAX_BUDGET_BYTES)

    def images_of(self, generation: Generation) -> RemoteImages | None:
        """Check where a request's absent images are, without dialling. None if it has none."""
        absent, rooms = generation.absent_images, generation.encode_rooms
        if sorted(room.item_index for room in rooms) != list(range(len(absent))):
            raise InvalidRequestError(
                f"mm_inputs has {len(absent):,} images without encoder_input, and "
                "encode_bootstrap_info must have one room for each."
            )
        pulls = [
            _Pull(self._runtime, self._peers, absent[room.item_index], Bootstrap.of(room))
            for room in sorted(rooms, key=lambda room: room.item_index)
        ]
        return RemoteImages(self._runtime, self.budget, pulls) if pulls else None

    async def close(self) -> None:
        await self._peers.close()
