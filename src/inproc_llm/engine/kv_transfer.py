"""The engine's side of moving a prompt's cache to another engine.

A cache in transit lies in host memory. So a request that waits for its peer holds no page and no
slot, and two engines cannot deadlock by each holding memory that the other needs.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .limits import PAGE_SIZE, PAGED_GROUPS, CacheGroup, first_window_page, pages_for
from .models.base import CacheSpec
from .outputs import count_prompt
from .runner.kv_cache import KVCache
from .runner.model_runner import ModelRunner
from .runner.speculator import Speculator
from .scheduler.images import page_keys
from .scheduler.output import NewPages
from .scheduler.page_pool import PagePool, PrefixRoot, extend_page_hashes, prefix_root
from .scheduler.scheduler import Scheduler
from .scheduler.sequence import Sequence
from .types import Adapter, LocalPrefixHit, PromptImage, RawLogprob, RemotePrefill, ReservedPage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransferLayout:
    """The parts of the cache that travel. Draft logs do not, since the peer's may differ."""

    parts: tuple[CacheSpec, ...]
    window: int
    """Of the parts in the group "window", only the pages that a reply will see travel."""
    head: str
    """The identity of a trained head, whose keys and values no other engine can compute."""
    head_parts: tuple[CacheSpec, ...]

    def first_page(self, per: CacheGroup, prompt_tokens: int) -> int:
        return first_window_page(prompt_tokens, self.window) if per == "window" else 0


