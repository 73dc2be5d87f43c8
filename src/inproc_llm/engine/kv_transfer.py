"""The engine's side of moving a prompt's cache to another engine.

What travels lies in host memory. So a request that waits for its peer holds no page and no slot,
and two engines cannot keep from each other what each needs to go on.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from .limits import PAGE_SIZE, pages_for
from .runner.kv_cache import KvCache
from .scheduler.page_pool import PUBLIC_ROOT, page_digest
from .scheduler.scheduler import Scheduler
from .scheduler.sequence import Sequence
from .types import Arrival, Promise, PromisedPage, RawLogprob

logger = logging.getLogger(__name__)


class Transfers:
    """Lives on the engine thread, and listens to the page pool."""

    def __init__(self, scheduler: Scheduler, cache: KvCache, totals: Counter[str]) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._totals = totals
        self._keeper = _Keeper(cache)
        scheduler.pool.listeners.append(self._keeper)

    def export(self, seq: Sequence) -> list[memoryview] | None:
        """The bytes of a running sample's prompt, for each part of the cache."""
        places = {"page": seq.pages[: pages_for(seq.prompt_length)], "slot": [seq.state_slot]}
        try:
            copies = [
                _read(tensor, places[part.per])
                for part, tensor in zip(self._cache.parts, self._cache.tensors, strict=True)
            ]
        except (RuntimeError, MemoryError) as error:
            logger.warning("A prompt's cache could not be copied for its transfer: %r", error)
            return None
        return [copy.view(-1).view(torch.uint8).numpy().data for copy in copies]

    def promise(self, prompt: list[int]) -> Promise:
        pages: list[PromisedPage] = []
        digest = PUBLIC_ROOT
        # As for any request, the page with the last token is never taken from the cache.
        for end in range(PAGE_SIZE, len(prompt), PAGE_SIZE):
            digest = page_digest(digest, prompt[end - PAGE_SIZE : end])
            if not (found := self._scheduler.pool.lookup([digest])):
                break
            pages.append(self._keeper.promised.setdefault(digest, PromisedPage(found[0])))
        return Promise(pages, self._keeper.epoch)

    def fall_back(self, reason: str) -> None:
        self._totals["transfer_fallbacks"] += 1
        logger.warning("Computing a prompt here, for want of its transfer: %s", reason)

    def place(self, seq: Sequence, now: float) -> bool:
        """Move a sample that was just admitted past its prompt. If False, it runs the prompt."""
        arrival, seq.arrival = seq.arrival, None
        assert arrival is not None
        if (promise := arrival.promise) is None or seq.error is not None:
            return False
        if problem := self._write(seq, arrival, promise):
            self.fall_back(problem)
            arrival.spend()
            return False
        arrival.unplaced -= 1
        if not arrival.unplaced:
            arrival.spend()
        seq.cached_tokens = max(seq.cached_tokens, len(promise.pages) * PAGE_SIZE)
        self._scheduler.skip_prompt(seq)
        self._start(seq, *arrival.first_tokens[seq.index], now)
        return True

    def _write(self, seq: Sequence, arrival: Arrival, promise: Promise) -> str | None:
        """Fill the pages that the admission did not find cached. Returns what went wrong."""
        if not arrival.is_current():
            return "the weights were replaced while it waited."
        hits, promised = seq.computed // PAGE_SIZE, len(promise.pages)
        evicted = promise.pages[hits:]
        if evicted and promise.epoch != self._keeper.epoch:
            return "the prefix cache was emptied while it waited."
        places = {"page": seq.pages[hits : pages_for(seq.prompt_length)], "slot": [seq.state_slot]}
        try:
            copies = [kept.copy or self._keeper.read(kept.page) for kept in evicted]
            for index, part in enumerate(self._cache.parts):
                rows = torch.frombuffer(arrival.entries[index], dtype=part.dtype)
                rows = rows.view(-1, *part.shape)
                if copies:
                    rows = torch.cat([*(copy[index] for copy in copies), rows])
                elif part.per == "page":
                    rows = rows[hits - promised :]
                tensor = self._cache.tensors[index]
                tensor.index_copy_(0, _indices(tensor, places[part.per]), rows.to(tensor.device))
        except (RuntimeError, MemoryError) as error:
            return f"it could not be copied into the cache ({error!r})."
        return None

    def _start(self, seq: Sequence, token: int, logprob: RawLogprob | None, now: float) -> None:
        seq.first_token_at = now
        if seq.logprobs is not None and logprob is not None:
            seq.logprobs.append(logprob)
        try:
            seq.append(token)
        except Exception as error:
            seq.error = error
        self._totals["generated_tokens"] += 1
        if seq.index == 0:
            self._totals["prompt_tokens"] += seq.prompt_length
            self._totals["cached_tokens"] += seq.cached_tokens
            self._totals["transferred_tokens"] += seq.prompt_length - seq.cached_tokens


class _Keeper:
    """Saves promised pages as they are evicted, which is before anything overwrites them."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self.promised: weakref.WeakValueDictionary[bytes, PromisedPage]
        self.promised = weakref.WeakValueDictionary()
        self.epoch = 0
        """Rises when promises are broken."""

    def read(self, page: int) -> list[Tensor]:
        return [_read(tensor, [page]) for tensor in self._cache.tensors]

    def stored(self, digest: bytes, parent: bytes, tokens: Iterable[int]) -> None:
        pass

    def removed(self, digest: bytes) -> None:
        if (kept := self.promised.pop(digest, None)) is not None:
            try:
                kept.copy = self.read(kept.page)
            except (RuntimeError, MemoryError):
                self.cleared()

    def cleared(self) -> None:
        self.promised = weakref.WeakValueDictionary()
        self.epoch += 1


def _indices(tensor: Tensor, places: Iterable[int]) -> Tensor:
    return torch.tensor(list(places), device=tensor.device)


def _read(tensor: Tensor, places: Iterable[int]) -> Tensor:
    return tensor.index_select(0, _indices(tensor, places)).cpu()
