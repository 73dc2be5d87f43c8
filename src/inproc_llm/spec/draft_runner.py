"""Runs a draft model beside the engine, on a paged cache of its own."""

from __future__ import annotations

import time
from array import array
from collections import abc
from collections.abc import Collection, Iterator

from ..engine.drafter import Draftable
from ..engine.limits import PAGE_SIZE, pages_for
from ..engine.models.base import Model
from ..engine.output_queue import OutputQueue
from ..engine.runner.model_runner import ModelRunner
from ..engine.scheduler.page_pool import PUBLIC_SALT, PagePool, extend_page_hashes
from ..engine.scheduler.scheduler import ScheduledSeq
from ..engine.scheduler.sequence import Sequence, SequenceGroup
from ..engine.sizing import Sizes
from ..engine.types import EngineRequest
from ..options import SamplingParams
from ..settings import Settings
from .cost import StepCost


class DraftRunner:
    """Keeps a shadow of each sample, which counts only real tokens as computed.

    Draft rows lie past those and are simply overwritten, so a rejection needs no undoing.
    """

    def __init__(self, model: Model, sizes: Sizes, settings: Settings) -> None:
        self.limits = sizes.step
        self.cost = StepCost()
        self._model = model
        self.steps = ModelRunner(model, sizes.step, sizes.max_pages, settings.graphs)
        self.pool = PagePool(sizes.max_pages, sizes.idle_pages, self.steps.cache.grow_pages)
        self._prefix_cache = settings.prefix_cache
        self._sequences: dict[int, Sequence] = {}

    def reserve(self, sample: Draftable, draft: int, wanted: Collection[int]) -> Sequence | None:
        """A shadow with pages for a sample and its draft. Those not `wanted` may lose theirs."""
        seq = self._sequences.get(sample.id) or self._new_sequence(sample)
        seq.num_computed_tokens = min(seq.num_computed_tokens, len(sample.tokens) - 1)
        missing = max(pages_for(len(sample.tokens) + draft) - len(seq.page_table), 0)
        while (pages := self.pool.take(missing)) is None:
            unwanted = next((id for id in self._sequences if id not in wanted), None)
            if unwanted is None:
                self.release(sample.id)
                return None
            self.release(unwanted)
        seq.page_table.extend(pages)
        return seq

    def catch_up(self, seqs: abc.Sequence[Sequence]) -> list[tuple[int, float]]:
        """Run the real tokens that each shadow lacks, and predict the next."""
        predictions = []
        for plan in self._plans(seqs):
            predictions += self.predict(plan)
            for seq, start, token_ids, _ in plan:
                seq.num_computed_tokens = start + len(token_ids)
                self._cache_full_pages(seq)
        return predictions

    def predict(self, plan: abc.Sequence[ScheduledSeq]) -> list[tuple[int, float]]:
        """Each output row's token, with the logprob that the draft model gives it."""
        started, ops = time.monotonic(), self._model.ops
        vocab_size = self._model.vocab_size
        # The target may have more logits than this model has embeddings.
        known = [
            chunk._replace(token_ids=[t if t < vocab_size else 0 for t in chunk.token_ids])
            for chunk in plan
        ]
        step = self.steps.launch(known)
        tokens = [max(token, 0) for token in self.steps.collect(step)]
        logprobs = []
        if step.logits is not None:
            rows = ops.upload(array("i", range(len(tokens))))
            _, values = ops.logprobs(step.logits, rows, ops.upload(array("i", tokens)), 0)
            logprobs = [row[0] for row in ops.download(values, len(tokens))]
        if not step.recorded:
            self.cost.observe(step.rows, time.monotonic() - started)
        return list(zip(tokens, logprobs, strict=True))

    def release(self, sample_id: int) -> None:
        if (seq := self._sequences.pop(sample_id, None)) is not None:
            self.pool.release(seq.page_table)

    def free_memory(self) -> None:
        self.pool.shrink()
        self.steps.cache.release()

    def _new_sequence(self, sample: Draftable) -> Sequence:
        own = sample.sampling
        sampling = SamplingParams(
            temperature=own.temperature, top_p=own.top_p, top_k=own.top_k, min_p=own.min_p, seed=0
        )
        request = SequenceGroup(
            EngineRequest(sample.tokens, sampling), OutputQueue(None, _ignore), False
        )
        seq = self._sequences[sample.id] = Sequence(
            request, 0, sample.id, self.limits.max_model_len
        )
        # With the target's own noise, a close distribution mostly draws the same token.
        seq.seed = sample.seed
        hits = self.pool.lookup(self._page_hashes(seq, (len(sample.tokens) - 1) // PAGE_SIZE))
        self.pool.share(hits)
        seq.page_table.extend(hits)
        seq.num_cached_pages = len(hits)
        seq.num_computed_tokens = len(hits) * PAGE_SIZE
        return seq

    def _plans(self, seqs: abc.Sequence[Sequence]) -> Iterator[list[ScheduledSeq]]:
        plan: list[ScheduledSeq] = []
        budget = self.limits.max_num_batched_tokens
        for seq in seqs:
            start, length = seq.num_computed_tokens, len(seq.tokens)
            while start < length:
                end = min(length, start + budget)
                plan.append(ScheduledSeq(seq, start, seq.tokens[start:end], int(end == length)))
                budget -= end - start
                start = end
                if not budget:
                    yield plan
                    plan, budget = [], self.limits.max_num_batched_tokens
        if plan:
            yield plan

    def _page_hashes(self, seq: Sequence, pages: int) -> list[bytes]:
        if self._prefix_cache:
            extend_page_hashes(seq.page_hashes, PUBLIC_SALT, seq.tokens, pages)
        return seq.page_hashes

    def _cache_full_pages(self, seq: Sequence) -> None:
        full = seq.num_computed_tokens // PAGE_SIZE
        page_hashes = self._page_hashes(seq, full)
        for index in range(seq.num_cached_pages, min(full, len(page_hashes))):
            self.pool.cache_full_page(seq.page_table[index], page_hashes[index])
        seq.num_cached_pages = full


def _ignore(channel: OutputQueue) -> None:
    pass