class KVTransfers:
    """Exports and imports prompts' KV caches, on the engine thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        totals: Counter[str],
        window: int,
        speculator: Speculator | None,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._cache = cache = runner.cache
        self._totals = totals
        own = cache.parts[: len(runner.model.cache_specs)]
        head = speculator if speculator and speculator.aux_layers else None
        self.layout = layout = TransferLayout(
            parts=tuple(part for part in own if not part.draft_log),
            window=window,
            head=head.identity if head else "",
            head_parts=tuple(head.model.cache_specs if head else ()),
        )
        self._logs = [index for index, part in enumerate(own) if part.draft_log]
        self._travelling = [
            *(index for index, part in enumerate(own) if not part.draft_log),
            *range(len(cache.parts) - len(layout.head_parts), len(cache.parts)),
        ]
        self._savers: dict[CacheGroup, _EvictionSaver] = {
            per: _EvictionSaver(cache, per, pool)
            for per, pool in scheduler.cache.pools.items()
            if per in PAGED_GROUPS
        }

    def export(self, seq: Sequence) -> list[memoryview] | None:
        """The bytes of a running sample's prompt, for each part that travels."""
        parts, tensors = self._cache.parts, self._cache.tensors
        try:
            copies = [
                _read(tensors[index], self._places(seq, parts[index].per, 0))
                for index in self._travelling
            ]
        except (RuntimeError, MemoryError) as error:
            logger.warning("A prompt's cache could not be copied for its transfer: %r", error)
            return None
        return [copy.view(-1).view(torch.uint8).numpy().data for copy in copies]

    def find_local_prefix(
        self,
        prompt: list[int],
        adapter: Adapter | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> LocalPrefixHit:
        pools, savers = self._scheduler.cache.pools, self._savers
        first_in_window = self.layout.first_page("window", len(prompt))
        found: dict[CacheGroup, list[ReservedPage]] = {"page": [], "window": []}
        salt, lookahead = prefix_root(adapter).salt, pools["page"].lookahead
        # As for any request, the page with the last token is never taken from the cache.
        pages = (len(prompt) - 1) // PAGE_SIZE
        hashes: list[bytes] = []
        extend_page_hashes(hashes, salt, prompt, pages, lookahead, page_keys(images))
        for index, page_hash in enumerate(hashes):
            needed = [per for per in savers if per == "page" or index >= first_in_window]
            if not all(page_hash in pools[per] for per in needed):
                break
            for per in needed:
                kept = ReservedPage(pools[per].lookup([page_hash])[0])
                found[per].append(savers[per].reserved.setdefault(page_hash, kept))
        return LocalPrefixHit(found["page"], self._epoch, found["window"])

    def follow_moves(self, per: CacheGroup, moves: Mapping[int, int]) -> None:
        """Learn the new numbers of cached pages that were moved."""
        for kept in self._savers[per].reserved.values() if per in self._savers else ():
            kept.page = moves.get(kept.page, kept.page)

    def fall_back(self, reason: str) -> None:
        self._totals["transfer_fallbacks"] += 1
        logger.warning("Computing a prompt here, for want of its transfer: %s", reason)

    def place(self, seq: Sequence, now: float) -> str | None:
        """Move a sample that was just admitted past its prompt, or else queue it to run that.

        One that lacks the images for that stays where it is, and the result says what went wrong.
        """
        remote_prefill, seq.remote_prefill = seq.remote_prefill, None
        assert remote_prefill is not None
        if seq.error is not None:
            return None
        # Its admission counted on the transfer for its window or its state.
        if (local_hit := remote_prefill.local_hit) is None:
            self._scheduler.requeue(seq)
            return None
        if problem := self._write(seq, remote_prefill, local_hit):
            remote_prefill.spend()
            if seq.group.images is not None and not seq.group.images.can_rerun:
                return problem
            self.fall_back(problem)
            self._scheduler.requeue(seq)
            return None
        remote_prefill.unplaced -= 1
        if not remote_prefill.unplaced:
            remote_prefill.spend()
        seq.cached_tokens = max(seq.cached_tokens, len(local_hit.pages) * PAGE_SIZE)
        self._scheduler.skip_prompt(seq)
        self._start(seq, *remote_prefill.first_tokens[seq.output.index], now)
        return None

    def _write(
        self, seq: Sequence, remote_prefill: RemotePrefill, local_hit: LocalPrefixHit
    ) -> str | None:
        """Fill the pages that the admission did not find cached. Returns what went wrong."""
        if not remote_prefill.is_current():
            return "the weights were replaced while it waited."
        hits = seq.num_prefilled // PAGE_SIZE
        if hits < len(local_hit.pages) and local_hit.epoch != self._epoch:
            return "the prefix cache was emptied while it waited."
        try:
            copies = {per: self._read_missed(seq, per, local_hit, hits) for per in self._savers}
            sent = dict(zip(self._travelling, remote_prefill.entries, strict=False))
            for index in self._travelling:
                per = self._cache.parts[index].per
                local = [copy[index] for copy in copies.get(per, ())]
                self._fill(index, self._places(seq, per, hits), local, sent.get(index))
            for index in self._logs:
                self._fill(index, [seq.slot], [], None)
            if not self.layout.head_parts:
                pages = NewPages(seq.slot, 0, seq.page_table)
                self._runner.prefill_speculator(pages, seq.tokens, seq.num_prefilled)
        except (RuntimeError, MemoryError) as error:
            return f"it could not be copied into the cache ({error!r})."
        return None

    def _read_missed(
        self, seq: Sequence, per: CacheGroup, local_hit: LocalPrefixHit, hits: int
    ) -> list[dict[int, Tensor]]:
        """The pages of the local hit that the admission did not get."""
        reserved = local_hit.window_pages if per == "window" else local_hit.pages
        missed = reserved[max(hits - self.layout.first_page(per, seq.prompt_length), 0) :]
        read = self._savers[per].read
        return [read(kept.page) if kept.copy is None else kept.copy for kept in missed]

    def _fill(
        self, index: int, places: list[int], local: list[Tensor], sent: bytearray | None
    ) -> None:
        """Write the `local` pages into one tensor, and then the end of what was sent, or zeros."""
        part, tensor = self._cache.parts[index], self._cache.tensors[index]
        count = len(places) - len(local)
        if sent is None:
            rows = torch.zeros(count, *part.shape, dtype=part.dtype, device="cpu")
        else:
            rows = torch.frombuffer(sent, dtype=part.dtype).view(-1, *part.shape)[-count:]
        rows = torch.cat([*local, rows]) if local else rows
        tensor.index_copy_(0, _indices(tensor, places), rows.to(tensor.device))

    def _places(self, seq: Sequence, per: CacheGroup, hits: int) -> list[int]:
        """The entries of one cache group that a prompt has after its first `hits` pages."""
        if per == "slot":
            return [seq.slot]
        table = seq.window_table if per == "window" else seq.page_table
        first = max(hits, self.layout.first_page(per, seq.prompt_length))
        return table[first : pages_for(seq.prompt_length)].tolist()

    @property
    def _epoch(self) -> int:
        return sum(saver.epoch for saver in self._savers.values())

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

    def __init__(self, cache: KVCache, per: CacheGroup, pool: PagePool) -> None:
        self._cache = cache
        self._indices = cache.indices(per)
        pool.listeners.append(self)
        self.reserved: weakref.WeakValueDictionary[bytes, ReservedPage]
        self.reserved = weakref.WeakValueDictionary()
        self.epoch = 0
        """Rises when pages are lost, which makes every earlier `LocalPrefixHit` invalid."""

    def read(self, page: int) -> dict[int, Tensor]:
        return {index: _read(self._cache.tensors[index], [page]) for index in self._indices}

    def stored(
        self, page_hash: bytes, parent: bytes, tokens: Iterable[int], root: PrefixRoot
    ) -> None:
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
