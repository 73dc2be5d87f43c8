"""The two services that the router speaks, and how a handler is bound to one of their methods."""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf.message_factory import GetMessageClass

from ..engine.image_encoder import ImageNotCachedError
from ..errors import (
    EngineAsleepError,
    EngineClosedError,
    InvalidRequestError,
    LLMError,
    QueueFullError,
)

logger = logging.getLogger(__name__)

Handler: TypeAlias = Callable[[Any, Any], Awaitable[Any]]
"""Takes a request and its context. It returns the response, or writes a stream to the context."""

# A status travels in a header, and peers refuse headers beyond a few kilobytes.
_MAX_DETAIL_BYTES = 1500
_STATUS_OF = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineClosedError: grpc.StatusCode.UNAVAILABLE,
    EngineAsleepError: grpc.StatusCode.UNAVAILABLE,
    ImageNotCachedError: grpc.StatusCode.UNAVAILABLE,
    LLMError: grpc.StatusCode.INTERNAL,
}


class CallError(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Protocol:
    """One scheduler service: SGLang's or TokenSpeed's.

    `messages` is its generated module. The two services have mostly the same field names.
    """

    messages: Any
    service: Any
    """The service's descriptor."""
    bootstrap_field: str

    def build(self, name: str, **fields: Any) -> Any:
        """The message `name`, with those of `fields` that this protocol has."""
        message = getattr(self.messages, name)
        known = message.DESCRIPTOR.fields_by_name
        return message(**{key: value for key, value in fields.items() if key in known})

    def empty_chunk(self, request_id: str) -> Any:
        return self.messages.GenerateResponse(request_id=request_id, chunk={})


def load_protocol(name: str) -> Protocol:
    messages = importlib.import_module(f"smg_grpc_proto.generated.{name}_scheduler_pb2")
    (service,) = messages.DESCRIPTOR.services_by_name.values()
    bootstrap_field = "disaggregated_params" if name == "sglang" else "kv_bootstrap_info"
    return Protocol(messages, service, bootstrap_field)


def bind(service: Any, handlers: Mapping[str, Handler]) -> grpc.GenericRpcHandler:
    """Serve those of `handlers` that `service` has. Its other methods answer UNIMPLEMENTED."""
    bound = {}
    for method in service.methods:
        if method.name in handlers:
            streams = method.server_streaming
            wrap = (
                grpc.unary_stream_rpc_method_handler
                if streams
                else grpc.unary_unary_rpc_method_handler
            )
            bound[method.name] = wrap(
                with_status(handlers[method.name]),
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
    return grpc.method_handlers_generic_handler(service.full_name, bound)


def with_status(handler: Handler) -> Handler:
    """Turn a handler's exception into a status. Left alone it is UNKNOWN, which routers retry."""

    @functools.wraps(handler)
    async def guarded(request: Any, context: Any) -> Any:
        try:
            return await handler(request, context)
        except Exception as error:
            if context.done():  # The caller has gone.
                return None
            code, details = status_of(error)
        # Outside `except`, so that a peer that does not read keeps none of the handler's frames.
        await context.abort(code, details.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore"))
        return None

    return guarded


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, CallError):
        return error.code, str(error)
    for kind, code in _STATUS_OF.items():
        if isinstance(error, kind):
            return code, str(error)
    logger.error("A call failed.", exc_info=error)
    return grpc.StatusCode.INTERNAL, f"The worker failed: {error!r}"
