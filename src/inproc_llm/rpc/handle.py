"""Starting a worker, and the handle that the user holds. This file needs no gRPC."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from ..notebook.html import panel
from ..utils import checks
from .config import WorkerConfig, address, parse_config

if TYPE_CHECKING:
    from ..frontend.runtime import Runtime
    from .server_thread import ServerThread

_EXTRA_MODULES = ("grpc", "grpc_health", "grpc_reflection", "smg_grpc_proto")


class GrpcServer:
    """A running gRPC worker. It serves until `stop()`, the end of `with`, or its `LLM`'s end.

    Holding it keeps the `LLM` alive.
    """

    def __init__(self, thread: ServerThread, config: WorkerConfig, owner: object) -> None:
        self.port: int = thread.port
        """The port that it listens on, also if 0 was asked for."""
        scheme = "grpc" if config.credentials is None else "grpcs"
        self.url: str = f"{scheme}://{address(config.host, self.port)}"
        """What to give to the router as a worker URL."""
        self._thread = thread
        self._config = config
        self._owner = owner

    @property
    def running(self) -> bool:
        return not self._thread.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server has stopped, or for `timeout` seconds. True if it has stopped."""
        return self._thread.wait(None if timeout is None else checks.number("timeout", timeout, 0))

    def stop(self, grace: float = 5) -> None:
        """Refuse new requests, give open ones `grace` seconds, free the port. Harmless twice."""
        self._thread.stop(checks.number("grace", grace, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<GrpcServer {' '.join(self._facts().values())}>"

    def _repr_html_(self) -> str:
        return panel("GrpcServer", self._facts())

    def _facts(self) -> dict[str, str]:
        config = self._config
        role = {} if config.role is None else {"role": config.role}
        adapter = {"adapter": config.lora} if config.lora else {}
        return {
            "url": self.url,
            "model": config.served_name,
            **adapter,
            "protocol": config.protocol,
            **role,
            "state": "running" if self.running else "stopped",
        }


def require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"Serving needs the grpc extra, and {missing[0]} is missing. "
            "In a clone of inproc-llm, install it with: pip install '.[grpc]'",
            name=missing[0],
        )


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
    reasoning_parser: bool | None = None,
    lora: str | Literal[False] | None = None,
    lora_folders: Sequence[str | os.PathLike[str]] | None = None,
    encode_hosts: Sequence[str] | None = None,
) -> GrpcServer:
    """Listen on `port` from a new thread. Only the returned handle refers to `owner`."""
    require_extra()
    from .server_thread import ServerThread

    config = parse_config(
        host=host,
        port=port,
        protocol=protocol,
        role=role,
        served_name=runtime.info.name if served_name is None else served_name,
        requests_per_second=requests_per_second,
        credentials=credentials,
        prefill_hosts=prefill_hosts,
        reasoning_parser=reasoning_parser,
        lora=lora,
        lora_folders=lora_folders,
        encode_hosts=encode_hosts,
    )
    runtime.engine.check_open()
    if config.exposed and credentials is None:
        warnings.warn(
            f"The worker listens on {config.host} without credentials: whoever can reach that "
            "address can use the model and read the traffic. Give credentials=, or keep it on a "
            "private network.",
            stacklevel=3,
        )
    return GrpcServer(ServerThread(runtime, config), config, owner)
