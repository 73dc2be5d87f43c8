"""From a request's method and path to its endpoint, and from an error to a status."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ..errors import InvalidRequestError
from .backend import Backend
from .chat import create_chat_completion
from .completions import create_completion
from .embeddings import create_embeddings
from .errors import Failure, RefusalError
from .events import EventStream
from .fields import Json, given
from .responses import create_response

Answer: TypeAlias = Json | EventStream | Failure

_ENDPOINTS: dict[str, Callable[[Backend, Json], Awaitable[Json | EventStream]]] = {
    "/v1/chat/completions": create_chat_completion,
    "/v1/completions": create_completion,
    "/v1/responses": create_response,
    "/v1/embeddings": create_embeddings,
}
_MODELS = "/v1/models"


async def answer(backend: Backend, method: str, path: str, content: bytes) -> Answer:
    """Of all errors, only a timeout is raised."""
    try:
        if method == "POST" and path in _ENDPOINTS:
            return await _ENDPOINTS[path](backend, _fields(content))
        if method == "GET" and path == _MODELS:
            return backend.list_models()
        if method == "GET" and path.startswith(f"{_MODELS}/"):
            return backend.describe_model(path.removeprefix(f"{_MODELS}/"))
        raise RefusalError(
            f"There is no {method} {path}. Nothing is stored, and the endpoints are "
            f"POST {', '.join(_ENDPOINTS)} and GET {_MODELS}.",
            code="unknown_url",
            param=None,
            status=404,
        )
    except TimeoutError:
        raise
    except Exception as error:
        return Failure.of(error)


def _fields(content: bytes) -> Json:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The request's body is not JSON: {error}") from None
    return given("The request's body", body)
