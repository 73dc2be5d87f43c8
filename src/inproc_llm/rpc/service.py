"""The scheduler service's methods, the same for both protocols."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from smg_grpc_proto.generated import common_pb2

from ..batch.classification import classify
from ..batch.scoring import PromptReader, embed_ids
from ..engine.types import PromptImage
from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from . import images
from .calls import Calls, send
from .config import WorkerConfig
from .disagg.base import DisaggRole
from .disagg.budget import Budget
from .disagg.decode import DecodeRole
from .disagg.encode import ENCODER, EncodeRole
from .disagg.prefill import PrefillRole
from .disagg.wire import Bootstrap
from .kv_events import KVEvents
from .loras import WorkerLoras
from .model_info import ModelInfoExporter
from .protocols import CallError, bind, load_protocol
from .requests import Generation, is_quick, read_generate, refuse_unsupported
from .responses import Responder
from .status import Status

_ZIP_PIECE_BYTES = 1 << 20
_SILENT_SECONDS = 1.0


class Service:
    """The gRPC handlers, which translate between the router's messages and the engine.

    Everything here runs on the server's event loop.
    """

    def __init__(self, runtime: Runtime, config: WorkerConfig) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._protocol = load_protocol(config.protocol)
        self._exporter = ModelInfoExporter(runtime, config.served_name, config.reasoning_parser)
        self._reasoning_parser, self._lora = config.reasoning_parser, config.lora
        self._loras = WorkerLoras(self._engine, config, self._protocol)
        limit = self._engine.sizes.step.max_num_seqs + runtime.settings.max_waiting
        self.calls = Calls(limit, config.requests_per_second)
        self._image_budget = Budget(images.MAX_HELD_BYTES)
        self._role: DisaggRole | None = None
        if config.role == "prefill":
            self._role = PrefillRole(runtime, self.calls, config)
        elif config.role == "decode":
            self._role = DecodeRole(runtime, self.calls, config)
        elif config.role == "encode":
            self._role = EncodeRole(runtime, self.calls)
        self._status = Status(runtime, config, self._protocol, self.calls, self._role)
        self._health = health_pb2.DESCRIPTOR.services_by_name["Health"]
        self.names = [self._protocol.service.full_name, self._health.full_name]
        if config.role == "encode":
            self.names.append(ENCODER.full_name)

    def prepare(self) -> None:
        """Export the tokenizer before the port opens, since the router does not wait for long."""
        # Only a tokenizer with this back end has the file that the router reads.
        if hasattr(self._runtime.tokenizer, "backend_tokenizer"):
            self._exporter.model_info()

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
            "SubscribeKvEvents": KVEvents(self._runtime, self.calls, self._loras).subscribe,
            "LoadLoRAAdapter": self._loras.load,
            "UnloadLoRAAdapter": self._loras.unload,
            "ListLoadedLoRAAdapters": self._loras.list_loaded,
        }
        return [
            bind(self._protocol.service, methods),
            bind(self._health, {"Check": status.check, "Watch": status.watch}),
            *(self._role.handlers() if self._role else ()),
        ]

    @property
    def idle(self) -> bool:
        return not (self.calls.count or (self._role and self._role.transfers))

    async def close(self) -> None:
        self._exporter.close()
        if self._role is not None:
            await self._role.close()

    async def generate(self, request: Any, context: Any) -> None:
        async with self._open(request):
            pairing = self._role_for(request)
            self._check_encode_rooms(request, is_paired=pairing is not None)
            if pairing is not None:
                role, bootstrap = pairing
                generation = await self._read_without_silence(request, context)
                await role.generate(generation, bootstrap, context)
                return
            generation = await self._read(request)
            if generation.absent_images:
                raise InvalidRequestError(
                    "mm_inputs: encoder_input is missing, and the request is not part of a pair."
                )
            await self.calls.wait_for_turn()
            # Headers come after every check: once the router has them, it answers with HTTP 200.
            output_queue = self._engine.submit(generation.engine_request)
            await Responder(generation).relay(output_queue, context, send_headers=True)

    async def embed(self, request: Any, context: Any) -> Any:
        async with self._open(request):
            refuse_unsupported(request)
            ids = list(request.tokenized.input_ids)
            sent: tuple[PromptImage, ...] = ()
            reader = PromptReader(self._runtime, self._lora, None)
            if images.has_images(request):
                if self._runtime.info.score_head is not None:
                    raise InvalidRequestError("mm_inputs is set, but a classifier takes no images.")
                sent, _ = await asyncio.to_thread(
                    images.read_images, self._runtime, request, ids, reader.adapter
                )
            await self.calls.wait_for_turn()
            if self._runtime.info.score_head is None:
                vector = await embed_ids(self._runtime, ids, adapter=reader.adapter, images=sent)
            else:  # The router's /v1/classify takes this call's answer for the logits.
                (vector,) = await classify(reader, [ids])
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
        await asyncio.wrap_future(self._engine.reset_prefix_cache())
        return common_pb2.FlushCacheResponse(success=True, message="The prefix cache is empty.")

    async def model_info(self, request: Any, context: Any) -> Any:
        fields = await asyncio.to_thread(self._exporter.model_info)
        return self._protocol.build("GetModelInfoResponse", **fields)

    async def tokenizer(self, request: Any, context: Any) -> None:
        bundle = await asyncio.to_thread(self._exporter.tokenizer_zip)
        for start in range(0, len(bundle), _ZIP_PIECE_BYTES):
            end = start + _ZIP_PIECE_BYTES
            sha256 = hashlib.sha256(bundle).hexdigest() if end >= len(bundle) else ""
            await send(context, common_pb2.GetTokenizerChunk(data=bundle[start:end], sha256=sha256))

    @contextlib.asynccontextmanager
    async def _open(self, request: Any) -> AsyncIterator[None]:
        """Track a call, and count its images, which stay in memory until it ends."""
        async with self.calls.open(request.request_id):
            with contextlib.ExitStack() as cleanup:
                if images.has_images(request):
                    self._exporter.check_takes_images()
                    size = await asyncio.to_thread(request.mm_inputs.ByteSize)
                    cleanup.callback(self._image_budget.take(size).release)
                yield

    def _check_encode_rooms(self, request: Any, *, is_paired: bool) -> None:
        rooms = getattr(request, "encode_bootstrap_info", None)
        if rooms and rooms.items and not (is_paired and isinstance(self._role, PrefillRole)):
            raise InvalidRequestError(
                "encode_bootstrap_info is set, but only the prefill worker of a pair fetches "
                "images from encode workers."
            )

    async def _read(self, request: Any) -> Generation:
        adapter = self._loras.for_request(request)
        read = partial(
            read_generate, self._runtime, self._protocol, request, self._reasoning_parser, adapter
        )
        return read() if is_quick(request) else await asyncio.to_thread(read)

    async def _read_without_silence(self, request: Any, context: Any) -> Generation:
        """Read a request, and send an empty chunk if that is slow.

        A grammar may take longer to compile than the router lets a worker pair stay silent.
        """
        reading = asyncio.ensure_future(self._read(request))
        try:
            await asyncio.wait([reading], timeout=_SILENT_SECONDS)
            if not reading.done():
                await send(context, self._protocol.empty_chunk(request.request_id))
            return await reading
        finally:
            reading.cancel()

    def _role_for(self, request: Any) -> tuple[DisaggRole, Bootstrap] | None:
        """The role and the bootstrap of a disaggregated request. None for an ordinary one."""
        field = self._protocol.bootstrap_field
        if not request.HasField(field):
            return None
        if self._role is None:
            raise CallError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"{field} is set, but this worker has no role. Serve it with role='prefill' or "
                "role='decode'.",
            )
        return self._role, Bootstrap.of(getattr(request, field))
