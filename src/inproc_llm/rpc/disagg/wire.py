"""The messages of a transfer, and the check that two workers' caches are compatible.

A transfer is one call on the port of the worker that has the data, with a stream each way. "The
transfer" in docs/disaggregation.md lists its messages in order.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from ...engine.limits import PAGE_SIZE, pages_for
from ...engine.models.base import CacheSpec
from ...engine.types import Adapter
from ...frontend.runtime import Runtime
from .. import calls
from ..protocols import CallError, Handler, with_status

FORMAT = 1
SERVICE = "inproc_llm.KvTransfer"
METHOD = "Fetch"
PIECE_BYTES = 1 << 20
HEARTBEAT = b"."
MAX_BUDGET_BYTES = 2 << 30
_BEATS_BEFORE_STALL = 10


@dataclass(frozen=True)
class Bootstrap:
    """The address to fetch from and the room there, which the router sends to both workers."""

    host: str
    port: int
    room: int

    @classmethod
    def of(cls, message: Any) -> Bootstrap:
        return cls(message.bootstrap_host, message.bootstrap_port, message.bootstrap_room)


@dataclass(frozen=True)
class Link:
    """One kind of transfer: its service, the role that serves it, and the role that fetches."""

    service: str
    source: str
    fetcher: str

    def handler(self, fetch: Handler) -> grpc.GenericRpcHandler:
        method = grpc.stream_stream_rpc_method_handler(with_status(fetch))
        return grpc.method_handlers_generic_handler(self.service, {METHOD: method})

    def mismatched(self, what: str) -> CallError:
        details = f"The {self.source} and {self.fetcher} workers do not match: {what}."
        return CallError(grpc.StatusCode.FAILED_PRECONDITION, details)

    def check_same(self, sent: dict[str, Any], facts: dict[str, str]) -> None:
        for name, ours in facts.items():
            if (theirs := sent.get(name)) != ours:
                raise self.mismatched(
                    f"the {name} is {theirs!s:.200} on the first and {ours:.200} on the second. "
                    "Load the same model with the same settings on both"
                )


CACHE = Link(SERVICE, "prefill", "decode")
VECTORS = Link("inproc_llm.VectorTransfer", "encode", "prefill")


class KVLayout:
    """The KV cache layout and the model facts that two engines must share to transfer a cache."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._layout = layout = runtime.engine.transfer_layout
        self.head = layout.head and f"{layout.head} {_shapes(layout.head_parts)}"
        """Equal on two engines if the keys and values of one's trained head serve the other's."""
        whole_cache = self.sizes(runtime.engine.sizes.max_pages * PAGE_SIZE, windows=False)
        self.budget_bytes = min(sum(whole_cache), MAX_BUDGET_BYTES)

    def describe(self, adapter: Adapter | None) -> dict[str, str]:
        """The facts to compare. Causes come first: another dtype also changes the weights' id."""
        runtime = self._runtime
        config = runtime.info.config.get_text_config()
        rotary = getattr(config, "rope_parameters", None) or {}
        positions = [rotary, getattr(config, "sliding_window", None)]
        if rotary.get("rope_type") in ("longrope", "dynamic"):  # Set by the context limit.
            positions.append(runtime.engine.sizes.max_context)
        return {
            "model type": config.model_type,
            "dtype": str(runtime.dtype),
            "back end": runtime.engine.backend,
            "byte order": sys.byteorder,
            "page size": str(PAGE_SIZE),
            "cache shapes": _shapes(self._layout.parts),
            "position encoding": json.dumps(positions, sort_keys=True, default=str),
            # An older decode worker compares only the facts that it knows, such as this one.
            "weights": runtime.engine.weights_id + (" with an adapter" if adapter else ""),
        }

    def sizes(
        self, prompt_tokens: int, first_page: int = 0, *, windows: bool = True, head: bool = True
    ) -> list[int]:
        """The bytes of each cache tensor that a prompt uses from `first_page` on.

        With `windows`, a sliding-window layer has only the pages that the reply will see.
        """
        layout, sizes = self._layout, []
        for part in (*layout.parts, *(layout.head_parts if head else ())):
            first = max(first_page, layout.first_page(part.per, prompt_tokens) if windows else 0)
            entries = 1 if part.per == "slot" else pages_for(prompt_tokens) - first
            sizes.append(entries * part.entry_bytes)
        return sizes


def _shapes(parts: Iterable[CacheSpec]) -> str:
    return json.dumps(
        [
            (
                "slot" if part.per == "slot" else "page",
                str(part.dtype),
                part.shape,
                part.entry_bytes,
            )
            for part in parts
        ]
    )


def prompt_hash(prompt: list[int]) -> str:
    return hashlib.blake2b(array("i", prompt), digest_size=16).hexdigest()


def broken(what: str) -> CallError:
    return CallError(grpc.StatusCode.DATA_LOSS, f"The transfer is broken: {what}.")


async def _next_message(stream: Any) -> bytes | None:
    try:
        async with asyncio.timeout(calls.STALL_SECONDS):
            message = await stream.read()
    except TimeoutError:
        details = f"The peer sent nothing for {calls.STALL_SECONDS:g} seconds."
        raise CallError(grpc.StatusCode.DEADLINE_EXCEEDED, details) from None
    return message if isinstance(message, bytes) else None


async def receive(stream: Any) -> bytes:
    if (message := await _next_message(stream)) is None:
        raise broken("it ended early")
    return message


async def receive_json(stream: Any, **types: type) -> dict[str, Any]:
    """The next message that is no heartbeat. It must have these fields, of these types."""
    while (message := await receive(stream)) == HEARTBEAT:
        pass
    try:
        fields = json.loads(message)
    except (ValueError, RecursionError):
        raise broken("a message is not JSON") from None
    for name, kind in types.items():
        if not isinstance(fields, dict) or type(fields.get(name)) is not kind:
            raise broken(f"a message lacks {name!r}")
    return dict(fields)


async def send_json(stream: Any, **fields: Any) -> None:
    await calls.send(stream, json.dumps(fields).encode())


async def beat_until(
    future: asyncio.Future[Any], stream: Any, check: Callable[[], None] = lambda: None
) -> None:
    """Wait for `future`, with no time limit, and send the peer heartbeats meanwhile."""
    while not future.done():
        await asyncio.wait([future], timeout=calls.STALL_SECONDS / _BEATS_BEFORE_STALL)
        if not future.done():
            check()
            await calls.send(stream, HEARTBEAT)


def pieces(entries: Iterable[memoryview]) -> Iterator[bytes]:
    """The entries' bytes, in messages of `PIECE_BYTES` and a last shorter one."""
    pending: list[memoryview] = []
    room = PIECE_BYTES
    for entry in entries:
        while len(entry) >= room:
            yield b"".join([*pending, entry[:room]])
            pending, entry, room = [], entry[room:], PIECE_BYTES
        pending.append(entry)
        room -= len(entry)
    if room < PIECE_BYTES:
        yield b"".join(pending)


async def receive_entries(stream: Any, sizes: Iterable[int]) -> list[bytearray]:
    entries = []
    piece = memoryview(b"")
    for size in sizes:
        entries.append(bytearray(size))
        unfilled = memoryview(entries[-1])
        while unfilled:
            piece = piece or memoryview(await receive(stream))
            count = min(len(piece), len(unfilled))
            unfilled[:count] = piece[:count]
            piece, unfilled = piece[count:], unfilled[count:]
    if piece or await _next_message(stream) is not None:
        raise broken("it has more bytes than its header says")
    return entries
