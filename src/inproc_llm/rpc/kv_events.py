"""Tells the router which prefixes are cached, so that it can send a prompt to where they are."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grpc
from smg_grpc_proto.generated import common_pb2

from ..engine.scheduler.page_pool import BASE_ROOT, PUBLIC_SALT, PrefixRoot, hash_page
from ..errors import EngineClosedError, QueueFullError
from ..frontend.runtime import Runtime
from .calls import Calls, send
from .loras import WorkerLoras
from .protocols import CallError

# Polled, because waking this thread would cost the engine thread its hold on the GIL.
_POLL_SECONDS = 0.05
_BATCH_CHANGES = 4096
_MAX_SUBSCRIBERS = 64
# Beyond a copy of the whole cache. A subscriber that is further behind must start again.
_MAX_BACKLOG = 65_536


class _Change(NamedTuple):
    kind: str
    page_hash: bytes = b""
    parent: bytes = PUBLIC_SALT
    tokens: Sequence[int] = ()
    salt: bytes = PUBLIC_SALT
    """That of the page's root: the base, or one version of an adapter."""
    lora_name: str = ""


class _Backlog:
    """A subscriber's unsent cache changes. The engine thread adds, and the server takes."""

    def __init__(self, limit: int) -> None:
        self.changes = deque([_Change("cleared")])
        self.overflowed = False
        self._limit = limit

    def stored(
        self, page_hash: bytes, parent: bytes, tokens: Sequence[int], root: PrefixRoot = BASE_ROOT
    ) -> None:
        self._add(_Change("stored", page_hash, parent, tokens, root.salt))

    def removed(self, page_hash: bytes) -> None:
        self._add(_Change("removed", page_hash))

    def cleared(self) -> None:
        self._add(_Change("cleared"))

    def _add(self, change: _Change) -> None:
        self.overflowed |= len(self.changes) >= self._limit
        if not self.overflowed:
            self.changes.append(change)


class _Reachable:
    """Reports only the pages that a new request could hit, each with the name of its adapter.

    A replaced version keeps its pages while its requests run. A router knows a page by that name
    and its tokens, so the old pages must be removed before the new version's are stored.
    """

    def __init__(self) -> None:
        self._namespaces: Mapping[bytes, str] = {}
        self._stored: dict[bytes, _Change] = {}  # Also the pages that no request can hit now.

    def select(
        self, changes: Iterable[_Change], namespaces: Mapping[bytes, str]
    ) -> Iterator[_Change]:
        stored = self._stored
        if ended := dict(self._namespaces.items() - namespaces.items()):
            for page in reversed(stored.values()):
                if page.salt in ended:
                    yield _Change("removed", page.page_hash)
        # A version that comes back, or gets another name, still has its pages.
        if begun := dict(namespaces.items() - self._namespaces.items()):
            for page in stored.values():
                if page.salt in begun:
                    yield page._replace(lora_name=begun[page.salt])
        self._namespaces = namespaces
        for change in changes:
            if change.kind == "cleared":
                stored.clear()
                yield change
            elif change.kind == "removed":
                if (gone := stored.pop(change.page_hash, None)) and gone.salt in namespaces:
                    yield change
            else:
                stored[change.page_hash] = change
                if change.salt in namespaces:
                    yield change._replace(lora_name=namespaces[change.salt])


class _BeforeImages:
    """Reports a prompt's pages only as far as its first image.

    A router knows a page by its tokens alone. It would take all images of one size for the same,
    and send them to one worker for a hit that none of them gets.
    """

    def __init__(self, placeholder: int) -> None:
        self._placeholder = placeholder
        self._reported: set[bytes] = set()

    def select(self, changes: Iterable[_Change]) -> Iterator[_Change]:
        reported = self._reported
        for change in changes:
            if change.kind == "cleared":
                reported.clear()
                yield change
            elif change.kind == "removed":
                if change.page_hash in reported:
                    reported.remove(change.page_hash)
                    yield change
            elif self._placeholder not in change.tokens and (
                change.parent == change.salt or change.parent in reported
            ):
                reported.add(change.page_hash)
                yield change


