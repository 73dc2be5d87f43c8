"""The decode worker: fetches a prompt's cache and first token, and generates the rest."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import reprlib
import time
from functools import partial
from typing import Any

import grpc

from ...engine.types import (
    EngineOutput,
    EngineRequest,
    FinishInfo,
    PromptImage,
    RawLogprob,
    RemotePrefill,
)
from ...frontend.runtime import Runtime
from ..calls import Calls
from ..config import WorkerConfig
from ..images import placeholder_id
from ..protocols import CallError
from ..requests import Generation
from ..responses import Responder
from . import image_wire, wire
from .base import DisaggRole
from .budget import Budget, Share
from .peers import Peers
from .wire import Bootstrap, KVLayout

# When prefill fails or its client leaves, the router aborts the decode request too. Decode waits
# this long for that abort before it falls back, so that it runs no prompt that nobody wants.
_ABORT_SECONDS = 0.25


class DecodeRole(DisaggRole):
    """The decode role: a request enters the engine only once its whole KV transfer has arrived.

    Host memory for the transfer is reserved only after prefill has finished, and is released when
    the engine admits the request. So no memory is held while a request waits in a peer's queue.

    Decode has no pixels. It learns a prompt's images from the transfer, and cannot run it instead.
    """

    def __init__(self, runtime: Runtime, calls: Calls, config: WorkerConfig) -> None:
        super().__init__(runtime, calls)
        self._peers = Peers(wire.CACHE, config.prefill_hosts, config)
        self._placeholder = placeholder_id(runtime)
        self._layout = KVLayout(runtime)
        self._budget = Budget(self._layout.budget_bytes)
        self._fetching = 0
        self._fetched = self._fetched_bytes = 0
        self._fetch_seconds = 0.0

    @property
    def transfers(self) -> int:
        return self._fetching

    @property
    def held_bytes(self) -> int:
        return self._budget.used

    def metrics(self) -> dict[str, Any]:
        return {
            "mode": "decode",
            "decode_transfer_queue_reqs": self._fetching,
            "kv_transfer_speed_gb_s": self._fetched_bytes / 1e9 / (self._fetch_seconds or 1),
            "kv_transfer_latency_ms": 1e3 * self._fetch_seconds / (self._fetched or 1),
        }

    async def close(self) -> None:
        await self._peers.close()

    async def generate(self, generation: Generation, bootstrap: Bootstrap, context: Any) -> None:
        target = self._peers.target(bootstrap)
        # The prefill worker reports the prompt's logprobs and hidden states, so decode skips them.
        engine_request = dataclasses.replace(
            generation.engine_request,
            sampling=dataclasses.replace(generation.engine_request.sampling, prompt_logprobs=None),
            inspect_from=len(generation.engine_request.prompt),
        )
        generation = dataclasses.replace(generation, engine_request=engine_request)
        responder = Responder(generation)
        await self._accept(generation, context)
        if engine_request.sampling.max_tokens == 0:
            nothing = FinishInfo("length", None, 0, 0, 0, 0.0, 0.0, None, None)
            await responder.send(
                [EngineOutput(n, [], None, nothing) for n in range(engine_request.sampling.n)],
                context,
            )
            return
        with contextlib.ExitStack() as cleanup:
            self._fetching += 1
            try:
                engine_request = await self._fetch_or_fall_back(
                    target, bootstrap.room, generation, cleanup
                )
            finally:
                self._fetching -= 1
            await responder.relay(self._engine.submit(engine_request), context)

    async def _fetch_or_fall_back(
        self, target: str, room: int, generation: Generation, cleanup: contextlib.ExitStack
    ) -> EngineRequest:
        try:
            async with self._peers.fetch(target, room, generation.id, images=True) as call:
                return await self._fetch(call, generation, cleanup)
        except CallError as error:
            if error.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise
            reason = f"{target} gave {error.code.name}: {error}"
        cleanup.close()
        await asyncio.sleep(_ABORT_SECONDS)
        engine_request = generation.engine_request
        # On the SGLang service, only the ids show that the prompt may have images.
        if self._placeholder in engine_request.prompt and not engine_request.images:
            raise CallError(
                grpc.StatusCode.UNAVAILABLE,
                "The prompt's transfer failed, and a decode worker cannot run a prompt with images "
                f"itself, for want of their pixels. {reason}",
            )
        self._engine.note_failed_transfer(reason)
        return engine_request

    async def _fetch(
        self, call: Any, generation: Generation, cleanup: contextlib.ExitStack
    ) -> EngineRequest:
        header = await wire.receive_json(call, layout=dict, prompt=str, first_tokens=list)
        engine_request = generation.engine_request
        engine, prompt, adapter = self._engine, engine_request.prompt, engine_request.adapter
        weights_id, updates_before = engine.weights_id, engine.num_weight_updates
        wire.CACHE.check_same(header["layout"], self._layout.describe(adapter))
        if header["prompt"] != wire.prompt_hash(prompt):
            raise wire.CACHE.mismatched("they were sent different prompts for one room")
        images = await self._images(header, generation, call)
        # An adapter cannot be replaced on both workers at the same instant, so this is a fallback.
        if adapter is not None and header.get("adapter") != adapter.digest:
            raise CallError(
                grpc.StatusCode.ABORTED, f"It has another version of the adapter {adapter.name!r}."
            )
        first_tokens = _first_tokens(
            header["first_tokens"], engine_request, self._engine.vocab_size
        )
        # An older prefill worker sends every page of the sliding-window layers, and no head's.
        agreed = {
            "windows": header.get("windows") is True,
            "head": header.get("head") == self._layout.head,
        }
        # Reserve memory for the whole prompt. Pages of the local prefix hit are not fetched, but
        # they are copied to host memory too if they are evicted before the request is admitted.
        share = self._budget.ask(sum(self._layout.sizes(len(prompt), windows=agreed["windows"])))
        cleanup.callback(share.release)
        await wire.beat_until(share.granted, call)
        lookup = asyncio.wrap_future(engine.find_local_prefix(prompt, adapter, images))
        cleanup.callback(lookup.cancel)
        await wire.beat_until(lookup, call)
        local_hit = lookup.result()

        started, first_page = time.monotonic(), len(local_hit.pages)
        sizes = self._layout.sizes(len(prompt), first_page, **agreed)
        await wire.send_json(call, first_page=first_page, **agreed)
        entries = await wire.receive_entries(call, sizes)
        self._fetched += 1
        self._fetched_bytes += sum(sizes)
        self._fetch_seconds += time.monotonic() - started

        def is_current() -> bool:
            # An update of the tower alone leaves the decoder's id as it is.
            updated = engine.num_weight_updates != updates_before
            return engine.weights_id == weights_id and not (images and updated)

        on_spent = partial(_release_threadsafe, asyncio.get_running_loop(), share)
        remote_prefill = RemotePrefill(local_hit, entries, first_tokens, is_current, on_spent)
        return dataclasses.replace(engine_request, remote_prefill=remote_prefill, images=images)

    async def _images(
        self, header: dict[str, Any], generation: Generation, call: Any
    ) -> tuple[PromptImage, ...]:
        """The images with which prefill ran the prompt. An older prefill worker takes none."""
        described, request = header.get("images", []), generation.engine_request
        if type(described) is not list:
            raise wire.broken("its images are no list")
        images = tuple(map(image_wire.read, described))
        told = [image.spans for image in generation.absent_images or request.images]
        if told and told != [image.spans for image in images]:
            raise wire.CACHE.mismatched("they were sent different images for one room")
        if images:
            tower = asyncio.ensure_future(asyncio.to_thread(image_wire.tower, self._runtime))
            await wire.beat_until(tower, call)
            wire.CACHE.check_same(header["layout"], tower.result())
            self._engine.check_fits(dataclasses.replace(request, images=images))
        return images


def _release_threadsafe(loop: asyncio.AbstractEventLoop, share: Share) -> None:
    with contextlib.suppress(RuntimeError):  # The server has stopped.
        loop.call_soon_threadsafe(share.release)


def _first_tokens(
    sent: list[Any], engine_request: EngineRequest, vocab_size: int
) -> list[tuple[int, RawLogprob | None]]:
    """Each sample's `[token, None]`, or `[token, [[ids, logprobs]]]` if logprobs were asked for."""
    top = engine_request.sampling.logprobs

    def are_ids(*values: Any) -> bool:
        return all(type(value) is int and 0 <= value < vocab_size for value in values)

    def read(sample: Any) -> tuple[int, RawLogprob | None]:
        match sample:
            case [token, None] if top is None and are_ids(token):
                return token, None
            case [token, [[list(ids), list(values)]]] if (
                len(ids) - 1 == len(values) - 1 == top
                and are_ids(token, *ids)
                and all(type(value) is float for value in values)
            ):
                return token, RawLogprob(ids, values)
        raise wire.broken(f"the first token {reprlib.repr(sample)} does not fit the request")

    if len(sent) != engine_request.sampling.n:
        raise wire.broken(f"it has {len(sent)} first tokens for n={engine_request.sampling.n}")
    return list(map(read, sent))
