"""The server's own thread and event loop, from binding the port to freeing it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from ..frontend.runtime import Runtime
from . import images
from .config import WorkerConfig, address
from .service import Service
from .tls import split_credentials

_DRAIN_POLL_SECONDS = 0.01
# The most that the last responses may take to leave, before the connections are cut.
_FLUSH_SECONDS = 1
_BASE_MESSAGE_BYTES = 16 << 20


class ServerThread:
    """The thread that runs a gRPC server.

    The constructor returns once the server listens. Closing the runtime stops the server.
    """

    def __init__(self, runtime: Runtime, config: WorkerConfig) -> None:
        self._on_close = runtime.on_close
        self._deadline = math.inf
        self._stopping = asyncio.Event()
        self._stopped = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report)
        listening: Future[int] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(runtime, config, listening), name="inproc-llm-grpc", daemon=True
        )
        self._on_close.append(self._stop_now)
        self._thread.start()
        try:
            self.port = listening.result()
        except BaseException:
            self._stop_now()
            raise

    def wait(self, timeout: float | None) -> bool:
        return not self._thread.is_alive() or self._stopped.wait(timeout)

    def stop(self, grace: float) -> None:
        if not self._thread.is_alive():  # Also in a forked child, whose parent owns the port.
            return
        self._deadline = min(self._deadline, time.monotonic() + grace)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stopping.set)
        # The garbage collector may close an LLM from any thread.
        if threading.current_thread() is not self._thread:
            self._stopped.wait()

    def _stop_now(self) -> None:
        self.stop(0)

    def _run(self, runtime: Runtime, config: WorkerConfig, listening: Future[int]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                try:
                    runner.run(self._serve(runtime, config, listening))
                finally:  # Before the runner waits for its threads, one of which may be the caller.
                    with contextlib.suppress(ValueError):
                        self._on_close.remove(self._stop_now)
                    self._stopped.set()
        except BaseException as error:
            if listening.done():
                raise
            listening.set_exception(error)

    async def _serve(self, runtime: Runtime, config: WorkerConfig, listening: Future[int]) -> None:
        service = Service(runtime, config)
        server = grpc.aio.server(handlers=service.handlers(), options=_options(runtime))
        reflection.enable_server_reflection([*service.names, reflection.SERVICE_NAME], server)
        try:
            service.prepare()
            port = _listen(server, config)
            await server.start()
        except BaseException:
            await service.close()
            raise
        try:
            listening.set_result(port)
            await self._stopping.wait()
            service.calls.draining = True
            while not service.idle and time.monotonic() < self._deadline:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            service.calls.end_all()
        finally:
            await server.stop(_FLUSH_SECONDS)
            await service.close()


def _options(runtime: Runtime) -> list[tuple[str, int]]:
    # A request has up to five bytes a token, and perhaps the prompt's text and a grammar.
    message_bytes = _BASE_MESSAGE_BYTES + 16 * runtime.engine.sizes.step.max_model_len
    if runtime.vision is not None:
        message_bytes += images.MAX_REQUEST_BYTES
    return [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", min(message_bytes, 2**31 - 1)),
        # The router pings every 30 seconds, which by default gets a quiet connection closed.
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ("grpc.keepalive_permit_without_calls", 1),
    ]


def _listen(server: grpc.aio.Server, config: WorkerConfig) -> int:
    credentials, _ = split_credentials(config)
    target = address(config.host, config.port)
    try:
        _probe(config.host, config.port)
        if credentials is None:
            return int(server.add_insecure_port(target))
        return int(server.add_secure_port(target, credentials))
    except OSError as error:
        hint = " Stop what holds it, or give port 0." if error.errno == errno.EADDRINUSE else ""
        raise OSError(error.errno, f"Cannot listen on {target}: {error.strerror}.{hint}") from None
    except RuntimeError as error:
        hint = "" if credentials is None else " Check that the key and the certificate are valid."
        raise OSError(f"Cannot listen on {target}.{hint}") from error


def _probe(host: str, port: int) -> None:
    """Try to bind the port, to get a clear error.

    gRPC gives no reason for a failed bind, and succeeds if any one of a name's addresses binds.
    """
    failures = []
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, target in candidates:
        try:
            socket.create_server(target, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise OSError(error.errno, "the port is in use") from None
            failures.append(error)
    if len(failures) == len(candidates):
        raise failures[0]


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # All of a process's gRPC event loops watch one socket, and all but the first find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