class _ByTokens:
    """Reports as one the pages that have the same tokens after the same prefix.

    With some heads a page's hash also covers the token after it. A router knows pages only by their
    tokens, so it would forget all such twins when the first is removed.
    """

    def __init__(self) -> None:
        self._names: dict[bytes, bytes] = {}
        self._twins: Counter[bytes] = Counter()

    def merge(self, changes: Iterable[_Change]) -> Iterator[_Change]:
        names, twins = self._names, self._twins
        for change in changes:
            if change.kind == "stored":
                name = names[change.page_hash] = hash_page(change.parent, change.tokens)
                twins[name] += 1
                if twins[name] == 1:
                    parent = names.get(change.parent, change.parent)
                    yield change._replace(page_hash=name, parent=parent)
            elif change.kind == "cleared":
                names.clear()
                twins.clear()
                yield change
            elif known := names.pop(change.page_hash, None):
                twins[known] -= 1
                if not twins[known]:
                    del twins[known]
                    yield change._replace(page_hash=known)


class KVEvents:
    """Streams the prefix cache's changes to subscribers.

    Every subscription starts with all that is cached, so no history needs to be kept.
    """

    def __init__(self, runtime: Runtime, calls: Calls, loras: WorkerLoras) -> None:
        self._engine = runtime.engine
        self._placeholder = None if runtime.vision is None else runtime.vision.rules.token_id
        self._loras = loras
        self._calls = calls
        self._subscribers = 0

    async def subscribe(self, request: Any, context: Any) -> None:
        if request.start_sequence_number:
            details = "This worker replays no events. Subscribe from 0 for the cache's contents."
            raise CallError(grpc.StatusCode.OUT_OF_RANGE, details)
        if self._subscribers >= _MAX_SUBSCRIBERS:
            raise QueueFullError(f"There are already {_MAX_SUBSCRIBERS} subscribers.")
        backlog = _Backlog(self._engine.sizes.max_pages + _MAX_BACKLOG)
        self._engine.subscribe_to_cache(backlog)
        self._subscribers += 1
        try:
            await self._forward(backlog, context)
        finally:
            self._subscribers -= 1
            with contextlib.suppress(EngineClosedError):
                self._engine.unsubscribe_from_cache(backlog)

    async def _forward(self, backlog: _Backlog, context: Any) -> None:
        event_ids, numbers = itertools.count(1), itertools.count(1)
        by_tokens = _ByTokens() if self._engine.lookahead else None
        before_images = None if self._placeholder is None else _BeforeImages(self._placeholder)
        reachable = _Reachable()
        while True:
            while not (backlog.changes or self._calls.draining):
                await asyncio.sleep(_POLL_SECONDS)
            self._calls.check_serving()
            if backlog.overflowed:
                details = "The subscriber fell too far behind. Subscribe again from 0."
                raise CallError(grpc.StatusCode.DATA_LOSS, details)
            count = min(len(backlog.changes), _BATCH_CHANGES)
            taken = (backlog.changes.popleft() for _ in range(count))
            changes = reachable.select(taken, self._loras.namespaces())
            if before_images is not None:
                changes = before_images.select(changes)
            if not (events := _events(by_tokens.merge(changes) if by_tokens else changes)):
                continue
            for event in events:
                event.event_id = next(event_ids)
            batch = common_pb2.KvEventBatch(
                sequence_number=next(numbers), timestamp=time.time(), events=events
            )
            await send(context, batch)


def _events(changes: Iterable[_Change]) -> list[Any]:
    """One event for each run of removals, and for each chain of stored pages."""
    events: list[Any] = []
    last = _Change("")
    for change in changes:
        chained = change.kind != "stored" or change.parent == last.page_hash
        if change.kind != last.kind or not chained:
            events.append(common_pb2.KvCacheEvent(**{change.kind: {}}))
            if change.parent != change.salt:
                events[-1].stored.parent_block_hash = _block_hash(change.parent)
            if change.lora_name:
                events[-1].stored.lora_name = change.lora_name
        if change.kind == "stored":
            events[-1].stored.blocks.add(
                block_hash=_block_hash(change.page_hash),
                token_ids=change.tokens,
                block_size=len(change.tokens),
                lora_id=_block_hash(change.salt) if change.lora_name else None,
            )
        elif change.kind == "removed":
            events[-1].removed.block_hashes.append(_block_hash(change.page_hash))
        last = change
    return events


def _block_hash(page_hash: bytes) -> int:
    return int.from_bytes(page_hash[:8], signed=True)
