"""The scheduler service's methods, the same for both protocols."""

from __future__ import annotations

import asyncio
import hashlib
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from smg_grpc_proto.generated import common_pb2

from ..engine.channel import Channel
from ..runtime import Runtime
from ..scoring import embed_ids
from .calls import Calls, send
from .config import WorkerConfig
from .identity import Identity
from .kv_events import KvEvents
from .protocols import CallError, bind, load_protocol
from .requests import Generation, is_quick, read_generate, refuse_unsupported
from .responses import Responder
from .status import Status

_ZIP_PIECE_BYTES = 1 << 20


class Service:
    """It translates, and the engine decides. Everything here runs on the server's event loop."""

    def __init__(self, runtime: Runtime, config: WorkerConfig) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._protocol = load_protocol(config.protocol)
        self._identity = Identity(runtime, config.served_name)
        limit = self._engine.sizes.step.sequences + runtime.settings.max_waiting
        self.calls = Calls(limit, config.requests_per_second)
        self._status = Status(runtime, config, self._protocol, self.calls)
        self._health = health_pb2.DESCRIPTOR.services_by_name["Health"]
        self.names = [self._protocol.service.full_name, self._health.full_name]

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        status = self._status
        methods = {
            "Generate": self.generate,
            "Embed": self.embed,
            "Abort": self.abort,
            "FlushCache": self.flush_cache,
            "GetModelInfo": self.model_info,
            "GetTokenizer": self.tokenizer,
            "HealthCheck": status.health_check,
            "GetServerInfo": status.server_info,
            "GetLoads": status.loads,
            "SubscribeKvEvents": KvEvents(self._engine, self.calls).subscribe,
        }
        return [
            bind(self._protocol.service, methods),
            bind(self._health, {"Check": status.check, "Watch": status.watch}),
        ]

    @property
    def idle(self) -> bool:
        return not self.calls.count

    async def close(self) -> None:
        self._identity.close()

    async def generate(self, request: Any, context: Any) -> None:
        async with self.calls.open(request.request_id):
            if request.HasField(self._protocol.bootstrap_field):
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "No role.")
            generation = await self._read(request)
            await self.calls.wait_for_turn()
            await self._relay(self._engine.submit(generation.job), generation, context)

    async def embed(self, request: Any, context: Any) -> Any:
        async with self.calls.open(request.request_id):
            refuse_unsupported(request)
            ids = list(request.tokenized.input_ids)
            await self.calls.wait_for_turn()
            vector = await embed_ids(self._runtime, ids)
        return self._protocol.build(
            "EmbedResponse",
            embedding=vector.tolist(),
            embedding_dim=len(vector),
            prompt_tokens=len(ids),
        )

    async def abort(self, request: Any, context: Any) -> Any:
        count = self.calls.abort(request.request_id)
        return self._protocol.build("AbortResponse", success=True, message=f"Aborted {count}.")

    async def flush_cache(self, request: Any, context: Any) -> Any:
        # Running requests keep their pages, so there is no need to wait for them.
        await asyncio.wrap_future(self._engine.call(lambda loop: loop.pool.forget_prefixes()))
        return common_pb2.FlushCacheResponse(success=True, message="The prefix cache is empty.")

    async def model_info(self, request: Any, context: Any) -> Any:
        fields = await asyncio.to_thread(self._identity.model_info)
        return self._protocol.build("GetModelInfoResponse", **fields)

    async def tokenizer(self, request: Any, context: Any) -> None:
        bundle = await asyncio.to_thread(self._identity.tokenizer_zip)
        for start in range(0, len(bundle), _ZIP_PIECE_BYTES):
            end = start + _ZIP_PIECE_BYTES
            sha256 = hashlib.sha256(bundle).hexdigest() if end >= len(bundle) else ""
            await send(context, common_pb2.GetTokenizerChunk(data=bundle[start:end], sha256=sha256))

    async def _read(self, request: Any) -> Generation:
        if is_quick(request):
            return read_generate(self._runtime, request)
        return await asyncio.to_thread(read_generate, self._runtime, request)

    async def _relay(self, channel: Channel, generation: Generation, context: Any) -> None:
        responder = Responder(self._protocol, generation)
        try:
            # Only now: once the router has headers, it reports an error to a stream as a success.
            await context.send_initial_metadata(())
            while not responder.finished:
                for response in responder.responses(await channel.receive()):
                    await send(context, response)
        finally:
            channel.abort()
