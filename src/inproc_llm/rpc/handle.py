"""Starting a worker, and the handle that the user holds. This file needs no gRPC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..runtime import Runtime


class GrpcServer:
    """A running worker."""


def serve(
    runtime: Runtime,
    owner: object,
    port: int,
    *,
    host: str = "127.0.0.1",
    protocol: str = "sglang",
    role: str | None = None,
    served_name: str | None = None,
    requests_per_second: float | None = None,
    credentials: Any = None,
    prefill_hosts: Sequence[str] | None = None,
) -> GrpcServer:
    raise NotImplementedError
