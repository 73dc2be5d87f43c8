"""The engine's side of moving a prompt's cache to another engine.

A cache in transit lies in host memory. So a request that waits for its peer holds no page and no
slot, and two engines cannot deadlock by each holding memory that the other needs.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .limits import PAGE_SIZE, pages_for
from .outputs import count_prompt
from .runner.kv_cache import KVCache
from .runner.model_runner import ModelRunner
from .scheduler.output import NewPages
from .scheduler.page_pool import PUBLIC_SALT, hash_page
from .scheduler.scheduler import Scheduler
from .scheduler.sequence import Sequence
from .types import LocalPrefixHit, RawLogprob, RemotePrefill, ReservedPage

logger = logging.getLogger(__name__)


class KVTransfers:
    """Exports and imports prompts' KV caches, on the engine thread."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, totals: Counter[str]) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._cache = cache = runner.cache
        # A speculator's tensors come after these. They do not travel, so the peer needs none.
        self._specs = runner.model.cache_specs
        self._totals = totals
        self._saver = _EvictionSaver(cache)
        scheduler.pool.listeners.append(self._saver)

    def export(self, seq: Sequence) -> list[memoryview] | None:
        """The bytes of a running sample's prompt, for each part of the cache."""
        places = {"page": seq.page_table[: pages_for(seq.prompt_length)], "slot": [seq.slot]}
        try:
            copies = [
                _read(tensor, places[spec.per])
                for spec, tensor in zip(self._specs, self._cache.tensors, strict=False)
            ]
        except (RuntimeError, MemoryError) as error:
            logger.warning("A prompt's cache could not be copied for its transfer: %r", error)
            return None
        return [copy.view(-1).view(torch.uint8).numpy().data for copy in copies]

    def find_local_prefix(self, prompt: list[int]) -> LocalPrefixHit:
        pages: list[ReservedPage] = []
        page_hash, lookahead = PUBLIC_SALT, self._scheduler.pool.lookahead
        # As for any request, the page with the last token is never taken from the cache.
        for end in range(PAGE_SIZE, len(prompt), PAGE_SIZE):
            page_hash = hash_page(page_hash, prompt[end - PAGE_SIZE : end + lookahead])
            if not (found := self._scheduler.pool.lookup([page_hash])):
                break
            pages.append(self._saver.reserved.setdefault(page_hash, ReservedPage(found[0])))
        return LocalPrefixHit(pages, self._saver.epoch)

    def follow_moves(self, moves: Mapping[int, int]) -> None:
        """Learn the new numbers of cached pages that were moved."""
        for kept in self._saver.reserved.values():
            kept.page = moves.get(kept.page, kept.page)

    def fall_back(self, reason: str) -> None:
        self._totals["transfer_fallbacks"] += 1
        logger.warning("Computing a prompt here, for want of its transfer: %s", reason)

    def place(self, seq: Sequence, now: float) -> None:
        """Move a sample that was just admitted past its prompt, or else leave it to run that."""
        remote_prefill, seq.remote_prefill = seq.remote_prefill, None
        assert remote_prefill is not None
        if (local_hit := remote_prefill.local_hit) is None or seq.error is not None:
            return
        if problem := self._write(seq, remote_prefill, local_hit):
            self.fall_back(problem)
            remote_prefill.spend()
            return
        remote_prefill.unplaced -= 1
        if not remote_prefill.unplaced:
            remote_prefill.spend()
        seq.cached_tokens = max(seq.cached_tokens, len(local_hit.pages) * PAGE_SIZE)
        self._scheduler.skip_prompt(seq)
        self._start(seq, *remote_prefill.first_tokens[seq.output.index], now)

    def _write(
        self, seq: Sequence, remote_prefill: RemotePrefill, local_hit: LocalPrefixHit
    ) -> str | None:
        """Fill the pages that the admission did not find cached. Returns what went wrong."""
        if not remote_prefill.is_current():
            return "the weights were replaced while it waited."
        hits, reserved = seq.num_prefilled // PAGE_SIZE, len(local_hit.pages)
        evicted = local_hit.pages[hits:]
        if evicted and local_hit.epoch != self._saver.epoch:
            return "the prefix cache was emptied while it waited."
        places = {"page": seq.page_table[hits : pages_for(seq.prompt_length)], "slot": [seq.slot]}
        try:
            copies = [kept.copy or self._saver.read(kept.page) for kept in evicted]
            for index, spec in enumerate(self._specs):
                rows = torch.frombuffer(remote_prefill.entries[index], dtype=spec.dtype)
                rows = rows.view(-1, *spec.shape)
                if copies:
                    rows = torch.cat([*(copy[index] for copy in copies), rows])
                elif spec.per == "page":
                    rows = rows[hits - reserved :]
                tensor = self._cache.tensors[index]
                tensor.index_copy_(0, _indices(tensor, places[spec.per]), rows.to(tensor.device))
            pages = NewPages(seq.slot, 0, seq.page_table)
            self._runner.prefill_speculator(pages, seq.tokens, seq.num_prefilled)
        except (RuntimeError, MemoryError) as error:
            return f"it could not be copied into the cache ({error!r})."
        return None

    def _start(self, seq: Sequence, token: int, logprob: RawLogprob | None, now: float) -> None:
        count_prompt(seq, self._totals, now)
        if seq.output.logprobs is not None and logprob is not None:
            seq.output.logprobs.append(logprob)
        try:
            seq.append(token)
        except Exception as error:
            seq.error = error
        self._totals["generated_tokens"] += 1
        if seq.output.index == 0:
            self._totals["transferred_tokens"] += seq.prompt_length - seq.cached_tokens


class _EvictionSaver:
    """Copies a `LocalPrefixHit`'s pages to the host as they are evicted, before they are reused."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self.reserved: weakref.WeakValueDictionary[bytes, ReservedPage]
        self.reserved = weakref.WeakValueDictionary()
        self.epoch = 0
        """Rises when pages are lost, which makes every earlier `LocalPrefixHit` invalid."""

    def read(self, page: int) -> list[Tensor]:
        return [_read(tensor, [page]) for tensor in self._cache.tensors]

    def stored(self, page_hash: bytes, parent: bytes, tokens: Iterable[int]) -> None:
        pass

    def removed(self, page_hash: bytes) -> None:
        if (kept := self.reserved.pop(page_hash, None)) is not None:
            try:
                kept.copy = self.read(kept.page)
            except (RuntimeError, MemoryError):
                self.cleared()

    def cleared(self) -> None:
        self.reserved = weakref.WeakValueDictionary()
        self.epoch += 1


def _indices(tensor: Tensor, places: Iterable[int]) -> Tensor:
    return torch.tensor(list(places), device=tensor.device)


def _read(tensor: Tensor, places: Iterable[int]) -> Tensor:
    return tensor.index_select(0, _indices(tensor, places)).cpu()
