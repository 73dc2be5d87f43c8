"""Our errors as OpenAI's statuses and codes."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from ..errors import (
    ContextLengthError,
    EngineAsleepError,
    EngineClosedError,
    InvalidRequestError,
    LLMError,
    QueueFullError,
)

logger = logging.getLogger(__name__)

# The first class that fits decides.
_STATUSES: tuple[tuple[type[Exception], int, str | None], ...] = (
    (ContextLengthError, 400, "context_length_exceeded"),
    (InvalidRequestError, 400, None),
    (QueueFullError, 429, "rate_limit_exceeded"),
    (EngineAsleepError, 503, "engine_asleep"),
    (EngineClosedError, 503, "engine_closed"),
    (LLMError, 500, "server_error"),
)
_TYPES = {400: "invalid_request_error", 404: "invalid_request_error", 429: "rate_limit_error"}


class RefusalError(Exception):
    """A request that this layer refuses itself, and so can give a code and a field for."""

    def __init__(self, message: str, *, code: str, param: str | None, status: int = 400) -> None:
        super().__init__(message)
        self.failure = Failure(status, message, code, param)


@dataclass(frozen=True)
class Failure:
    """What a client is told of an error."""

    status: int
    message: str
    code: str | None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Failure:
        if isinstance(error, RefusalError):
            return error.failure
        for kind, status, code in _STATUSES:
            if isinstance(error, kind):
                return cls(status, str(error), code)
        # The client would report it as a failed connection, and its traceback would be lost.
        logger.error("A request of the OpenAI client failed.", exc_info=error)
        return cls(500, f"{type(error).__name__}: {error}", "server_error")

    @property
    def body(self) -> dict[str, dict[str, str | None]]:
        kind = _TYPES.get(self.status, "server_error")
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}
